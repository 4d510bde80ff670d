/* The attention kernels of both profiles. */
#include <stdio.h>

#include "backends/gpu/launcher.h"

enum { DECODE_THREADS = 288, PREFILL_THREADS = 384 };

void kl_gpu_find_attention(kl_gpu_launcher *launcher) {
    char head[16];
    snprintf(head, sizeof head, "_%d",
             kl_gpu_padded_head(launcher->program->plan->attention.head_size));
    launcher->prepare_heads =
        kl_gpu_find(launcher, "portable/prepare_heads", "prepare_heads", head);
    if (launcher->program->numerics == KL_PORTABLE) {
        launcher->portable_attention =
            kl_gpu_find(launcher, "portable/attention", "portable_attention", "");
        launcher->merge_attention =
            kl_gpu_find(launcher, "portable/attention", "merge_attention", "");
    } else {
        launcher->decode_attention =
            kl_gpu_find(launcher, "hopper/decode_attention", "hopper_decode_attention", head);
        launcher->prefill_attention =
            kl_gpu_find(launcher, "hopper/prefill_attention", "hopper_prefill_attention", head);
    }
}

static void launch_with_ring(kl_gpu_launcher *launcher, kl_gpu_launch how,
                             kl_attention_arguments *arguments, int32_t stages,
                             int32_t more_splits) {
    arguments->stages = stages;
    how.shared_bytes =
        KL_GPU_RING_HEADER + (stages + more_splits) * KL_SPLIT_KEYS * arguments->padded_head * 2;
    kl_gpu_run(launcher, how, arguments);
}

static void launch_portable(kl_gpu_launcher *launcher, kl_attention_arguments p,
                            int32_t head_blocks) {
    kl_gpu_kernel *kernel = launcher->portable_attention;
    if (p.step.span_count) {
        kl_gpu_run(launcher, kl_gpu_grid(kernel, p.step.span_count, head_blocks, KL_SPLIT_KEYS),
                   &p);
        kl_gpu_run(
            launcher,
            kl_gpu_grid(launcher->merge_attention, p.step.span_count, p.heads, p.padded_head), &p);
    }
    p.step.span_count = 0;
    const int32_t blocks = p.step.query_tile_count * (KL_GPU_TILE_QUERIES / KL_GPU_BLOCK_HEADS);
    if (blocks) kl_gpu_run(launcher, kl_gpu_grid(kernel, blocks, p.kv_heads, KL_SPLIT_KEYS), &p);
}

void kl_gpu_launch_attention(kl_gpu_launcher *launcher, const kl_gpu_task *task,
                             const kl_gpu_step *step) {
    kl_attention_arguments p = task->attention;
    p.step = *step;
    p.page_size = launcher->page_size;
    p.cache = launcher->cache + (size_t)task->cache_layer * launcher->layer_values;
    p.narrow_queries = launcher->narrow_queries;
    p.partials = launcher->partials;
    p.arrivals = launcher->arrivals;
    const bool portable = launcher->program->numerics == KL_PORTABLE,
               wide_head = p.padded_head > 128;
    const int32_t head_blocks = kl_gpu_head_blocks(p.heads, p.kv_heads);
    if (portable || step->query_tile_count) {
        kl_gpu_run(launcher,
                   kl_gpu_grid(launcher->prepare_heads, KL_CEIL_DIV(step->row_count, 8), p.kv_heads,
                               KL_GPU_PREPARE_THREADS),
                   &p);
    }
    if (portable) {
        launch_portable(launcher, p, head_blocks);
        return;
    }
    if (step->query_tile_count) {
        const int32_t passes = wide_head ? 2 : 1; /* the queries take as much room as a split */
        launch_with_ring(launcher,
                         kl_gpu_grid(launcher->prefill_attention, p.kv_heads * passes,
                                     step->query_tile_count, PREFILL_THREADS),
                         &p, wide_head ? 2 : 4, 1);
    }
    if (step->span_count) {
        const int32_t waves =
            KL_CEIL_DIV(head_blocks * step->span_count, launcher->gpu->multiprocessors);
        const int32_t stages = wide_head                           ? 2
                               : p.padded_head < 128 || waves == 1 ? 4
                               : waves > 2                         ? 3
                                                                   : 2;
        launch_with_ring(
            launcher,
            kl_gpu_grid(launcher->decode_attention, head_blocks, step->span_count, DECODE_THREADS),
            &p, stages, 0);
    }
}
