/* cmocka, and the helpers that every C test may want. */
#ifndef KEEL_TESTS_TESTING_H
#define KEEL_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "keel.h"

/* The exit status that CTest reports as "skipped". */
enum { TEST_SKIPPED = 77 };

/* Fails with the message in a variable named `error` unless `call` gives KEEL_OK. */
#define assert_ok(call) test_expect_ok(call, &error, __FILE__, __LINE__)
void test_expect_ok(keel_status status, const keel_error *error, const char *file, int line);

/* Fails unless the floats are equal bit for bit and none is NaN. */
#define assert_same_floats(actual, expected, count)                                                \
    test_expect_same_floats(actual, expected, count, __FILE__, __LINE__)
void test_expect_same_floats(const float *actual, const float *expected, size_t count,
                             const char *file, int line);

/* A seeded generator; the state is the seed. */
uint64_t test_random(uint64_t *state);
int32_t test_random_between(uint64_t *state, int32_t least, int32_t most);
float test_random_uniform(uint64_t *state); /* mean 0, variance 1 */

/* NULL, or a token mask that allows from one token to nearly all. Bits past the vocabulary are
 * random. Free it with free. */
uint32_t *test_random_mask(uint64_t *state, int32_t vocabulary);

/* calloc that ends the test on failure. */
void *test_allocate(size_t count, size_t size) __attribute__((returns_nonnull));

#endif
