#include "support/testing.h"

#include <stdlib.h>

#include "ops/scalar.h"

void test_expect_ok(keel_status status, const keel_error *error, const char *file, int line) {
    if (status == KEEL_OK) return;
    print_error("status %d: %s\n", status, error->message);
    _fail(file, line);
}

void test_expect_same_floats(const float *actual, const float *expected, size_t count,
                             const char *file, int line) {
    for (size_t i = 0; i < count; i++) {
        if (kl_bits(actual[i]) == kl_bits(expected[i]) && !isnan(actual[i])) continue;
        print_error("element %zu of %zu is %a, expected %a\n", i, count, actual[i], expected[i]);
        _fail(file, line);
    }
}

uint64_t test_random(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15U;
    for (int round = 0; round < 2; round++) x = (x ^ x >> 32) * 0xd6e8feb86659fd93U;
    return x ^ x >> 32;
}

int32_t test_random_between(uint64_t *state, int32_t least, int32_t most) {
    return least + (int32_t)(test_random(state) % (uint64_t)(most - least + 1));
}

float test_random_uniform(uint64_t *state) {
    return (float)(int32_t)(test_random(state) >> 32) * (1.7320508F * 0x1p-31F);
}

void *test_allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) abort();
    return memory;
}

uint32_t *test_random_mask(uint64_t *state, int32_t vocabulary) {
    if (test_random(state) % 2) return NULL;
    const int32_t words = (vocabulary + 31) / 32, percent = test_random_between(state, -40, 100);
    uint32_t *mask = test_allocate((size_t)words, sizeof *mask);
    const int32_t certain = test_random_between(state, 0, vocabulary - 1);
    for (int32_t token = 0; token < 32 * words; token++) {
        const int32_t chance = token == certain ? 100 : token < vocabulary ? percent : 50;
        if (test_random_between(state, 0, 99) < chance) mask[token / 32] |= 1U << token % 32;
    }
    return mask;
}
