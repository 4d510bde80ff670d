#include "ops/tensor_core.h"

#include <assert.h>

#include "base/sizes.h"
#include "ops/scalar.h"

enum { EXPONENT_BIAS = 127 };

const kl_tensor_core *kl_tensor_core_of(kl_numerics numerics) {
    static const kl_tensor_core HOPPER = {16, 25, -133}, AMPERE = {8, 24, -132};
    assert(numerics != KL_PORTABLE);
    return numerics == KL_HOPPER ? &HOPPER : &AMPERE;
}

/* A subnormal number has the exponent of the smallest normal one. */
static int32_t exponent_of(float value) {
    const int32_t field = (int32_t)(kl_bits(value) >> 23 & 0xffU);
    return KL_MAX(field, 1) - EXPONENT_BIAS;
}

static double power_of_two(int32_t exponent) {
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Overflow still gives infinity, and a result of zero is always +0. */
static float truncate_to_float(double exact) {
    if (fabs(exact) >= 0x1p128) return exact < 0 ? -INFINITY : INFINITY;
    const float nearest = (float)exact;
    return kl_from_bits(kl_bits(nearest) - (fabs((double)nearest) > fabs(exact))) + 0.0F;
}

static float step(const kl_tensor_core *core, float sum, const float *a, const float *b,
                  int32_t count) {
    double terms[KL_LONGEST_STEP];
    int32_t top = sum != 0 ? exponent_of(sum) : core->least_exponent, special = !isfinite(sum);
    for (int i = 0; i < count; i++) {
        const int32_t first = exponent_of(a[i]), second = exponent_of(b[i]);
        const int32_t is_zero = (a[i] == 0) | (b[i] == 0);
        const int32_t exponent = is_zero ? core->least_exponent : first + second;
        special |= (first > EXPONENT_BIAS) | (second > EXPONENT_BIAS);
        top = KL_MAX(top, exponent);
        terms[i] = (double)a[i] * b[i];
    }
    if (special) {
        double total = sum;
        for (int i = 0; i < count; i++) total += terms[i];
        return (float)total;
    }
    /* In units of the last kept bit a product is below 2^27, so 16 of them fit 32 bits. */
    const double to_units = power_of_two(core->kept_bits - top);
    int32_t products = 0;
    for (int i = 0; i < count; i++) products += (int32_t)(terms[i] * to_units);
    const double units = (double)products + (int32_t)(sum * to_units);
    return truncate_to_float(units * power_of_two(top - core->kept_bits));
}

float kl_tensor_core_chain(const kl_tensor_core *core, float sum, const float *a, const float *b,
                           int32_t count) {
    for (int32_t done = 0; done < count; done += core->step) {
        sum = step(core, sum, a + done, b + done, KL_MIN(core->step, count - done));
    }
    return sum;
}
