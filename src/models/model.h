/* What the engine needs from a model, beyond keel.h. */
#ifndef KEEL_MODELS_MODEL_H
#define KEEL_MODELS_MODEL_H

#include "keel.h"
#include "ops/plan.h"

const kl_plan *kl_model_plan(const keel_model *model);

/* A built-in model with the family of `original`, and its sizes of a head and of a recurrent state,
 * by which a GPU picks kernels. All else is as small as can be, and the embedding is of floats. */
keel_status kl_model_open_miniature(const keel_model *original, keel_model **miniature,
                                    keel_error *error);

/* The kind of GPU that last passed its start-up check in a profile for this model, or NULL. */
_Atomic(const char *) *kl_model_checked_gpu(keel_model *model, kl_numerics numerics);

/* The sampling settings of generation_config.json, as vLLM reads them. Where it is silent they are
 * neutral: temperature 1, top_k 0, top_p 1, min_p 0 and repetition_penalty 1. */
typedef struct kl_sampling_defaults {
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k;
} kl_sampling_defaults;

const kl_sampling_defaults *kl_model_sampling_defaults(const keel_model *model);

#endif
