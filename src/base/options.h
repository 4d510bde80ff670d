/* Reading the public option structs, which carry their size. */
#ifndef KEEL_BASE_OPTIONS_H
#define KEEL_BASE_OPTIONS_H

#include "keel.h"

/* Copies the caller's struct over `ours`, which holds the defaults. An older caller's struct is
 * shorter and leaves the rest alone; a newer caller's is accepted if its extra fields are zero.
 *
 * A new field must start at or after the struct's sizeof in the release before. One that fell in
 * the padding at its end would read an older caller's junk, and an older library would miss it. */
keel_status kl_copy_options(void *ours, size_t our_size, const void *theirs, keel_error *error);

#endif
