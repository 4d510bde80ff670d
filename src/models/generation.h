/* Reading end tokens and sampling defaults, under whatever keys a format has for them. */
#ifndef KEEL_MODELS_GENERATION_H
#define KEEL_MODELS_GENERATION_H

#include "models/config.h"
#include "models/fields.h"

/* Warns of a token that the model lacks. `key` is where it came from. */
keel_status kl_config_add_eos_token(kl_config *config, const kl_fields *fields, const char *key,
                                    double token);

/* Adds the token, or the list of tokens, that `key` may hold. */
keel_status kl_config_read_eos_tokens(kl_config *config, const kl_fields *fields, const char *key);

typedef struct kl_sampling_keys {
    const char *temperature, *top_p, *min_p, *repetition_penalty, *top_k;
} kl_sampling_keys;

keel_status kl_config_read_sampling(kl_config *config, const kl_fields *fields,
                                    const kl_sampling_keys *keys);

#endif
