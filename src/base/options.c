#include "base/options.h"

#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

enum { LARGEST_OPTIONS = 4096 };

keel_status kl_copy_options(void *ours, size_t our_size, const void *theirs, keel_error *error) {
    size_t their_size;
    memcpy(&their_size, theirs, sizeof their_size);
    /* The sizeof a pointer to the struct would cover only `size`, and drop every option. */
    if (their_size <= sizeof their_size || their_size > LARGEST_OPTIONS) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "size",
                             "set the struct's size field to its sizeof; it is %zu", their_size);
    }
    for (size_t i = our_size; i < their_size; i++) {
        if (((const unsigned char *)theirs)[i]) {
            return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "size",
                                 "an option is set that needs a later Keel than " KEEL_VERSION);
        }
    }
    memcpy(ours, theirs, KL_MIN(our_size, their_size));
    return KEEL_OK;
}
