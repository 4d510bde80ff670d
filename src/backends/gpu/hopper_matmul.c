#include "backends/gpu/hopper_matmul.h"

#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/kernels/variants.h"
#include "backends/gpu/launcher.h"

enum {
    LEAST_PREFETCH_ROWS = 24,
    PREFETCHED_KV_BYTES = 20 << 20,
    MOST_PREFETCHED_PAGES = 512,
    MOST_SHARED_NORM_ROWS = 1024 /* a group for each block */
};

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
    kernels->expands_experts |= task->on_places && task->matmul.weights.parts[0].dtype != KL_BF16;
    const kl_matmul_variant *variants = kl_matmul_variants(launcher->set);
    for (const kl_matmul_variant *variant = variants; variant->name; variant++) {
        if (!kl_variant_takes(variant, &task->matmul.weights)) continue;
        kernels->matmuls[variant - variants] =
            kl_gpu_find_in_set(launcher, variant->file, variant->name, "");
    }
}

static void launch_embed(kl_gpu_launcher *launcher, const kl_embed_arguments *embed) {
    kl_gpu_run_embed(launcher, launcher->hopper.embed, embed);
}

/* A batch's attention is bound by memory, which would idle while this matmul ends. A graph
 * cannot know how many pages there are, so the indices may run on into the rest of the inputs. */
static kl_matmul_prefetch first_pages(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                      const kl_gpu_step *step) {
    const kl_attention_arguments p = kl_gpu_attention_for(launcher, task, step);
    const size_t page_values = (size_t)p.page_size * (size_t)(p.kv_heads * 2 * p.padded_head);
    if (page_values * sizeof *p.cache > PREFETCHED_KV_BYTES) return (kl_matmul_prefetch){0};
    const int32_t page_bytes = (int32_t)(page_values * sizeof *p.cache);
    return (kl_matmul_prefetch){.first = (const char *)p.cache,
                                .count =
                                    KL_MIN(PREFETCHED_KV_BYTES / page_bytes, MOST_PREFETCHED_PAGES),
                                .stride = page_bytes,
                                .bytes = KL_MIN(page_bytes, KL_GPU_MAX_PREFETCH),
                                .indices = step->pages,
                                .last_index = (uint32_t)(launcher->layer_values / page_values) - 1};
}

/* Which experts a later matmul will read is not known yet. */
static kl_matmul_prefetch prefetch_after(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                                         const kl_gpu_step *step, int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    if (task->on_places || launcher->set != KL_HOPPER_KERNELS ||
        task >= program->tasks + program->first_head_task)
        return (kl_matmul_prefetch){0};
    if (task[1].kind == KL_TASK_ATTENTION && rows >= LEAST_PREFETCH_ROWS && !step->query_tile_count)
        return first_pages(launcher, task + 1, step);
    if (rows > KL_MOST_NARROW_ROWS) return (kl_matmul_prefetch){0};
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

/* Whether all that the matmul makes is the next task's heads, in a form that it can prepare. */
static bool makes_whole_heads(const kl_gpu_task *task) {
    if (task[1].kind != KL_TASK_ATTENTION) return false;
    const kl_matmul_arguments *matmul = &task->matmul;
    const kl_attention_arguments *next = &task[1].attention;
    const size_t head_floats = (size_t)8 * KL_DIRECT_HEAD; /* in a blocked buffer */
    return next->head_size == KL_DIRECT_HEAD && next->heads % 2 == 0 &&
           next->queries.rotary_width == KL_DIRECT_HEAD &&
           next->keys.rotary_width == KL_DIRECT_HEAD && matmul->out.blocked &&
           matmul->outputs == (next->heads + 2 * next->kv_heads) * KL_DIRECT_HEAD &&
           next->queries.buffer.data == matmul->out.data &&
           next->keys.buffer.data == matmul->out.data + (size_t)next->heads * head_floats &&
           next->values.data == next->keys.buffer.data + (size_t)next->kv_heads * head_floats;
}

/* An observer wants the heads as the matmul made them. */
static kl_matmul_choice choose(const kl_gpu_launcher *launcher, const kl_gpu_task *task,
                               const kl_matmul_arguments *matmul, const kl_gpu_step *step) {
    const int32_t multiprocessors = launcher->gpu->multiprocessors;
    if (launcher->set == KL_HOPPER_KERNELS && step->query_tile_count && !launcher->after_task &&
        task < launcher->program->tasks + launcher->program->first_head_task &&
        makes_whole_heads(task)) {
        const kl_matmul_choice choice = kl_choose_heads_matmul(matmul, multiprocessors);
        if (choice.variant) return choice;
    }
    return kl_choose_matmul(matmul, launcher->set, multiprocessors);
}

/* If `distance` is not 0, a tile's second half lies that many strips after its first. */
static void map_weights(kl_gpu *gpu, kl_gpu_tensor_map *map, const kl_matmul_arguments *matmul,
                        int32_t experts, int32_t distance) {
    const kl_matmul_tiling *tiling = &matmul->tiling;
    const uint32_t halves = distance ? 2 : 1, values = 8 * KL_GPU_STRIP;
    const uint64_t strip_bytes = (uint64_t)matmul->weights.parts[0].strip_bytes;
    const kl_gpu_array weights = {
        .data = matmul->weights.data,
        .sizes = {values, (uint64_t)(experts * (matmul->outputs / KL_GPU_STRIP) - distance), halves,
                  (uint64_t)matmul->inputs / 8},
        .byte_strides = {strip_bytes, (uint64_t)KL_MAX(distance, 1) * strip_bytes,
                         values * sizeof(uint16_t)},
        .box = {values, (uint32_t)tiling->strips / halves, halves,
                (uint32_t)(tiling->chunk / 8 / tiling->cluster_down)}};
    gpu->driver->map_array(gpu, map, &weights);
}

static void launch_direct(kl_gpu_launcher *launcher, kl_gpu_launch how, const kl_gpu_task *task,
                          const kl_matmul_arguments *matmul, const kl_gpu_step *step) {
    const int32_t head_strips = launcher->heads_are_prepared ? KL_DIRECT_HEAD / KL_GPU_STRIP : 0;
    kl_direct_arguments direct = {.matmul = *matmul};
    const int32_t experts = matmul->experts.tiles ? launcher->program->routing.experts : 1;
    map_weights(launcher->gpu, &direct.maps[0], matmul, experts, head_strips);
    if (head_strips) {
        direct.attention = kl_gpu_attention_for(launcher, task + 1, step);
        map_weights(launcher->gpu, &direct.maps[1], matmul, experts,
                    head_strips * direct.attention.kv_heads);
    }
    kl_gpu_run_in_set(launcher, how, &direct);
}

static void launch(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_matmul_arguments matmul,
                   const kl_gpu_step *step) {
    const kl_matmul_choice choice = choose(launcher, task, &matmul, step);
    matmul.tiling = choice.tiling;
    matmul.prefetch = prefetch_after(launcher, task, step, matmul.rows);
    if (kl_variant_is_direct(choice.variant) && matmul.norm.squares &&
        matmul.rows <= MOST_SHARED_NORM_ROWS) {
        matmul.norm_counters = launcher->program->norm_counters;
        matmul.inverse_rms = launcher->program->inverse_rms;
    } else if (!kl_variant_is_narrow(choice.variant)) {
        kl_gpu_finish_norm(launcher, &matmul);
    }
    const ptrdiff_t index = choice.variant - kl_matmul_variants(launcher->set);
    kl_gpu_launch how =
        kl_gpu_grid(launcher->hopper.matmuls[index], choice.blocks, 1, choice.threads);
    how.shared_bytes = choice.shared_bytes;
    how.cluster = choice.tiling.cluster_across * choice.tiling.cluster_down;
    launcher->heads_are_prepared = choice.variant->kind == KL_DIRECT_HEADS;
    if (kl_variant_is_direct(choice.variant)) {
        launch_direct(launcher, how, task, &matmul, step);
    } else {
        kl_gpu_run_in_set(launcher, how, &matmul);
    }
}

static int32_t expert_tile_groups(const kl_gpu_launcher *launcher, int32_t rows) {
    const bool has_clusters =
        launcher->set == KL_HOPPER_KERNELS && launcher->gpu->multiprocessors > 1;
    return kl_choose_expert_tile_groups(rows, has_clusters && !launcher->hopper.expands_experts);
}

const kl_gpu_matmuls kl_hopper_matmuls = {can_stack,    upload, prepare,
                                          launch_embed, launch, expert_tile_groups};
