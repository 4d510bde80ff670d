#include "backends/gpu/memory.h"

#include <assert.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"

enum { TRANSIT_BYTES = 32 << 20 };

void kl_gpu_memory_init(kl_gpu_memory *memory, kl_gpu *gpu) {
    *memory = (kl_gpu_memory){.gpu = gpu};
    memory->pack = gpu->driver->find_kernel(gpu, "portable/elementwise", "pack");
    memory->transit = kl_gpu_allocate(memory, TRANSIT_BYTES);
}

void kl_gpu_memory_end_loading(kl_gpu_memory *memory) {
    kl_pool_destroy(memory->pool);
    if (memory->host_transit)
        memory->gpu->driver->release_pinned(memory->gpu, memory->host_transit);
    memory->pool = NULL;
    memory->host_transit = NULL;
}

void kl_gpu_memory_free(kl_gpu_memory *memory) {
    kl_gpu_memory_end_loading(memory);
    for (size_t at = 0; at < memory->allocations.length; at += sizeof(void *)) {
        void *address;
        memcpy(&address, memory->allocations.data + at, sizeof address);
        memory->gpu->driver->release(memory->gpu, address);
    }
    free(memory->allocations.data);
}

void *kl_gpu_allocate(kl_gpu_memory *memory, size_t bytes) {
    kl_gpu *gpu = memory->gpu;
    void *address = bytes ? gpu->driver->allocate(gpu, bytes) : NULL;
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
    if (address) memory->gpu->driver->fill(memory->gpu, address, 0, bytes);
    return address;
}

const float *kl_gpu_upload_vector(kl_gpu_memory *memory, const float *values, int32_t count) {
    if (!values) return NULL;
    float *copy = kl_gpu_allocate_zeroed(memory, (size_t)kl_gpu_padded(count) * sizeof *values);
    memory->gpu->driver->upload(memory->gpu, copy, values, (size_t)count * sizeof *values);
    memory->gpu->driver->wait_for_all(memory->gpu); /* the caller may free `values` */
    return copy;
}

/* Where each part's strips lie. Interleaved parts count as one. */
static kl_gpu_weights lay_out(const kl_gpu_stack *stack, size_t (*strip_bytes)(kl_dtype, int32_t)) {
    const int32_t count = stack->row_spacing == 8 ? stack->count : 1;
    kl_gpu_weights weights = {.part_count = count};
    for (int32_t i = 0; i < count; i++) {
        const kl_tensor *tensor = stack->parts[i];
        const int32_t end = i + 1 < count ? stack->first_rows[i + 1] : stack->rows;
        const size_t bytes = strip_bytes(tensor->dtype, tensor->columns);
        weights.parts[i] = (kl_gpu_part){.offset = weights.expert_bytes,
                                         .first_strip = stack->first_rows[i] / KL_GPU_STRIP,
                                         .strip_bytes = (int32_t)bytes,
                                         .dtype = (int32_t)tensor->dtype};
        weights.expert_bytes += (size_t)(end - stack->first_rows[i]) / KL_GPU_STRIP * bytes;
    }
    return weights;
}

/* ---- Floats, which a kernel puts in place ---- */

static size_t float_strip_bytes(kl_dtype dtype, int32_t columns) {
    return kl_dtype_bytes(dtype, (size_t)kl_gpu_padded(columns)) * KL_GPU_STRIP;
}

static void upload_matrix(kl_gpu_memory *memory, kl_pack_arguments arguments,
                          const kl_tensor *tensor) {
    kl_gpu *gpu = memory->gpu;
    const size_t row_bytes = kl_tensor_row_bytes(tensor);
    const int32_t piece = (int32_t)(TRANSIT_BYTES / row_bytes);
    assert(piece > 0);
    arguments.paired_head_size = tensor->paired_head_size;
    for (int32_t done = 0; done < tensor->rows; done += piece) {
        const int32_t rows = KL_MIN(piece, tensor->rows - done);
        gpu->driver->upload(gpu, memory->transit,
                            (const char *)tensor->data + (size_t)done * row_bytes,
                            (size_t)rows * row_bytes);
        gpu->driver->wait_for_all(gpu); /* or the copy could bring the released pages back */
        kl_tensor_release_rows(tensor, done, rows);
        arguments.first_stored_row = done;
        const kl_gpu_launch launch = {.kernel = memory->pack,
                                      .grid_x = rows,
                                      .grid_y = KL_CEIL_DIV(tensor->columns, KL_GPU_PACK_THREADS),
                                      .threads = KL_GPU_PACK_THREADS};
        gpu->driver->launch(gpu, &launch, &arguments);
    }
}

kl_gpu_weights kl_gpu_upload_floats(kl_gpu_memory *memory, const kl_gpu_stack *stack) {
    const kl_tensor *first = stack->parts[0];
    kl_gpu_weights weights = lay_out(stack, float_strip_bytes);
    char *packed = kl_gpu_allocate_zeroed(memory, weights.expert_bytes * (size_t)stack->experts);
    weights.data = packed;
    for (int32_t i = 0; packed && i < stack->count * stack->experts; i++) {
        const int32_t part = i / stack->experts, expert = i % stack->experts;
        const kl_pack_arguments arguments = {
            .source = memory->transit,
            .packed = packed + (size_t)expert * weights.expert_bytes,
            .value_bytes = (int32_t)kl_dtype_size(first->dtype),
            .columns = first->columns,
            .padded_columns = kl_gpu_padded(first->columns),
            .first_row = stack->first_rows[part],
            .row_spacing = stack->row_spacing,
        };
        upload_matrix(memory, arguments, &stack->parts[part][expert]);
    }
    return weights;
}

/* ---- Quantized types, which the host packs ---- */

/* Consecutive strips of one part of one expert. */
typedef struct piece {
    const kl_gpu_stack *stack;
    const kl_gpu_packer *packer;
    const kl_gpu_part *layout;
    int32_t part, expert, first_strip;
    char *packed;
} piece;

static void pack_strip(void *job, int32_t index, int32_t thread) {
    (void)thread;
    const piece *self = job;
    const kl_gpu_stack *stack = self->stack;
    const bool interleaved = stack->row_spacing != 8;
    kl_gpu_strip strip = {(kl_dtype)self->layout->dtype, stack->parts[0]->columns, {0}};
    for (int32_t i = 0; i < KL_GPU_STRIP; i++) {
        const kl_tensor *tensor = &stack->parts[interleaved ? i / 8 : self->part][self->expert];
        const int32_t number = self->first_strip + index;
        const int32_t row = interleaved ? number * 8 + i % 8 : number * KL_GPU_STRIP + i;
        if (row < tensor->rows) strip.rows[i] = kl_tensor_row(tensor, row);
    }
    const size_t bytes = (size_t)self->layout->strip_bytes;
    self->packer->pack(memset(self->packed + (size_t)index * bytes, 0, bytes), &strip);
}

/* Releases the rows that the piece's first `strips` strips came from. */
static void release_sources(const piece *self, int32_t strips) {
    const kl_gpu_stack *stack = self->stack;
    const int32_t sources = stack->row_spacing / 8, height = KL_GPU_STRIP / sources;
    for (int32_t i = 0; i < sources; i++) {
        const kl_tensor *tensor = &stack->parts[self->part + i][self->expert];
        const int32_t first = KL_MIN(self->first_strip * height, tensor->rows);
        kl_tensor_release_rows(tensor, first, KL_MIN(strips * height, tensor->rows - first));
    }
}

static void upload_part(kl_gpu_memory *memory, piece *job, char *to, int32_t strips) {
    kl_gpu *gpu = memory->gpu;
    const size_t bytes = (size_t)job->layout->strip_bytes;
    assert(bytes > 0 && bytes <= TRANSIT_BYTES);
    const int32_t most = (int32_t)(TRANSIT_BYTES / bytes);
    for (job->first_strip = 0; job->first_strip < strips; job->first_strip += most) {
        const int32_t count = KL_MIN(most, strips - job->first_strip);
        kl_pool_run(memory->pool, pack_strip, job, count);
        gpu->driver->upload(gpu, to + (size_t)job->first_strip * bytes, job->packed,
                            (size_t)count * bytes);
        release_sources(job, count);
        gpu->driver->wait_for_all(gpu);
    }
}

kl_gpu_weights kl_gpu_upload_packed(kl_gpu_memory *memory, const kl_gpu_stack *stack,
                                    const kl_gpu_packer *packer) {
    kl_gpu *gpu = memory->gpu;
    kl_gpu_weights weights = lay_out(stack, packer->strip_bytes);
    char *packed = kl_gpu_allocate(memory, weights.expert_bytes * (size_t)stack->experts);
    weights.data = packed;
    if (packed && !memory->pool) {
        memory->host_transit = gpu->driver->allocate_pinned(gpu, TRANSIT_BYTES);
        if (memory->host_transit)
            (void)kl_pool_create(kl_probe_cpus(KL_THIS_SYSTEM).physical, &memory->pool,
                                 &gpu->failure);
    }
    for (int32_t i = 0; i < weights.part_count * stack->experts; i++) {
        if (gpu->failure.status != KEEL_OK) break;
        const int32_t part = i / stack->experts, expert = i % stack->experts;
        const kl_gpu_part *layout = &weights.parts[part];
        const int32_t end =
            part + 1 < weights.part_count ? layout[1].first_strip : stack->rows / KL_GPU_STRIP;
        piece job = {stack, packer, layout, part, expert, 0, memory->host_transit};
        upload_part(memory, &job, packed + (size_t)expert * weights.expert_bytes + layout->offset,
                    end - layout->first_strip);
    }
    return weights;
}
