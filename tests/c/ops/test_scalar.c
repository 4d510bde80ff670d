/* The scalar definitions against the C library in double precision, to the bounds they claim. */
#include <float.h>

#include "base/sizes.h"
#include "ops/elementary.h"
#include "ops/scalar.h"
#include "support/testing.h"

enum { SAMPLES = 400000 };

static void assert_within(double input, double error, double bound) {
    if (!(fabs(error) <= bound)) fail_msg("at %a the error is %g, above %g", input, error, bound);
}

static double between(uint64_t *seed, double least, double most) {
    return least + (most - least) * ((double)(test_random(seed) >> 11) * 0x1p-53);
}

static double float_ulp(double value) {
    return ldexp(1, KL_MAX(ilogb(value), FLT_MIN_EXP - 1) - (FLT_MANT_DIG - 1));
}

static double double_ulps(double actual, long double exact) {
    return (double)((actual - exact) / ldexpl(1, ilogbl(exact) - (DBL_MANT_DIG - 1)));
}

/* ---- 16-bit floats ---- */

typedef struct format {
    int mantissa_bits, bias;
    uint16_t infinity;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} format;

static const format F16 = {10, 15, 0x7c00, kl_from_f16, kl_to_f16_saturating};
static const format BF16 = {7, 127, 0x7f80, kl_from_bf16, kl_to_bf16};

/* IEEE 754's formula, which gives infinity's code the next power of two. */
static double magnitude_of(const format *type, uint16_t half) {
    const int exponent = half >> type->mantissa_bits, one = 1 << type->mantissa_bits;
    return ldexp(half % one + (exponent ? one : 0),
                 KL_MAX(exponent, 1) - type->bias - type->mantissa_bits);
}

static void check_widening(const format *type) {
    for (uint16_t half = 0; half < 0x8000; half++) {
        const float actual[] = {type->widen(half), type->widen(half | 0x8000)};
        if (half > type->infinity) {
            assert_true(isnan(actual[0]) && isnan(actual[1]));
            continue;
        }
        const float magnitude = half == type->infinity ? INFINITY : (float)magnitude_of(type, half);
        assert_same_floats(actual, ((float[]){magnitude, -magnitude}), 2);
    }
}

static void assert_narrows(const format *type, float value, int half) {
    assert_int_equal(type->narrow(value), half);
    assert_int_equal(type->narrow(-value), half | 0x8000);
}

/* Each value, and the floats at and beside each midpoint, up to the code `largest`. */
static void check_narrowing(const format *type, uint16_t largest) {
    for (uint16_t half = 0; half < type->infinity; half++) {
        const double value = magnitude_of(type, half);
        const float midpoint = (float)((value + magnitude_of(type, half + 1)) / 2);
        assert_narrows(type, (float)value, half);
        assert_narrows(type, nextafterf(midpoint, 0), half);
        assert_narrows(type, midpoint, KL_MIN(half + half % 2, largest));
        assert_narrows(type, nextafterf(midpoint, INFINITY), KL_MIN(half + 1, largest));
    }
    assert_narrows(type, FLT_TRUE_MIN, 0);
    assert_narrows(type, FLT_MAX, largest);
    assert_narrows(type, INFINITY, largest);
    static const uint32_t NANS[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (size_t i = 0; i < KL_COUNT(NANS); i++) {
        assert_true(isnan(type->widen(type->narrow(kl_from_bits(NANS[i])))));
    }
}

static void every_half_widens_exactly(void **state) {
    (void)state;
    check_widening(&F16);
    check_widening(&BF16);
}

static void narrowing_rounds_to_even_and_keeps_nan(void **state) {
    (void)state;
    check_narrowing(&F16, F16.infinity - 1);
    check_narrowing(&BF16, BF16.infinity);
}

/* ---- Functions of floats ---- */

static void powers_of_two(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < SAMPLES; i++) {
        const float x = (float)(i % 2 ? between(&seed, -126, 127) : between(&seed, -1, 1));
        const double exact = exp2((double)x);
        assert_within(x, (kl_exp2(x) - exact) / float_ulp(exact), 2);
        assert_within(x, kl_exp2_coarse(x) / exact - 1, 1.1e-4);
    }
    for (int whole = -126; whole <= 127; whole++) {
        const float x = (float)whole, exact = ldexpf(1, whole);
        assert_true(kl_exp2(x) == exact && kl_exp2_coarse(x) == exact && kl_pow2_whole(x) == exact);
    }
    assert_true(isnan(kl_exp2(NAN)) && isnan(kl_exp2_coarse(NAN)));
    assert_true(kl_pow2_whole(-127) == 0 && kl_pow2_whole(-1e30F) == 0 && kl_pow2_whole(NAN) == 0);
}

static void sines_and_cosines(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int i = 0; i < SAMPLES; i++) {
        const float angle = (float)between(&seed, 0, KL_MAX_POSITIONS >> i % 24);
        const kl_turn turn = kl_sincos(angle);
        assert_within(angle, turn.sine - sin((double)angle), 2e-7);
        assert_within(angle, turn.cosine - cos((double)angle), 2e-7);
    }
    assert_true(kl_sincos(0).cosine == 1 && kl_sincos(0).sine == 0);
}

/* Rounding the exponent costs up to |gate| epsilons, kl_exp2 two, and three operations half each.
 */
static void swiglu_is_silu_times_up(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (int i = 0; i < SAMPLES; i++) {
        const float gate = (float)ldexp(between(&seed, -80, 80), -(i % 12));
        const float up = (float)between(&seed, 1, 4);
        const double exact = gate / (1 + exp(-(double)gate)) * up;
        assert_within(gate, kl_swiglu(gate, up) / exact - 1, (fabsf(gate) + 3.5) * FLT_EPSILON);
    }
    assert_true(kl_swiglu(1000, 2) == 2000 && fabsf(kl_swiglu(-1000, 2)) < 1e-34F);
    assert_true(isnan(kl_swiglu(NAN, 1)) && isnan(kl_swiglu(1, NAN)));
}

/* ---- Functions of doubles ---- */

static void logarithms_and_exponentials(void **state) {
    (void)state;
    uint64_t seed = 4;
    for (int i = 0; i < SAMPLES / 8; i++) {
        const double x =
            ldexp(between(&seed, 0.5, 2), i % 2 ? 0 : test_random_between(&seed, -1060, 1020));
        assert_within(x, double_ulps(kl_log(x), logl(x)), 4);
        const double y = ldexp(between(&seed, -700, 700), -(i % 12));
        assert_within(y, double_ulps(kl_exp(y), expl(y)), 4);
    }
    assert_true(kl_log(1) == 0 && kl_exp(0) == 1);
}

/* The exponential magnifies the logarithm's error by the size of its argument. */
static void powers_of_rotary_bases(void **state) {
    (void)state;
    uint64_t seed = 5;
    for (int i = 0; i < SAMPLES / 8; i++) {
        const double base = exp(between(&seed, 0, 21)), power = between(&seed, -1, 1);
        assert_within(base, double_ulps(kl_pow(base, power), powl(base, power)),
                      4 + 9 * fabs(power * log(base)));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(narrowing_rounds_to_even_and_keeps_nan),
        cmocka_unit_test(powers_of_two),
        cmocka_unit_test(sines_and_cosines),
        cmocka_unit_test(swiglu_is_silu_times_up),
        cmocka_unit_test(logarithms_and_exponentials),
        cmocka_unit_test(powers_of_rotary_bases),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
