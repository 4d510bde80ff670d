#include "backends/gpu/portable_matmul.h"

#include "backends/gpu/launcher.h"
#include "base/error.h"

static bool can_stack(kl_dtype first, kl_dtype next) {
    return first == next;
}

static kl_gpu_weights upload(kl_gpu_memory *memory, const kl_gpu_stack *stack) {
    const kl_tensor *first = stack->parts[0];
    if (!kl_dtype_is_quantized(first->dtype) && stack->experts == 1)
        return kl_gpu_upload_floats(memory, stack);
    (void)KL_FAIL(&memory->gpu->failure, KEEL_UNSUPPORTED, "the %s has no `portable` kernel for %s",
                  memory->gpu->name, first->name);
    return (kl_gpu_weights){.part_count = 1};
}

static void prepare(kl_gpu_launcher *launcher, const kl_gpu_task *task) {
    if (task->kind != KL_TASK_MATMUL) return;
    const kl_dtype dtype = (kl_dtype)task->matmul.weights.parts[0].dtype;
    launcher->portable.thin[dtype] =
        kl_gpu_find(launcher, "portable/matmul", "portable_thin_", kl_dtype_name(dtype));
    launcher->portable.broad[dtype] =
        kl_gpu_find(launcher, "portable/matmul", "portable_broad_", kl_dtype_name(dtype));
}

static void launch_embed(kl_gpu_launcher *launcher, const kl_embed_arguments *embed, int32_t rows) {
    kl_gpu_run_embed(launcher, launcher->embed, embed, rows);
}

static void launch(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_matmul_arguments matmul) {
    (void)task;
    const int32_t dtype = matmul.weights.parts[0].dtype, rows = matmul.rows;
    kl_gpu_finish_norm(launcher, &matmul);
    kl_gpu_launch how =
        kl_gpu_grid(launcher->portable.broad[dtype], matmul.outputs / KL_GPU_PADDING,
                    KL_CEIL_DIV(rows, KL_GPU_BROAD_ROWS), KL_GPU_MATMUL_THREADS);
    /* The broad kernel is several times as fast where its tiles are full and numerous. */
    const int64_t outputs_in_all = (int64_t)matmul.outputs * KL_MIN(rows, 4096);
    if (rows <= 2 * KL_GPU_THIN_ROWS ||
        outputs_in_all * 3 <
            (int64_t)launcher->gpu->multiprocessors * KL_GPU_PADDING * KL_GPU_BROAD_ROWS) {
        how = kl_gpu_grid(launcher->portable.thin[dtype], matmul.outputs / KL_GPU_STRIP,
                          KL_CEIL_DIV(rows, KL_GPU_THIN_ROWS), KL_GPU_MATMUL_THREADS);
    }
    kl_gpu_run(launcher, how, &matmul);
}

static int32_t expert_tile_groups(int32_t rows) {
    return rows <= 2 * KL_GPU_THIN_ROWS ? 1 : KL_GPU_BROAD_ROWS / 8;
}

const kl_gpu_matmuls kl_portable_matmuls = {
    KL_PORTABLE, can_stack, upload, prepare, launch_embed, launch, expert_tile_groups};
