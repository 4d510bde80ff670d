/* From rotary settings to frequencies. docs/models.md defines the arithmetic. */
#ifndef KEEL_MODELS_ROTARY_H
#define KEEL_MODELS_ROTARY_H

#include "ops/plan.h"

typedef enum kl_rotary_kind {
    KL_ROTARY_PLAIN,
    KL_ROTARY_LINEAR,
    KL_ROTARY_LLAMA3,
    KL_ROTARY_YARN,
    KL_ROTARY_KIND_COUNT
} kl_rotary_kind;

typedef struct kl_rotary_config {
    kl_rotary_kind kind;
    bool is_partial;         /* only the start of each head turns */
    int32_t width;           /* of that part; settling the config fills it in for a whole head */
    double theta;            /* above 1 */
    double factor;           /* at least 1; all but PLAIN */
    int32_t original_length; /* LLAMA3 and YARN: the context before it was stretched */
    struct {
        double low_frequency_factor, high_frequency_factor; /* 0 < low < high */
    } llama3;
    struct {
        double attention_factor;       /* 0: from `factor` and the next two */
        double mscale, mscale_all_dim; /* they count only if neither is 0 */
        double beta_fast, beta_slow;
        bool truncate;
    } yarn;
    const float *divisors; /* one for each frequency, on top of the rest; or NULL */
} kl_rotary_config;

/* As transformers spells it. */
const char *kl_rotary_kind_name(kl_rotary_kind kind);

kl_rotary kl_rotary_compute(const kl_rotary_config *config);

/* The context length of a model that states `stated_length`, which YaRN may stretch. */
double kl_rotary_context_length(const kl_rotary_config *config, int32_t stated_length);

/* The settings in words, which may be cut to fit `size` bytes. */
keel_status kl_rotary_describe(char *text, size_t size, const kl_rotary_config *config,
                               keel_error *error);

#endif
