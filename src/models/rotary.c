/* Each float operation below is one that transformers performs on float32 tensors, in its order.
 * Checkpoints were trained with those roundings, and a position multiplies any difference. */
#include "models/rotary.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "ops/elementary.h"

const char *kl_rotary_kind_name(kl_rotary_kind kind) {
    static const char *const NAMES[KL_ROTARY_KIND_COUNT] = {"default", "linear", "llama3", "yarn"};
    return NAMES[kind];
}

/* The positions in which a pair turns by one radian, before scaling. */
static float plain_period(const kl_rotary_config *config, int32_t pair, int32_t width) {
    const float exponent = (float)(2 * pair) / (float)width;
    return (float)kl_pow((float)config->theta, exponent);
}

static float llama3_frequency(const kl_rotary_config *config, float plain) {
    const double low = config->llama3.low_frequency_factor;
    const double high = config->llama3.high_frequency_factor;
    const float factor = (float)config->factor;
    const float wavelength = 1 / plain * (float)(2 * M_PI);
    if (wavelength > (float)(config->original_length / low)) return plain / factor;
    if (wavelength < (float)(config->original_length / high)) return plain;
    const float turns = 1 / wavelength * (float)config->original_length;
    const float kept = (turns - (float)low) / (float)(high - low);
    return (1 - kept) * plain / factor + kept * plain;
}

/* The pair, as a real number, that turns `turns` times over the original context. */
static double pair_that_turns(const kl_rotary_config *config, double turns, int32_t width) {
    return width * kl_log(config->original_length / (turns * 2 * M_PI)) /
           (2 * kl_log(config->theta));
}

/* 0 for a pair that keeps its frequency, rising to 1 for one that is slowed by the whole factor. */
static float yarn_ramp(const kl_rotary_config *config, int32_t pair, int32_t width) {
    double low = pair_that_turns(config, config->yarn.beta_fast, width);
    double high = pair_that_turns(config, config->yarn.beta_slow, width);
    low = fmax(config->yarn.truncate ? floor(low) : low, 0);
    high = fmin(config->yarn.truncate ? ceil(high) : high, width - 1);
    if (low == high) high += 0.001;
    return fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
}

static float yarn_frequency(const kl_rotary_config *config, float period, float ramp) {
    const float slowed = 1 / ((float)config->factor * period), kept = 1 - ramp;
    return slowed * (1 - kept) + 1 / period * kept;
}

static double yarn_magnitude(double factor, double mscale) {
    return 0.1 * mscale * kl_log(factor) + 1;
}

static double amplitude(const kl_rotary_config *config) {
    if (config->kind != KL_ROTARY_YARN) return 1;
    if (config->yarn.attention_factor > 0) return config->yarn.attention_factor;
    if (config->yarn.mscale > 0 && config->yarn.mscale_all_dim > 0) {
        return yarn_magnitude(config->factor, config->yarn.mscale) /
               yarn_magnitude(config->factor, config->yarn.mscale_all_dim);
    }
    return yarn_magnitude(config->factor, 1);
}

static float frequency(const kl_rotary_config *config, int32_t pair, int32_t width) {
    const float period = plain_period(config, pair, width), plain = 1 / period;
    switch (config->kind) {
    case KL_ROTARY_LINEAR: return plain / (float)config->factor;
    case KL_ROTARY_LLAMA3: return llama3_frequency(config, plain);
    case KL_ROTARY_YARN: return yarn_frequency(config, period, yarn_ramp(config, pair, width));
    default: return plain;
    }
}

kl_rotary kl_rotary_compute(const kl_rotary_config *config) {
    kl_rotary rotary = {.width = config->width, .amplitude = (float)amplitude(config)};
    for (int32_t pair = 0; pair < rotary.width / 2; pair++) {
        rotary.frequencies[pair] = frequency(config, pair, rotary.width);
        if (config->divisors) rotary.frequencies[pair] /= config->divisors[pair];
    }
    return rotary;
}

double kl_rotary_context_length(const kl_rotary_config *config, int32_t stated_length) {
    if (config->kind != KL_ROTARY_YARN) return stated_length;
    return fmax(stated_length, floor(config->factor * config->original_length));
}

static void describe(char *text, size_t size, const kl_rotary_config *config) {
    switch (config->kind) {
    case KL_ROTARY_LINEAR:
        snprintf(text, size, "linear, theta %.10g, factor %g", config->theta, config->factor);
        break;
    case KL_ROTARY_LLAMA3:
        snprintf(text, size,
                 "llama3, theta %.10g, factor %g, original length %d, frequency factors %g to %g",
                 config->theta, config->factor, config->original_length,
                 config->llama3.low_frequency_factor, config->llama3.high_frequency_factor);
        break;
    case KL_ROTARY_YARN:
        snprintf(text, size,
                 "yarn, theta %.10g, factor %g, original length %d, attention factor %g, "
                 "beta %g to %g%s",
                 config->theta, config->factor, config->original_length, amplitude(config),
                 config->yarn.beta_slow, config->yarn.beta_fast,
                 config->yarn.truncate ? "" : ", not truncated");
        break;
    default: snprintf(text, size, "plain, theta %.10g", config->theta);
    }
    size_t length = strlen(text);
    if (config->is_partial) snprintf(text + length, size - length, ", width %d", config->width);
    length = strlen(text);
    if (config->divisors) snprintf(text + length, size - length, ", slowed by rope_freqs.weight");
}

keel_status kl_rotary_describe(char *text, size_t size, const kl_rotary_config *config,
                               keel_error *error) {
    /* The caller's locale may have a decimal comma. */
    locale_t neutral = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!neutral) return KL_FAIL_MEMORY(error);
    locale_t previous = uselocale(neutral);
    describe(text, size, config);
    uselocale(previous);
    freelocale(neutral);
    return KEEL_OK;
}
