/* The GGUF format: a header of typed keys and values, a list of tensors, and their bytes. */
#ifndef KEEL_FORMATS_GGUF_H
#define KEEL_FORMATS_GGUF_H

#include "formats/weights.h"

/* Sets `*file` to the GGUF file that `path` means, or to "" if it means none. A part of a split
 * model means its first part, and a folder means the one model in it. */
keel_status kl_gguf_locate(const char *path, kl_path *file, keel_error *error);

/* One file, whose metadata has been checked to lie inside it. */
typedef struct kl_gguf {
    kl_path path;
    kl_mapping mapping;
    /* Each key's value, with numbers as reals. Strings need not be valid UTF-8. An array is only
     * described here, by an object; kl_gguf_find_array reads it. */
    json_t *metadata;
    json_t *array_offsets;
    uint64_t tensor_count;
    size_t tensor_list; /* its offset */
} kl_gguf;

/* Close `gguf` even if this fails. */
keel_status kl_gguf_open(kl_gguf *gguf, const char *path, keel_error *error);
void kl_gguf_close(kl_gguf *gguf);

/* Adds the tensors of `first` and of the other parts of its model, and sorts them. A tensor of
 * more than two dimensions has the product of all but the innermost as its rows. */
keel_status kl_gguf_read_weights(kl_weights *weights, const kl_gguf *first, keel_error *error);

/* ---- Arrays, which are read in place ---- */

typedef enum kl_gguf_items { KL_GGUF_STRINGS, KL_GGUF_NUMBERS } kl_gguf_items;

typedef struct kl_gguf_array {
    size_t count; /* 0 if the key is absent */
    uint32_t type;
    const unsigned char *next;
} kl_gguf_array;

/* Fails if the key holds anything but an array of such items. The message lacks the path. */
keel_status kl_gguf_find_array(const kl_gguf *gguf, const char *key, kl_gguf_items items,
                               kl_gguf_array *array, keel_error *error);

/* Each takes the next item, of which there must be one. */
const char *kl_gguf_next_string(kl_gguf_array *array, size_t *length);
double kl_gguf_next_number(kl_gguf_array *array);

/* The values of tokenizer.ggml.token_type. */
typedef enum kl_gguf_token_type {
    KL_GGUF_NORMAL = 1,
    KL_GGUF_UNKNOWN,
    KL_GGUF_CONTROL,
    KL_GGUF_USER_DEFINED,
    KL_GGUF_UNUSED,
    KL_GGUF_BYTE
} kl_gguf_token_type;

#endif
