/* Packs a step into the one block of memory that goes to the device:
 *
 *     readouts, rows, segments, spans, query tiles, page tables, logit edits and masks
 *
 * The first four have lengths that depend only on the step's kl_gpu_shape, and a graph's shape has
 * no query tiles, so every address that a graph records stays right from step to step. */
#ifndef KEEL_GPU_STEP_INPUTS_H
#define KEEL_GPU_STEP_INPUTS_H

#include "backends/gpu/kernels/arguments.h"
#include "keel.h"
#include "ops/step.h"

/* What is the same for every step of a backend. */
typedef struct kl_gpu_packing {
    bool recurrent;                          /* only then are there segments */
    int32_t page_size, group;                /* query heads to a KV head */
    int32_t busy_spans;                      /* how many spans fill the GPU */
    int32_t partial_capacity;                /* splits that cut rows may save */
    int32_t readout_capacity, edit_capacity; /* of one block */
    int32_t mask_words;                      /* of one readout's mask */
} kl_gpu_packing;

/* At least the step's own counts. The rest is padding. */
typedef struct kl_gpu_shape {
    int32_t readouts, rows, segments, spans, query_tiles;
} kl_gpu_shape;

/* The most bytes that a step within those limits packs to. */
size_t kl_gpu_input_capacity(const kl_gpu_packing *packing, const keel_runtime_info *limits);

/* How many of the readouts fit one block. That is at least one, unless `count` is 0. */
int32_t kl_gpu_readouts_that_fit(const kl_gpu_packing *packing, const kl_readout *readouts,
                                 int32_t count);

kl_gpu_shape kl_gpu_exact_shape(const kl_gpu_packing *packing, const kl_step *step);

/* The shape of the graph that runs up to `rows` lone rows. */
kl_gpu_shape kl_gpu_graph_shape(const kl_gpu_packing *packing, int32_t rows);

/* Where the parts lie in a block at `base`. */
kl_gpu_step kl_gpu_locate_inputs(void *base, kl_gpu_shape shape);

/* Writes the block, and gives its length in bytes. */
size_t kl_gpu_pack_inputs(void *block, const kl_gpu_packing *packing, kl_gpu_shape shape,
                          const kl_step *step);

#endif
