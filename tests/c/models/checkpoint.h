/* Changing and opening a tiny model's folder. JSON is written with ' for ". */
#ifndef KEEL_TESTS_CHECKPOINT_H
#define KEEL_TESTS_CHECKPOINT_H

#include "base/buffer.h"
#include "support/testing.h"
#include "support/tiny_model.h"

/* Writes tiny_model_default() as a model of this family. */
kl_path checkpoint_create(const char *family);

json_t *parse_json(const char *text);

void write_file(const kl_path *folder, const char *name, const void *bytes, size_t size);
void write_json(const kl_path *folder, const char *name, const char *text);
void remove_file(const kl_path *folder, const char *name);

/* Merges `patch` into config.json. A value of 'absent' removes its key. */
void patch_config(const kl_path *folder, const char *patch);

/* A safetensors file in memory. */
typedef struct weights_file {
    json_t *header;
    kl_buffer data;
} weights_file;

/* Reads model.safetensors. */
weights_file weights_load(const kl_path *folder);

/* Appends the tensor `name` of `from` to `to`, as `new_name`. */
void weights_copy(weights_file *to, const char *new_name, const weights_file *from,
                  const char *name);

/* Writes the file and frees it. */
void weights_save(weights_file *file, const kl_path *folder, const char *name);
void weights_free(weights_file *file);

/* Rewrites model.safetensors without the tensor `dropped`, and with a copy of `source` named
 * `added`. `dropped` and `added` may be NULL. */
void edit_tensors(const kl_path *folder, const char *dropped, const char *added,
                  const char *source);

keel_model *open_model(const kl_path *folder);

/* Opening must fail with `status` and a message that holds both `file` and `cause`. */
void expect_refusal(const char *path, keel_status status, const char *file, const char *cause);

void expect_text(const char *text, const char *part);

/* The model must have exactly one warning, which holds `part`. */
void expect_warning(const keel_model *model, const char *part);

/* The two plans must have the same ops, with equal weights. */
void expect_same_plans(const keel_model *actual, const keel_model *expected);

#endif
