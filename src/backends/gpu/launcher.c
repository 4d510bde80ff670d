#include "backends/gpu/launcher.h"

#include <stdio.h>

enum { DECODE_THREADS = 288, PREFILL_THREADS = 384 };

static kl_gpu_kernel *find(const kl_gpu_launcher *launcher, const char *module, const char *name,
                           const char *suffix) {
    char full_name[64];
    snprintf(full_name, sizeof full_name, "%s%s", name, suffix);
    return launcher->gpu->driver->find_kernel(launcher->gpu, module, full_name);
}

static void find_matmuls(kl_gpu_launcher *launcher, kl_dtype dtype) {
    if (launcher->program->numerics == KL_PORTABLE) {
        launcher->thin[dtype] =
            find(launcher, "portable/matmul", "portable_thin_", kl_dtype_name(dtype));
        launcher->broad[dtype] =
            find(launcher, "portable/matmul", "portable_broad_", kl_dtype_name(dtype));
        return;
    }
    for (const kl_matmul_variant *variant = kl_matmul_variants; variant->name; variant++) {
        if (variant->dtype != dtype) continue;
        const char *module = variant->wide ? "hopper/wide_matmul" : "hopper/narrow_matmul";
        launcher->matmuls[variant - kl_matmul_variants] = find(launcher, module, variant->name, "");
    }
}

void kl_gpu_launcher_init(kl_gpu_launcher *launcher, kl_gpu *gpu, const kl_gpu_program *program,
                          int32_t head_size) {
    *launcher = (kl_gpu_launcher){.gpu = gpu, .program = program};
    char head[16];
    snprintf(head, sizeof head, "_%d", kl_gpu_padded_head(head_size));
    launcher->embed = find(launcher, "portable/elementwise", "embed", "");
    launcher->stage = find(launcher, "portable/elementwise", "stage", "");
    launcher->finish_norm = find(launcher, "portable/elementwise", "finish_norm", "");
    launcher->swiglu = find(launcher, "portable/elementwise", "swiglu", "");
    launcher->prepare_heads = find(launcher, "portable/prepare_heads", "prepare_heads", head);
    launcher->sample = find(launcher, "portable/sample", "sample", "");
    if (program->numerics == KL_PORTABLE) {
        launcher->portable_attention =
            find(launcher, "portable/attention", "portable_attention", "");
    } else {
        launcher->decode_attention =
            find(launcher, "hopper/decode_attention", "hopper_decode_attention", head);
        launcher->prefill_attention =
            find(launcher, "hopper/prefill_attention", "hopper_prefill_attention", head);
    }
    bool found[KL_DTYPE_COUNT] = {0};
    for (const kl_gpu_task *task = program->tasks; task < program->tasks + program->task_count;
         task++) {
        if (task->kind != KL_TASK_MATMUL || found[task->dtype]) continue;
        find_matmuls(launcher, task->dtype);
        found[task->dtype] = true;
    }
}

static void launch(const kl_gpu_launcher *launcher, kl_gpu_launch how, const void *arguments) {
    launcher->gpu->driver->launch(launcher->gpu, &how, arguments);
}

static kl_gpu_launch grid(kl_gpu_kernel *kernel, int32_t x, int32_t y, int32_t threads) {
    return (kl_gpu_launch){kernel, x, y, threads, 0, true};
}

static kl_gpu_launch elementwise(kl_gpu_kernel *kernel, int32_t rows, int32_t width) {
    return grid(kernel, rows, width / KL_GPU_SIMPLE_THREADS, KL_GPU_SIMPLE_THREADS);
}

/* ---- Matmuls ---- */

static void finish_norm_first(const kl_gpu_launcher *launcher, kl_matmul_arguments *matmul) {
    if (!matmul->norm.squares) return;
    const kl_finish_norm_arguments arguments = {matmul->norm, launcher->program->inverse_rms};
    launch(launcher, grid(launcher->finish_norm, KL_CEIL_DIV(matmul->rows, 8), 1, 32), &arguments);
    matmul->inverse_rms = arguments.inverse_rms;
}

static void launch_portable_matmul(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                   int32_t rows) {
    kl_matmul_arguments arguments = task->matmul;
    arguments.rows = rows;
    finish_norm_first(launcher, &arguments);
    kl_gpu_launch how = grid(launcher->broad[task->dtype], arguments.outputs / KL_GPU_PADDING,
                             KL_CEIL_DIV(rows, KL_GPU_BROAD_ROWS), KL_GPU_MATMUL_THREADS);
    /* The broad kernel is several times as fast where its tiles are full and numerous. */
    const int64_t outputs_in_all = (int64_t)arguments.outputs * KL_MIN(rows, 4096);
    if (rows <= 2 * KL_GPU_THIN_ROWS ||
        outputs_in_all * 3 <
            (int64_t)launcher->gpu->multiprocessors * KL_GPU_PADDING * KL_GPU_BROAD_ROWS) {
        how = grid(launcher->thin[task->dtype], arguments.outputs / KL_GPU_STRIP,
                   KL_CEIL_DIV(rows, KL_GPU_THIN_ROWS), KL_GPU_MATMUL_THREADS);
    }
    launch(launcher, how, &arguments);
}

static kl_matmul_sizes sizes_of(const kl_gpu_task *task, int32_t rows) {
    return (kl_matmul_sizes){task->dtype, task->matmul.outputs, task->matmul.inputs, rows};
}

static kl_matmul_prefetch prefetch_after(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                         int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    for (task++; task < program->tasks + program->first_head_task; task++) {
        if (task->kind != KL_TASK_MATMUL) continue;
        const kl_matmul_choice choice =
            kl_choose_matmul(sizes_of(task, rows), launcher->gpu->multiprocessors);
        return kl_choose_prefetch(task->matmul.weights, sizes_of(task, rows), &choice);
    }
    return (kl_matmul_prefetch){0};
}

static void launch_hopper_matmul(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                 int32_t rows) {
    const kl_matmul_choice choice =
        kl_choose_matmul(sizes_of(task, rows), launcher->gpu->multiprocessors);
    kl_matmul_arguments arguments = task->matmul;
    arguments.rows = rows;
    arguments.tiling = choice.tiling;
    arguments.prefetch = prefetch_after(launcher, task, rows);
    if (choice.variant->wide) finish_norm_first(launcher, &arguments);
    kl_gpu_launch how = grid(launcher->matmuls[choice.variant - kl_matmul_variants], choice.blocks,
                             1, choice.threads);
    how.shared_bytes = choice.shared_bytes;
    launch(launcher, how, &arguments);
}

/* ---- Attention ---- */

static void launch_with_ring(const kl_gpu_launcher *launcher, kl_gpu_launch how,
                             kl_attention_arguments *arguments, int32_t stages,
                             int32_t more_splits) {
    arguments->stages = stages;
    how.shared_bytes =
        KL_GPU_RING_HEADER + (stages + more_splits) * KL_SPLIT_KEYS * arguments->padded_head * 2;
    launch(launcher, how, arguments);
}

static void launch_attention(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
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
        launch(launcher,
               grid(launcher->prepare_heads, KL_CEIL_DIV(step->row_count, 8), p.kv_heads,
                    KL_GPU_PREPARE_THREADS),
               &p);
    }
    if (portable) {
        launch(launcher,
               grid(launcher->portable_attention, step->row_count, head_blocks, KL_SPLIT_KEYS), &p);
        return;
    }
    if (step->query_tile_count) {
        const int32_t passes = wide_head ? 2 : 1; /* the queries take as much room as a split */
        launch_with_ring(launcher,
                         grid(launcher->prefill_attention, p.kv_heads * passes,
                              step->query_tile_count, PREFILL_THREADS),
                         &p, wide_head ? 2 : 4, 1);
    }
    if (step->span_count) {
        const bool many_waves = head_blocks * step->span_count > 4 * launcher->gpu->multiprocessors;
        const int32_t stages = p.padded_head < 128 ? 4 : many_waves && !wide_head ? 3 : 2;
        launch_with_ring(
            launcher,
            grid(launcher->decode_attention, head_blocks, step->span_count, DECODE_THREADS), &p,
            stages, 0);
    }
}

/* ---- Whole steps ---- */

/* For the head, whose rows are the step's readouts, `readouts` is set. */
static void launch_task(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                        const kl_gpu_step *step, const kl_gpu_readout *readouts) {
    const int32_t rows = readouts ? step->readout_count : step->row_count;
    kl_gpu_task own = *task;
    kl_gpu_launch how;
    switch (task->kind) {
    case KL_TASK_EMBED:
        own.embed.rows = step->rows;
        how = elementwise(launcher->embed, rows, own.embed.width);
        how.waits_for_previous = false;
        launch(launcher, how, &own.embed);
        break;
    case KL_TASK_STAGE:
        own.stage.rows = rows;
        own.stage.readouts = readouts;
        how = elementwise(launcher->stage, rows, own.stage.width);
        how.waits_for_previous = !readouts || step->row_count; /* it may follow an upload */
        launch(launcher, how, &own.stage);
        break;
    case KL_TASK_MATMUL:
        if (launcher->program->numerics == KL_PORTABLE) {
            launch_portable_matmul(launcher, task, rows);
        } else {
            launch_hopper_matmul(launcher, task, rows);
        }
        break;
    case KL_TASK_SWIGLU:
        launch(launcher, elementwise(launcher->swiglu, rows, task->width), &task->swiglu);
        break;
    case KL_TASK_ATTENTION: launch_attention(launcher, task, step); break;
    }
}

void kl_gpu_launch_layers(const kl_gpu_launcher *launcher, const kl_gpu_step *step) {
    const kl_gpu_program *program = launcher->program;
    for (int32_t i = 0; i < program->first_head_task; i++)
        launch_task(launcher, &program->tasks[i], step, NULL);
}

void kl_gpu_launch_readouts(const kl_gpu_launcher *launcher, const kl_gpu_step *step) {
    const kl_gpu_program *program = launcher->program;
    for (int32_t i = program->first_head_task; i < program->task_count; i++) {
        launch_task(launcher, &program->tasks[i], step, step->readouts);
    }
    const kl_sample_arguments arguments = {step->readouts, program->logits, launcher->samples,
                                           launcher->vocabulary};
    launch(launcher, grid(launcher->sample, step->readout_count, 1, KL_GPU_SAMPLE_THREADS),
           &arguments);
}
