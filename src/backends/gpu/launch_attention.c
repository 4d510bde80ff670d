/* The attention kernels of every profile. */
#include <stdio.h>

#include "backends/gpu/launcher.h"

enum {
    DECODE_THREADS = 288,
    PREFILL_THREADS = 384,
    MMA_PREFILL_THREADS = 160,
    SMALL_WIDTH = 2048, /* the matmuls of so few heads gain from room to start beside attention */
    LONE_BLOCK_BYTES = 108 * 1024, /* with its static ones, just too many for a second block */
    MMA_RING_HEADS = 256           /* stages times the padded head size */
};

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
            kl_gpu_find_in_set(launcher, "decode_attention", "decode_attention", head);
        launcher->prefill_attention =
            kl_gpu_find_in_set(launcher, "prefill_attention", "prefill_attention", head);
    }
}

/* `queries` is the number that the kernel keeps after its ring. `how` may ask for more room. */
static void launch_with_ring(kl_gpu_launcher *launcher, kl_gpu_launch how, kl_attention_arguments p,
                             int32_t stages, int32_t queries) {
    p.stages = launcher->set == KL_MMA_KERNELS ? MMA_RING_HEADS / p.padded_head : stages;
    const int32_t bytes =
        KL_GPU_RING_HEADER + (p.stages * KL_SPLIT_KEYS + queries) * p.padded_head * 2;
    how.shared_bytes = KL_MAX(how.shared_bytes, bytes);
    kl_gpu_run_in_set(launcher, how, &p);
}

static void launch_prefill(kl_gpu_launcher *launcher, kl_attention_arguments p) {
    const bool is_mma = launcher->set == KL_MMA_KERNELS, wide_head = p.padded_head > 128;
    const int32_t passes = wide_head ? 2 : 1, shares = is_mma ? 2 : 1;
    const kl_gpu_launch how =
        kl_gpu_grid(launcher->prefill_attention, p.kv_heads * passes * shares,
                    p.step.query_tile_count, is_mma ? MMA_PREFILL_THREADS : PREFILL_THREADS);
    launch_with_ring(launcher, how, p, wide_head ? 2 : 4, KL_GPU_TILE_QUERIES / shares);
}

static bool is_small(const kl_attention_arguments *p) {
    return p->heads * p->head_size <= SMALL_WIDTH;
}

/* `waves` are the blocks for each multiprocessor. */
static int32_t decode_stages(const kl_attention_arguments *p, int32_t waves) {
    if (p->padded_head != 128) return p->padded_head < 128 ? 4 : 2;
    return waves == 1 || waves > (is_small(p) ? 3 : 2) ? 3 : 2;
}

static void launch_decode(kl_gpu_launcher *launcher, kl_attention_arguments p,
                          int32_t head_blocks) {
    const int32_t waves =
        KL_CEIL_DIV(head_blocks * p.step.span_count, launcher->gpu->multiprocessors);
    kl_gpu_launch how =
        kl_gpu_grid(launcher->decode_attention, head_blocks, p.step.span_count, DECODE_THREADS);
    /* A long row is 7% slower if its one wave of blocks may crowd together. */
    if (waves == 1 && p.padded_head == 128 && !is_small(&p) && launcher->set == KL_HOPPER_KERNELS)
        how.shared_bytes = LONE_BLOCK_BYTES;
    launch_with_ring(launcher, how, p, decode_stages(&p, waves), 0);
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

kl_attention_arguments kl_gpu_attention_for(const kl_gpu_launcher *launcher,
                                            const kl_gpu_task *task, const kl_gpu_step *step) {
    kl_attention_arguments p = task->attention;
    p.step = *step;
    p.page_size = launcher->page_size;
    p.cache = launcher->cache + (size_t)task->cache_layer * launcher->layer_values;
    p.narrow_queries = launcher->narrow_queries;
    p.partials = launcher->partials;
    return p;
}

void kl_gpu_launch_attention(kl_gpu_launcher *launcher, const kl_gpu_task *task,
                             const kl_gpu_step *step) {
    const kl_attention_arguments p = kl_gpu_attention_for(launcher, task, step);
    const bool portable = launcher->program->numerics == KL_PORTABLE;
    const int32_t head_blocks = kl_gpu_head_blocks(p.heads, p.kv_heads);
    if (portable || (step->query_tile_count && !launcher->heads_are_prepared)) {
        kl_gpu_run(launcher,
                   kl_gpu_grid(launcher->prepare_heads, KL_CEIL_DIV(step->row_count, 8), p.kv_heads,
                               KL_GPU_PREPARE_THREADS),
                   &p);
    }
    if (portable) {
        launch_portable(launcher, p, head_blocks);
        return;
    }
    if (step->query_tile_count) launch_prefill(launcher, p);
    if (step->span_count) launch_decode(launcher, p, head_blocks);
}
