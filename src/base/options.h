/* Reading the public option structs, which carry their size. */
#ifndef KEEL_BASE_OPTIONS_H
#define KEEL_BASE_OPTIONS_H

#include "keel.h"

/* Copies the caller's struct over `ours`, which holds the defaults. An older caller's struct is
 * shorter and leaves the rest alone; a newer caller's is accepted if its extra fields are zero.
 *
 * Such a struct must end without padding, in `reserved` bytes if need be: a later field that fell
 * in padding would read an older caller's junk. */
keel_status kl_copy_options(void *ours, size_t our_size, const void *theirs, keel_error *error);

#endif
