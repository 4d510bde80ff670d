#include "ops/elementary.h"

#include <math.h>

static const double LN2_HIGH = 0x1.62e42fefa39efp-1, LN2_LOW = 0x1.abc9e3b39803fp-56;

double kl_log(double x) {
    int exponent;
    double mantissa = frexp(x, &exponent);
    if (mantissa < 0.75) {
        mantissa *= 2;
        exponent--;
    }
    /* log(m) = 2 (t + t^3 / 3 + t^5 / 5 + ...), where |t| is at most 1/5. */
    const double t = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int odd = 25; odd >= 1; odd -= 2) series = fma(series, t * t, 1.0 / odd);
    return fma(exponent, LN2_HIGH, 2 * t * series);
}

double kl_exp(double x) {
    const double whole = floor(x / LN2_HIGH + 0.5);
    const double rest = fma(-whole, LN2_LOW, fma(-whole, LN2_HIGH, x));
    double series = 1;
    for (int term = 15; term >= 1; term--) series = fma(series, rest / term, 1);
    return ldexp(series, (int)whole);
}

double kl_pow(double x, double y) {
    return kl_exp(y * kl_log(x));
}
