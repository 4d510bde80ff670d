/* Settings from the JSON files that transformers writes. */
#ifndef KEEL_MODELS_CONFIG_JSON_H
#define KEEL_MODELS_CONFIG_JSON_H

#include "models/config.h"
#include "models/fields.h"

/* Reads the folder's config.json and any generation_config.json into a settled config. */
keel_status kl_config_read_json(kl_config *config, const char *folder, kl_warnings *warnings,
                                keel_error *error);

/* Parts of that, for when the sizes in `config` have been read. `fields` is config.json; for the
 * first two it is the text model's part of it. */
keel_status kl_config_read_layers(kl_config *config, const kl_fields *fields);
keel_status kl_config_read_rotary(kl_config *config, const kl_fields *fields);
keel_status kl_config_read_generation(kl_config *config, const kl_fields *fields,
                                      const char *folder);

#endif
