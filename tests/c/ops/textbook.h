/* For comparing the reference's ops with their textbook forms in double precision. */
#ifndef KEEL_TESTS_OPS_TEXTBOOK_H
#define KEEL_TESTS_OPS_TEXTBOOK_H

#include <float.h>

#include "base/sizes.h"
#include "ops/reference.h"
#include "support/testing.h"

#define ROUNDING (FLT_EPSILON / 2.0)
#define BF16_ROUNDING 0x1p-8

static inline void assert_close(double actual, double exact, double bound) {
    if (!(fabs(actual - exact) <= bound)) {
        fail_msg("%.9g is not within %g of %.9g", actual, bound, exact);
    }
}

static inline void fill(float *values, int32_t count, uint64_t *seed) {
    for (int32_t i = 0; i < count; i++) values[i] = test_random_uniform(seed);
}

static inline double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

#endif
