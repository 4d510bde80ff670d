/* Device memory that lives as long as a backend, and the weights that go into it. Like the driver's
 * calls, these keep their failure in the GPU and then give NULL. */
#ifndef KEEL_GPU_MEMORY_H
#define KEEL_GPU_MEMORY_H

#include "backends/gpu/driver.h"
#include "backends/gpu/kernels/arguments.h"
#include "base/buffer.h"
#include "base/pool.h"
#include "base/sizes.h"

typedef struct kl_gpu_memory {
    kl_gpu *gpu;
    kl_buffer allocations; /* an array of device addresses */
    size_t bytes;

    /* For loading. */
    kl_gpu_kernel *pack;
    void *transit;      /* rows on their way from the file to their packed place */
    void *host_transit; /* pinned; what the pool has packed */
    kl_pool *pool;
} kl_gpu_memory;

/* Some matrices with the same columns as one: part i's row r is row
 * first_rows[i] + r / 8 * row_spacing + r % 8. The spacing is 8, or 16 for two parts of one type
 * that share each strip. Each part is an array with a matrix for each of `experts`, or 1. */
typedef struct kl_gpu_stack {
    const kl_tensor *parts[KL_GPU_MAX_PARTS];
    int32_t count, experts, first_rows[KL_GPU_MAX_PARTS], row_spacing, rows;
} kl_gpu_stack;

static inline int32_t kl_gpu_padded(int32_t size) {
    return KL_ROUND_UP(size, KL_GPU_PADDING);
}

void kl_gpu_memory_init(kl_gpu_memory *memory, kl_gpu *gpu);

/* Frees what only loading needs. */
void kl_gpu_memory_end_loading(kl_gpu_memory *memory);
void kl_gpu_memory_free(kl_gpu_memory *memory);

/* Zero bytes give NULL and no failure. */
void *kl_gpu_allocate(kl_gpu_memory *memory, size_t bytes);
void *kl_gpu_allocate_zeroed(kl_gpu_memory *memory, size_t bytes);

/* Copies `count` floats, followed by zeros up to a multiple of KL_GPU_PADDING. NULL gives NULL. */
const float *kl_gpu_upload_vector(kl_gpu_memory *memory, const float *values, int32_t count);

/* A stack of one float type, in the layout that both profiles use for those. */
kl_gpu_weights kl_gpu_upload_floats(kl_gpu_memory *memory, const kl_gpu_stack *stack);

/* The stored bytes of each row of a strip; NULL for padding. */
typedef struct kl_gpu_strip {
    kl_dtype dtype;
    int32_t columns;
    const void *rows[KL_GPU_STRIP];
} kl_gpu_strip;

/* A layout for quantized weights. Strips lie one after another. */
typedef struct kl_gpu_packer {
    size_t (*strip_bytes)(kl_dtype dtype, int32_t columns);
    /* Runs on several threads at once. `packed` is aligned to 16 bytes if the size is, and zero. */
    void (*pack)(void *packed, const kl_gpu_strip *strip);
} kl_gpu_packer;

/* A stack of quantized types, packed on the host. */
kl_gpu_weights kl_gpu_upload_packed(kl_gpu_memory *memory, const kl_gpu_stack *stack,
                                    const kl_gpu_packer *packer);

#endif
