#include "backends/gpu/hopper_matmul.h"

#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/launcher.h"

/* A quantized kernel reads each strip's type, but all must cut the inputs alike. */
static bool can_stack(kl_dtype first, kl_dtype next) {
    return first == next || (kl_dtype_is_quantized(first) && kl_dtype_is_quantized(next) &&
                             kl_hopper_layout(first).unit == kl_hopper_layout(next).unit);
}

static kl_gpu_weights upload(kl_gpu_memory *memory, const kl_gpu_stack *stack) {
    return kl_dtype_is_quantized(stack->parts[0]->dtype)
               ? kl_gpu_upload_packed(memory, stack, &kl_hopper_packer)
               : kl_gpu_upload_floats(memory, stack);
}

static void prepare(kl_gpu_launcher *launcher, const kl_gpu_task *task) {
    kl_hopper_kernels *kernels = &launcher->hopper;
    if (task->kind == KL_TASK_EMBED) {
        kernels->embed = task->embed.form.block ? kl_gpu_find_in_set(launcher, "embed", "embed", "")
                                                : launcher->embed;
        return;
    }
    const kl_matmul_variant *variants = kl_matmul_variants(launcher->set);
    for (const kl_matmul_variant *variant = variants; variant->name; variant++) {
        if (!kl_variant_takes(variant, (kl_dtype)task->matmul.weights.parts[0].dtype)) continue;
        kernels->matmuls[variant - variants] =
            kl_gpu_find_in_set(launcher, variant->file, variant->name, "");
    }
}

static void launch_embed(kl_gpu_launcher *launcher, const kl_embed_arguments *embed, int32_t rows) {
    kl_gpu_run_embed(launcher, launcher->hopper.embed, embed, rows);
}

/* Which experts a later matmul will read is not known yet. */
static kl_matmul_prefetch prefetch_after(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                         int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    if (task->on_places || launcher->set != KL_HOPPER_KERNELS) return (kl_matmul_prefetch){0};
    for (task++; task < program->tasks + program->first_head_task; task++) {
        if (task->kind != KL_TASK_MATMUL) continue;
        if (task->on_places || task->matmuls != &kl_hopper_matmuls) break;
        kl_matmul_arguments next = task->matmul;
        next.rows = rows;
        const kl_matmul_choice choice =
            kl_choose_matmul(&next, launcher->set, launcher->gpu->multiprocessors);
        return kl_choose_prefetch(&next, &choice);
    }
    return (kl_matmul_prefetch){0};
}

static void launch(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_matmul_arguments matmul) {
    const kl_matmul_choice choice =
        kl_choose_matmul(&matmul, launcher->set, launcher->gpu->multiprocessors);
    matmul.tiling = choice.tiling;
    matmul.prefetch = prefetch_after(launcher, task, matmul.rows);
    if (choice.variant->wide) kl_gpu_finish_norm(launcher, &matmul);
    const ptrdiff_t index = choice.variant - kl_matmul_variants(launcher->set);
    kl_gpu_launch how =
        kl_gpu_grid(launcher->hopper.matmuls[index], choice.blocks, 1, choice.threads);
    how.shared_bytes = choice.shared_bytes;
    how.cluster = choice.tiling.cluster_across * choice.tiling.cluster_down;
    kl_gpu_run_in_set(launcher, how, &matmul);
}

const kl_gpu_matmuls kl_hopper_matmuls = {can_stack,    upload, prepare,
                                          launch_embed, launch, kl_choose_expert_tile_groups};
