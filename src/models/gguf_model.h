/* A model from a GGUF file. docs/gguf.md lists the keys that count. */
#ifndef KEEL_MODELS_GGUF_MODEL_H
#define KEEL_MODELS_GGUF_MODEL_H

#include "formats/gguf.h"
#include "models/builder.h"
#include "models/fields.h"

/* Reads the settled `config`, which is the builder's, and the builder's weights, and builds the
 * plan. */
keel_status kl_gguf_build(kl_builder *builder, kl_config *config, const kl_gguf *gguf);

/* Turns transformers' name of a tensor, such as "model.layers.3.mlp.up_proj.weight", into GGUF's.
 */
void kl_gguf_translate_name(const kl_family *family, char *name, size_t size);

/* ---- The parts of kl_gguf_build ---- */

/* `fields` holds the keys that start with the architecture's name, less that name. Some settings
 * show only in which tensors there are. */
keel_status kl_config_read_gguf(kl_config *config, const kl_fields *fields, kl_weights *weights);

/* The end tokens and the sampling defaults. `fields` holds all the metadata. */
keel_status kl_config_read_gguf_generation(kl_config *config, const kl_fields *fields,
                                           const kl_gguf *gguf);

#endif
