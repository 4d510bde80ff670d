#include "base/tensor.h"

size_t kl_tensor_row_bytes(const kl_tensor *tensor) {
    return kl_dtype_bytes(tensor->dtype, (size_t)tensor->columns);
}

static const void *stored_row(const kl_tensor *tensor, int32_t row) {
    return (const char *)tensor->data + (size_t)row * kl_tensor_row_bytes(tensor);
}

const void *kl_tensor_row(const kl_tensor *tensor, int32_t row) {
    if (!tensor->paired_head_size) return stored_row(tensor, row);
    const int32_t within = row % tensor->paired_head_size, half = tensor->paired_head_size / 2;
    return stored_row(tensor, row - within + within % half * 2 + within / half);
}

/* A page that is released early is just read again, so the order of the rows does not matter. */
void kl_tensor_release_rows(const kl_tensor *tensor, int32_t first, int32_t count) {
    if (!tensor->mapping.size) return;
    kl_mapping_release(&tensor->mapping, stored_row(tensor, first),
                       (size_t)count * kl_tensor_row_bytes(tensor));
}
