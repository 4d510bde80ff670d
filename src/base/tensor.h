/* A matrix of weights as its file stores it. */
#ifndef KEEL_BASE_TENSOR_H
#define KEEL_BASE_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum kl_dtype { KL_BF16, KL_F16, KL_F32, KL_DTYPE_COUNT } kl_dtype;

typedef struct kl_tensor {
    const char *name; /* in the file */
    kl_dtype dtype;
    int32_t rows, columns; /* a vector is one row */
    const void *data;      /* [rows][columns], little-endian, of any alignment */
    bool mapped;           /* `data` lies in a kl_mapping */
} kl_tensor;

const char *kl_dtype_name(kl_dtype dtype);
size_t kl_dtype_size(kl_dtype dtype);

size_t kl_tensor_row_bytes(const kl_tensor *tensor);
const void *kl_tensor_row(const kl_tensor *tensor, int32_t row);

/* Call this on rows that have been copied elsewhere, so that they do not count twice. */
void kl_tensor_release_rows(const kl_tensor *tensor, int32_t first, int32_t count);

#endif
