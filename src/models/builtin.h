/* Tiny models with seeded weights that need no file, for checking a device. */
#ifndef KEEL_MODELS_BUILTIN_H
#define KEEL_MODELS_BUILTIN_H

#include "models/builder.h"

/* Fills in `config`, which is the builder's, makes up the weights and builds the plan. */
keel_status kl_builtin_build(kl_builder *builder, kl_config *config, const char *name);

/* The same, for the model that kl_model_open_miniature describes. */
keel_status kl_miniature_build(kl_builder *builder, kl_config *config, const kl_config *original);

#endif
