/* What a checkpoint says about generating: the tokens that end a reply, and how to sample. */
#include "base/file.h"
#include "models/config_json.h"
#include "models/family.h"
#include "models/generation.h"

#define EOS "eos_token_id"

static const kl_sampling_keys SAMPLING_KEYS = {"temperature", "top_p", "min_p",
                                               "repetition_penalty", "top_k"};

static keel_status read_both(kl_config *config, const kl_fields *model,
                             const kl_fields *generation) {
    kl_fields text = {0};
    if (config->family->text_name) KL_TRY(kl_field_section(&text, model, "text_config"));
    /* The family's usual token stands only if the checkpoint says nothing at all. */
    const bool stated =
        json_object_get(model->object, EOS) || kl_field(&text, EOS) || kl_field(generation, EOS);
    if (stated || config->eos_tokens[0] >= config->vocabulary_size) config->eos_token_count = 0;
    KL_TRY(kl_config_read_eos_tokens(config, model, EOS));
    KL_TRY(kl_config_read_eos_tokens(config, &text, EOS));
    KL_TRY(kl_config_read_eos_tokens(config, generation, EOS));
    return kl_config_read_sampling(config, generation, &SAMPLING_KEYS);
}

keel_status kl_config_read_generation(kl_config *config, const kl_fields *fields,
                                      const char *folder) {
    const kl_path path = kl_path_join(folder, "generation_config.json");
    kl_fields generation = {0};
    if (kl_path_exists(path.text)) {
        KL_TRY(kl_fields_load(&generation, path.text, fields->warnings, fields->error));
    }
    const keel_status status = read_both(config, fields, &generation);
    json_decref(generation.object);
    return status;
}
