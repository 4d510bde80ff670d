#include "backends/gpu/memory.h"

#include <assert.h>
#include <stdlib.h>

#include "base/error.h"

enum { TRANSIT_BYTES = 32 << 20 };

void kl_gpu_memory_init(kl_gpu_memory *memory, kl_gpu *gpu) {
    *memory = (kl_gpu_memory){.gpu = gpu};
    memory->pack = gpu->driver->find_kernel(gpu, "portable/elementwise", "pack");
    memory->transit = kl_gpu_allocate(memory, TRANSIT_BYTES);
}

void kl_gpu_memory_free(kl_gpu_memory *memory) {
    for (size_t at = 0; at < memory->allocations.length; at += sizeof(void *)) {
        void *address;
        memcpy(&address, memory->allocations.data + at, sizeof address);
        memory->gpu->driver->release(memory->gpu, address);
    }
    free(memory->allocations.data);
}

void *kl_gpu_allocate(kl_gpu_memory *memory, size_t bytes) {
    kl_gpu *gpu = memory->gpu;
    void *address = gpu->driver->allocate(gpu, bytes);
    if (!address) return NULL;
    if (!kl_buffer_append(&memory->allocations, &address, sizeof address)) {
        gpu->driver->release(gpu, address);
        (void)KL_FAIL_MEMORY(&gpu->failure);
        return NULL;
    }
    memory->bytes += bytes;
    return address;
}

void *kl_gpu_allocate_zeroed(kl_gpu_memory *memory, size_t bytes) {
    void *address = kl_gpu_allocate(memory, bytes);
    memory->gpu->driver->fill(memory->gpu, address, 0, bytes);
    return address;
}

const float *kl_gpu_upload_vector(kl_gpu_memory *memory, const float *values, int32_t count) {
    if (!values) return NULL;
    float *copy = kl_gpu_allocate_zeroed(memory, (size_t)kl_gpu_padded(count) * sizeof *values);
    memory->gpu->driver->upload(memory->gpu, copy, values, (size_t)count * sizeof *values);
    memory->gpu->driver->wait_for_all(memory->gpu); /* the caller may free `values` */
    return copy;
}

void kl_gpu_upload_weights(kl_gpu_memory *memory, void *packed, const kl_tensor *tensor,
                           int32_t first_row, int32_t row_spacing) {
    kl_gpu *gpu = memory->gpu;
    const size_t row_bytes = kl_tensor_row_bytes(tensor);
    const int32_t piece = (int32_t)(TRANSIT_BYTES / row_bytes / 8 * 8);
    assert(piece > 0);
    for (int32_t done = 0; done < tensor->rows; done += piece) {
        const int32_t rows = KL_MIN(piece, tensor->rows - done);
        gpu->driver->upload(gpu, memory->transit, kl_tensor_row(tensor, done),
                            (size_t)rows * row_bytes);
        kl_tensor_release_rows(tensor, done, rows);
        const kl_pack_arguments arguments = {
            .source = memory->transit,
            .packed = packed,
            .value_bytes = (int32_t)kl_dtype_size(tensor->dtype),
            .columns = tensor->columns,
            .padded_columns = kl_gpu_padded(tensor->columns),
            .first_row = first_row + done / 8 * row_spacing,
            .row_spacing = row_spacing,
        };
        const kl_gpu_launch launch = {.kernel = memory->pack,
                                      .grid_x = rows,
                                      .grid_y = KL_CEIL_DIV(tensor->columns, KL_GPU_SIMPLE_THREADS),
                                      .threads = KL_GPU_SIMPLE_THREADS};
        gpu->driver->launch(gpu, &launch, &arguments);
    }
}
