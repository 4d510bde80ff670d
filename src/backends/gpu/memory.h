/* Device memory that lives as long as a backend, and the weights that go into it. Like the driver's
 * calls, these keep their failure in the GPU and then give NULL. */
#ifndef KEEL_GPU_MEMORY_H
#define KEEL_GPU_MEMORY_H

#include "backends/gpu/driver.h"
#include "backends/gpu/kernels/arguments.h"
#include "base/buffer.h"
#include "base/sizes.h"

typedef struct kl_gpu_memory {
    kl_gpu *gpu;
    kl_buffer allocations; /* an array of device addresses */
    size_t bytes;
    kl_gpu_kernel *pack;
    void *transit; /* rows on their way from the file to their packed place */
} kl_gpu_memory;

static inline int32_t kl_gpu_padded(int32_t size) {
    return KL_ROUND_UP(size, KL_GPU_PADDING);
}

void kl_gpu_memory_init(kl_gpu_memory *memory, kl_gpu *gpu);
void kl_gpu_memory_free(kl_gpu_memory *memory);

void *kl_gpu_allocate(kl_gpu_memory *memory, size_t bytes);
void *kl_gpu_allocate_zeroed(kl_gpu_memory *memory, size_t bytes);

/* Copies `count` floats, followed by zeros up to a multiple of KL_GPU_PADDING. NULL gives NULL. */
const float *kl_gpu_upload_vector(kl_gpu_memory *memory, const float *values, int32_t count);

/* Puts row r of `tensor` at row first_row + r / 8 * row_spacing + r % 8 of a packed matrix. */
void kl_gpu_upload_weights(kl_gpu_memory *memory, void *packed, const kl_tensor *tensor,
                           int32_t first_row, int32_t row_spacing);

#endif
