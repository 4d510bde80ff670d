/* Runs tests once for each tuned instruction set of kl_cpu_isas, and makes their inputs. */
#ifndef KEEL_TESTS_CPU_EACH_ISA_H
#define KEEL_TESTS_CPU_EACH_ISA_H

#include "backends/cpu/isa.h"
#include "base/sizes.h"
#include "support/testing.h"

/* Gives the program's exit status, which is TEST_SKIPPED if this CPU has none of the sets. */
int run_on_each_isa(const struct CMUnitTest *tests, size_t count);

/* The instruction set of a running test. Skips the test if this CPU lacks it. */
const kl_cpu_isa *isa_of(void **state);

/* Fails unless the floats are equal bit for bit, or NaN in the same places. */
#define assert_same_or_both_nan(actual, expected, count)                                           \
    expect_same_or_both_nan(actual, expected, (size_t)(count), __FILE__, __LINE__)
void expect_same_or_both_nan(const float *actual, const float *expected, size_t count,
                             const char *file, int line);

typedef enum value_kind {
    ORDINARY,
    TINY,    /* products and F16 forms are subnormal, or round to a zero of either sign */
    EXTREME, /* ordinary, with a few infinities, NaNs, subnormals and huge values */
    VALUE_KIND_COUNT
} value_kind;

/* Exactly `count` floats on the heap, so that ASan sees any access past them. */
float *random_floats(uint64_t *seed, int32_t count, value_kind kind);

#endif
