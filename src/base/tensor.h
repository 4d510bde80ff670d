/* A matrix of weights as its file stores it. */
#ifndef KEEL_BASE_TENSOR_H
#define KEEL_BASE_TENSOR_H

#include "base/dtype.h"
#include "base/mapping.h"

typedef struct kl_tensor {
    const char *name; /* in the file */
    kl_dtype dtype;
    int32_t rows, columns; /* a vector is one row; a row is whole blocks */
    const void *data;      /* [rows][columns], little-endian, of any alignment */
    kl_mapping mapping;    /* that `data` lies in, if any; not owned */
    /* If not 0, the rows form heads of this size, and the file interleaves the two halves of each
     * head, as GGUF does for Llama's queries and keys. */
    int32_t paired_head_size;
    const struct kl_tensor *source; /* the stored tensor that this one widens, or NULL */
} kl_tensor;

static inline const kl_tensor *kl_tensor_as_stored(const kl_tensor *tensor) {
    return tensor->source ? tensor->source : tensor;
}

size_t kl_tensor_row_bytes(const kl_tensor *tensor);

/* Rows that are consecutive here follow each other in memory only without paired_head_size. */
const void *kl_tensor_row(const kl_tensor *tensor, int32_t row);

/* Call this on rows that have been copied elsewhere, so that they do not count twice. */
void kl_tensor_release_rows(const kl_tensor *tensor, int32_t first, int32_t count);

#endif
