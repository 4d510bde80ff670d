/* Reading the public option structs, which carry their size. */
#ifndef KEEL_BASE_OPTIONS_H
#define KEEL_BASE_OPTIONS_H

#include "keel.h"

/* Copies the caller's struct over `ours`, which holds the defaults. An older caller's struct is
 * shorter and leaves the rest alone; a newer caller's is accepted if its extra fields are zero. */
keel_status kl_copy_options(void *ours, size_t our_size, const void *theirs, keel_error *error);

#endif
