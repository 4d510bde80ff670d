/* The digest is XXH3-64 of the row as little-endian f32, with every NaN written as 0x7fc00000. */
#include <endian.h>

#define XXH_INLINE_ALL /* lets the state live on the stack */
#include <xxhash.h>

#include "base/sizes.h"
#include "keel.h"
#include "ops/scalar.h"

enum { BLOCK_LENGTH = 2048 };

static uint32_t canonical_bits(float logit) {
    const uint32_t bits = kl_bits(logit);
    return htole32((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc00000U : bits);
}

uint64_t keel_hash_logits(const float *logits, size_t count) {
    XXH3_state_t state;
    XXH3_64bits_reset(&state);
    for (size_t first = 0; first < count; first += BLOCK_LENGTH) {
        const size_t length = KL_MIN(count - first, BLOCK_LENGTH);
        uint32_t block[BLOCK_LENGTH];
        for (size_t i = 0; i < length; i++) block[i] = canonical_bits(logits[first + i]);
        XXH3_64bits_update(&state, block, length * sizeof *block);
    }
    return XXH3_64bits_digest(&state);
}
