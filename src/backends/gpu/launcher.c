#include "backends/gpu/launcher.h"

#include <assert.h>
#include <stdio.h>

static const char ELEMENTWISE[] = "portable/elementwise", RECURRENT[] = "portable/recurrent",
                  EXPERTS[] = "portable/experts";

static const struct {
    const char *module, *name;
} TASK_KERNELS[KL_TASK_KIND_COUNT] = {
    [KL_TASK_STAGE] = {ELEMENTWISE, "stage"},
    [KL_TASK_SWIGLU] = {ELEMENTWISE, "swiglu"},
    [KL_TASK_SPLIT_GATE] = {ELEMENTWISE, "split_gate"},
    [KL_TASK_GATE] = {ELEMENTWISE, "gate"},
    [KL_TASK_CONVOLVE] = {RECURRENT, "convolve"},
    [KL_TASK_DELTA_RULE] = {RECURRENT, "delta_rule"},
    [KL_TASK_GATED_NORM] = {RECURRENT, "gated_norm"},
    [KL_TASK_ROUTE] = {EXPERTS, "group"},
    [KL_TASK_GATHER] = {EXPERTS, "gather"},
    [KL_TASK_COMBINE] = {EXPERTS, "combine"},
};

kl_gpu_kernel *kl_gpu_find(kl_gpu_launcher *launcher, const char *module, const char *name,
                           const char *suffix) {
    assert(launcher->found_count < KL_GPU_MAX_KERNELS);
    char *full_name = launcher->found[launcher->found_count].name;
    snprintf(full_name, KL_GPU_NAME_BYTES, "%s%s", name, suffix);
    for (int32_t i = 0; i < launcher->found_count; i++) {
        if (strcmp(launcher->found[i].name, full_name) == 0) return launcher->found[i].kernel;
    }
    return launcher->found[launcher->found_count++].kernel =
               launcher->gpu->driver->find_kernel(launcher->gpu, module, full_name);
}

kl_gpu_kernel *kl_gpu_find_in_set(kl_gpu_launcher *launcher, const char *file, const char *name,
                                  const char *suffix) {
    const char *set = kl_kernel_set_name(launcher->set);
    char module[KL_GPU_NAME_BYTES], stem[KL_GPU_NAME_BYTES / 2];
    snprintf(module, sizeof module, "%s/%s", set, file);
    snprintf(stem, sizeof stem, "%s_%s", set, name);
    return kl_gpu_find(launcher, module, stem, suffix);
}

static void prepare_task(kl_gpu_launcher *launcher, const kl_gpu_task *task) {
    const char *module = TASK_KERNELS[task->kind].module;
    char size[16] = "";
    if (module == RECURRENT)
        snprintf(size, sizeof size, "_%d",
                 kl_gpu_recurrent_size(&launcher->program->plan->recurrent));
    if (module)
        launcher->tasks[task->kind] =
            kl_gpu_find(launcher, module, TASK_KERNELS[task->kind].name, size);
    if (task->matmuls) task->matmuls->prepare(launcher, task);
    if (task->kind == KL_TASK_ATTENTION) kl_gpu_find_attention(launcher);
    if (task->kind == KL_TASK_ROUTE) launcher->route = kl_gpu_find(launcher, EXPERTS, "route", "");
}

void kl_gpu_launcher_init(kl_gpu_launcher *launcher, kl_gpu *gpu, const kl_gpu_program *program,
                          kl_kernel_set set) {
    *launcher = (kl_gpu_launcher){.gpu = gpu, .program = program, .set = set};
    launcher->embed = kl_gpu_find(launcher, ELEMENTWISE, "embed", "");
    launcher->finish_norm = kl_gpu_find(launcher, ELEMENTWISE, "finish_norm", "");
    launcher->sample = kl_gpu_find(launcher, "portable/sample", "sample", "");
    for (int32_t i = 0; i < program->task_count; i++) prepare_task(launcher, &program->tasks[i]);
}

void kl_gpu_run(kl_gpu_launcher *launcher, kl_gpu_launch how, const void *arguments) {
    launcher->gpu->driver->launch(launcher->gpu, &how, arguments);
    for (int32_t i = 0; launcher->after_task && i < launcher->found_count; i++) {
        if (launcher->found[i].kernel != how.kernel) continue;
        const size_t length = strlen(launcher->launched);
        snprintf(launcher->launched + length, sizeof launcher->launched - length, "%s%s",
                 length ? "+" : "", launcher->found[i].name);
    }
}

/* Ampere has no way to wait for an earlier kernel, so the `mma` ones never start early. */
void kl_gpu_run_in_set(kl_gpu_launcher *launcher, kl_gpu_launch how, const void *arguments) {
    how.waits_for_previous &= launcher->set == KL_HOPPER_KERNELS;
    kl_gpu_run(launcher, how, arguments);
}

static kl_gpu_launch quad_grid(kl_gpu_kernel *kernel, int32_t rows, int32_t width) {
    return kl_gpu_grid(kernel, KL_CEIL_DIV(width, KL_GPU_PADDING) * KL_CEIL_DIV(rows, 8), 1,
                       KL_GPU_QUAD_THREADS);
}

void kl_gpu_run_embed(kl_gpu_launcher *launcher, kl_gpu_kernel *kernel,
                      const kl_embed_arguments *embed) {
    kl_gpu_launch how = quad_grid(kernel, embed->row_count, embed->width);
    how.waits_for_previous = false;
    kl_gpu_run(launcher, how, embed);
}

void kl_gpu_finish_norm(kl_gpu_launcher *launcher, kl_matmul_arguments *matmul) {
    if (!matmul->norm.squares) return;
    const kl_finish_norm_arguments arguments = {matmul->norm, launcher->program->inverse_rms};
    kl_gpu_run(launcher, kl_gpu_grid(launcher->finish_norm, KL_CEIL_DIV(matmul->rows, 8), 1, 32),
               &arguments);
    matmul->inverse_rms = arguments.inverse_rms;
}

/* ---- Experts ---- */

static kl_gpu_routing routing_for(const kl_gpu_program *program, const kl_gpu_step *step) {
    kl_gpu_routing routing = program->routing;
    routing.rows = step->rows;
    routing.row_count = step->row_count;
    routing.place_count = kl_gpu_place_count(&program->plan->experts, step->row_count);
    return routing;
}

/* At worst each expert in use has one tile that is not full. */
static kl_gpu_expert_tiles tiles_for(const kl_gpu_launcher *launcher, int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    const kl_expert_shape *shape = &program->plan->experts;
    const int32_t slots = rows * shape->used, in_use = KL_MIN(slots, shape->count);
    const int32_t height =
        program->matmuls->expert_tile_groups(launcher, KL_CEIL_DIV(slots, shape->count));
    const int32_t groups = kl_gpu_place_count(shape, rows) / 8;
    return (kl_gpu_expert_tiles){.tiles = program->tiles,
                                 .count = in_use + (groups - in_use) / height,
                                 .most_groups = height,
                                 .expected_count = KL_MAX(in_use, slots / (8 * height))};
}

static void launch_route(kl_gpu_launcher *launcher, kl_route_arguments route,
                         const kl_gpu_step *step) {
    const int32_t blocks = KL_CEIL_DIV(step->row_count, KL_GPU_ROUTE_THREADS / 32);
    route.routing = routing_for(launcher->program, step);
    route.tiles = tiles_for(launcher, step->row_count);
    route.routes_first = blocks == 1;
    if (!route.routes_first)
        kl_gpu_run(launcher, kl_gpu_grid(launcher->route, blocks, 1, KL_GPU_ROUTE_THREADS), &route);
    /* A block of 1,024 threads could start early only on an empty multiprocessor. */
    const int32_t warps = KL_MAX(step->row_count, KL_CEIL_DIV(route.routing.experts, 32));
    route.threads = route.routes_first ? 32 * warps : KL_GPU_ROUTE_THREADS;
    kl_gpu_run(launcher, kl_gpu_grid(launcher->tasks[KL_TASK_ROUTE], blocks, 1, route.threads),
               &route);
}

/* ---- Whole steps ---- */

static void launch_recurrent(kl_gpu_launcher *launcher, const kl_gpu_task *task,
                             const kl_gpu_step *step) {
    kl_gpu_kernel *kernel = launcher->tasks[task->kind];
    kl_recurrent_arguments p = task->recurrent;
    p.step = *step;
    p.states =
        launcher->states +
        (size_t)task->cache_layer * kl_gpu_state_layer_length(&launcher->program->plan->recurrent);
    p.warp_rows =
        step->row_count < KL_GPU_CONVOLVED_ROWS * step->segment_count ? 1 : KL_GPU_CONVOLVED_ROWS;
    kl_gpu_launch how =
        kl_gpu_grid(kernel, 2 * p.key_heads + p.value_heads,
                    KL_CEIL_DIV(step->row_count, 8 * p.warp_rows), KL_GPU_PREPARE_THREADS);
    if (task->kind == KL_TASK_DELTA_RULE) {
        how = kl_gpu_grid(kernel, step->segment_count,
                          p.value_heads * KL_CEIL_DIV(p.value_size, KL_GPU_DELTA_COLUMNS),
                          KL_GPU_DELTA_THREADS);
        /* Started early, a prompt's long blocks would crowd the first multiprocessors to come free.
         */
        how.waits_for_previous = step->row_count == step->segment_count;
    }
    kl_gpu_run(launcher, how, &p);
}

/* `own` is a copy of `task` to fill in. */
static void launch_task(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_gpu_task *own,
                        const kl_gpu_step *step, int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    kl_gpu_kernel *kernel = launcher->tasks[task->kind];
    kl_gpu_launch how;
    switch (task->kind) {
    case KL_TASK_EMBED:
        own->embed.rows = step->rows;
        own->embed.row_count = rows;
        own->embed.samples = launcher->samples;
        task->matmuls->launch_embed(launcher, &own->embed);
        break;
    case KL_TASK_STAGE:
        if (kl_stages_own_input(program, task + 1, rows)) break;
        own->stage.result.rows = rows;
        if (task == program->tasks + program->first_head_task) own->stage.readouts = step->readouts;
        how = quad_grid(kernel, rows, own->stage.result.width);
        how.waits_for_previous = step->row_count > 0; /* without rows, it follows an upload */
        kl_gpu_run(launcher, how, &own->stage);
        break;
    case KL_TASK_MATMUL:
        own->matmul.rows = rows;
        if (task->on_places) own->matmul.experts = tiles_for(launcher, step->row_count);
        task->matmuls->launch(launcher, task, own->matmul, step);
        break;
    case KL_TASK_SWIGLU:
    case KL_TASK_GATE:
        own->gated.result.rows = rows;
        kl_gpu_run(launcher, quad_grid(kernel, rows, own->gated.result.width), &own->gated);
        break;
    case KL_TASK_ATTENTION: kl_gpu_launch_attention(launcher, task, step); break;
    case KL_TASK_SPLIT_GATE:
        own->split_gate.rows = rows;
        kl_gpu_run(launcher, quad_grid(kernel, rows, own->split_gate.width), &own->split_gate);
        break;
    case KL_TASK_CONVOLVE:
    case KL_TASK_DELTA_RULE: launch_recurrent(launcher, task, step); break;
    case KL_TASK_GATED_NORM:
        own->gated_norm.gated.result.rows = rows;
        how = kl_gpu_grid(kernel, own->gated_norm.heads, KL_CEIL_DIV(rows, 8),
                          KL_GPU_PREPARE_THREADS);
        kl_gpu_run(launcher, how, &own->gated_norm);
        break;
    case KL_TASK_ROUTE: launch_route(launcher, task->route, step); break;
    case KL_TASK_GATHER:
        own->gather.result.rows = rows;
        how = kl_gpu_grid(kernel, KL_CEIL_DIV(rows, KL_GPU_GATHERED_PLACES),
                          own->gather.result.width / KL_GPU_PADDING, KL_GPU_GATHER_THREADS);
        kl_gpu_run(launcher, how, &own->gather);
        break;
    case KL_TASK_COMBINE:
        own->combine.routing = routing_for(program, step);
        own->combine.result.rows = rows;
        kl_gpu_run(launcher, quad_grid(kernel, rows, own->combine.result.width), &own->combine);
        break;
    case KL_TASK_KIND_COUNT: break;
    }
}

static void launch_tasks(kl_gpu_launcher *launcher, int32_t first, int32_t end,
                         const kl_gpu_step *step, int32_t rows) {
    const kl_gpu_program *program = launcher->program;
    const int32_t places = kl_gpu_place_count(&program->plan->experts, rows);
    for (const kl_gpu_task *task = program->tasks + first; task < program->tasks + end; task++) {
        kl_gpu_task own = *task;
        launcher->launched[0] = '\0';
        launch_task(launcher, task, &own, step, task->on_places ? places : rows);
        if (launcher->after_task) launcher->after_task(launcher->after_task_argument, task, rows);
    }
}

/* Clusters do not fill every group of multiprocessors, so a quarter is left for slack. */
static void launch_sampler(kl_gpu_launcher *launcher, const kl_gpu_step *step) {
    const kl_gpu *gpu = launcher->gpu;
    const int32_t room = gpu->has_hopper_kernels ? gpu->multiprocessors * 3 / 4 : 0;
    int32_t blocks = KL_MAX(KL_MIN(room / step->readout_count, KL_GPU_SAMPLE_BLOCKS), 1);
    const kl_sample_arguments arguments = {step->readouts, launcher->program->logits,
                                           launcher->samples, launcher->vocabulary};
    kl_gpu_launch how =
        kl_gpu_grid(launcher->sample, step->readout_count * blocks, 1, KL_GPU_SAMPLE_THREADS);
    how.cluster = blocks;
    kl_gpu_run(launcher, how, &arguments);
}

void kl_gpu_launch_layers(kl_gpu_launcher *launcher, const kl_gpu_step *step) {
    launch_tasks(launcher, 0, launcher->program->first_head_task, step, step->row_count);
}

void kl_gpu_launch_readouts(kl_gpu_launcher *launcher, const kl_gpu_step *step) {
    const kl_gpu_program *program = launcher->program;
    launch_tasks(launcher, program->first_head_task, program->task_count, step,
                 step->readout_count);
    launch_sampler(launcher, step);
}

static void download_row(kl_gpu *gpu, float *to, kl_gpu_buffer from, int32_t row, int32_t width) {
    if (!to) return;
    gpu->driver->download(gpu, to, from.data + (size_t)row * (size_t)from.stride,
                          (size_t)width * sizeof *to);
}

void kl_gpu_download_readouts(const kl_gpu_launcher *launcher, const kl_step *step) {
    const kl_gpu_program *program = launcher->program;
    const kl_tensor *head = kl_plan_head(program->plan)->weight;
    for (int32_t i = 0; i < step->readout_count; i++) {
        download_row(launcher->gpu, step->readouts[i].logits, program->logits, i, head->rows);
        download_row(launcher->gpu, step->readouts[i].hidden, program->hidden, i, head->columns);
    }
}
