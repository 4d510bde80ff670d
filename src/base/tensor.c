#include "base/tensor.h"

#include "base/file.h"

static const struct {
    const char *name;
    size_t size;
} DTYPES[KL_DTYPE_COUNT] = {[KL_BF16] = {"BF16", 2}, [KL_F16] = {"F16", 2}, [KL_F32] = {"F32", 4}};

const char *kl_dtype_name(kl_dtype dtype) {
    return DTYPES[dtype].name;
}

size_t kl_dtype_size(kl_dtype dtype) {
    return DTYPES[dtype].size;
}

size_t kl_tensor_row_bytes(const kl_tensor *tensor) {
    return (size_t)tensor->columns * kl_dtype_size(tensor->dtype);
}

const void *kl_tensor_row(const kl_tensor *tensor, int32_t row) {
    return (const char *)tensor->data + (size_t)row * kl_tensor_row_bytes(tensor);
}

void kl_tensor_release_rows(const kl_tensor *tensor, int32_t first, int32_t count) {
    if (!tensor->mapped) return;
    kl_mapping_release(kl_tensor_row(tensor, first), (size_t)count * kl_tensor_row_bytes(tensor));
}
