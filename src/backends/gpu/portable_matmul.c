#include "backends/gpu/portable_matmul.h"

#include "backends/gpu/kernels/portable/matmul_arguments.h"
#include "backends/gpu/launcher.h"
#include "backends/gpu/portable_packer.h"

enum { MOST_SMALL_OUTPUTS = 512, MOST_SMALL_RESULTS = 8192 };

static const char FLOATS[] = "portable/matmul", QUANTIZED[] = "portable/quantized_matmul";

static bool is_quantized(const kl_gpu_weights *weights) {
    return kl_dtype_is_quantized((kl_dtype)weights->parts[0].dtype);
}

static bool can_stack(kl_dtype first, kl_dtype next) {
    return first == next;
}

static kl_gpu_weights upload(kl_gpu_memory *memory, const kl_gpu_stack *stack) {
    return kl_dtype_is_quantized(stack->parts[0]->dtype)
               ? kl_gpu_upload_packed(memory, stack, &kl_portable_packer)
               : kl_gpu_upload_floats(memory, stack);
}

static void prepare(kl_gpu_launcher *launcher, const kl_gpu_task *task) {
    kl_portable_kernels *kernels = &launcher->portable;
    if (task->kind == KL_TASK_EMBED) {
        kernels->embed = is_quantized(&task->embed.table)
                             ? kl_gpu_find(launcher, QUANTIZED, "embed_quantized", "")
                             : launcher->embed;
    } else if (is_quantized(&task->matmul.weights)) {
        kernels->quantize_inputs = kl_gpu_find(launcher, QUANTIZED, "quantize_inputs", "");
        kernels->quantized.thin = kl_gpu_find(launcher, QUANTIZED, "quantized_thin", "");
        kernels->quantized.broad = kl_gpu_find(launcher, QUANTIZED, "quantized_broad", "");
    } else {
        kernels->small = kl_gpu_find(launcher, FLOATS, "portable_small", "");
        kernels->floats.thin = kl_gpu_find(launcher, FLOATS, "portable_thin", "");
        kernels->floats.broad = kl_gpu_find(launcher, FLOATS, "portable_broad", "");
    }
}

size_t kl_portable_scratch_bytes(const kl_gpu_program *program, int32_t rows) {
    const int32_t places = kl_gpu_place_count(&program->plan->experts, rows);
    size_t runs = 0;
    for (const kl_gpu_task *task = program->tasks; task < program->tasks + program->task_count;
         task++) {
        if (task->kind != KL_TASK_MATMUL || task->matmuls != &kl_portable_matmuls ||
            !is_quantized(&task->matmul.weights)) {
            continue;
        }
        runs = KL_MAX(runs, (size_t)(task->on_places ? places : rows) *
                                (size_t)(task->matmul.inputs / KL_MATMUL_RUN));
    }
    return runs * sizeof(kl_input_run);
}

static void launch_embed(kl_gpu_launcher *launcher, const kl_embed_arguments *embed) {
    kl_gpu_run_embed(launcher, launcher->portable.embed, embed);
}

/* Also finishes the norm, and points `matmul` at the results. */
static void quantize_inputs(kl_gpu_launcher *launcher, kl_matmul_arguments *matmul) {
    const kl_quantize_arguments arguments = {.in = matmul->in,
                                             .out = launcher->portable.scratch,
                                             .norm = matmul->norm,
                                             .inverse_rms = launcher->program->inverse_rms,
                                             .in_stride = matmul->in_stride,
                                             .runs = matmul->inputs / KL_MATMUL_RUN};
    kl_gpu_run(launcher,
               kl_gpu_grid(launcher->portable.quantize_inputs, matmul->rows,
                           KL_CEIL_DIV(arguments.runs, KL_GPU_QUANTIZE_RUNS),
                           32 * KL_GPU_QUANTIZE_RUNS),
               &arguments);
    matmul->in = arguments.out;
    matmul->in_stride = arguments.runs;
    if (matmul->norm.squares) matmul->inverse_rms = arguments.inverse_rms;
}

/* The broad kernel is several times as fast where its tiles are full and numerous. */
static bool is_thin(const kl_gpu *gpu, const kl_matmul_arguments *matmul) {
    if (matmul->experts.tiles) return 8 * matmul->experts.most_groups <= KL_GPU_THIN_ROWS;
    const int64_t results = (int64_t)matmul->outputs * KL_MIN(matmul->rows, 4096);
    return matmul->rows <= 2 * KL_GPU_THIN_ROWS ||
           3 * results < (int64_t)gpu->multiprocessors * KL_GPU_PADDING * KL_GPU_BROAD_ROWS;
}

/* Shares the runs evenly among as few passes as can be, in whole warps. */
static int32_t runs_at_once(int32_t runs) {
    const int32_t passes = KL_CEIL_DIV(runs, KL_GPU_MATMUL_THREADS / KL_GPU_STRIP);
    return KL_ROUND_UP(KL_CEIL_DIV(runs, passes), 32 / KL_GPU_STRIP);
}

static kl_portable_matmul_arguments arguments_for(const kl_matmul_arguments *matmul) {
    const int32_t runs = matmul->inputs / KL_MATMUL_RUN, dtype = matmul->weights.parts[0].dtype;
    kl_portable_matmul_arguments arguments = {
        .weights = matmul->weights.data,
        .in = matmul->in,
        .inverse_rms = matmul->inverse_rms,
        .bias = matmul->bias,
        .out = matmul->out.data,
        .in_stride = matmul->in_stride,
        .out_stride = matmul->out.stride,
        .runs = runs,
        .rows = matmul->rows,
        .adds_to_output = matmul->adds_to_output,
        .runs_at_once = runs_at_once(runs),
        .dtype = dtype,
        .tiles = matmul->experts.tiles,
        .expert_bytes = matmul->weights.expert_bytes,
    };
    if (is_quantized(&matmul->weights))
        arguments.form = kl_packed_form_of(*kl_dtype_quantization((kl_dtype)dtype), runs);
    return arguments;
}

/* portable_small reads the weights again for each row. The head's staging also picks its rows. */
bool kl_stages_own_input(const kl_gpu_program *program, const kl_gpu_task *task, int32_t rows) {
    const kl_matmul_arguments *matmul = &task->matmul;
    if (task > program->tasks + program->first_head_task || task->kind != KL_TASK_MATMUL ||
        task->matmuls != &kl_portable_matmuls || task[-1].kind != KL_TASK_STAGE)
        return false;
    return matmul->norm.squares && !is_quantized(&matmul->weights) &&
           matmul->inputs <= KL_GPU_SMALL_RUNS * KL_MATMUL_RUN &&
           matmul->outputs <= MOST_SMALL_OUTPUTS && rows <= MOST_SMALL_RESULTS / matmul->outputs;
}

static void launch_small(kl_gpu_launcher *launcher, const kl_stage_arguments *stage,
                         const kl_matmul_arguments *matmul) {
    const kl_small_matmul_arguments arguments = {arguments_for(matmul), stage->in, stage->result,
                                                 matmul->norm, launcher->program->inverse_rms};
    kl_gpu_run(launcher,
               kl_gpu_grid(launcher->portable.small, matmul->outputs / KL_GPU_SMALL_OUTPUTS,
                           matmul->rows, KL_GPU_SMALL_THREADS),
               &arguments);
}

static void launch(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_matmul_arguments matmul,
                   const kl_gpu_step *step) {
    (void)step;
    if (kl_stages_own_input(launcher->program, task, matmul.rows)) {
        launch_small(launcher, &task[-1].stage, &matmul);
        return;
    }
    const kl_matmul_pair *kernels = &launcher->portable.floats;
    if (is_quantized(&matmul.weights)) {
        kernels = &launcher->portable.quantized;
        quantize_inputs(launcher, &matmul);
    } else {
        kl_gpu_finish_norm(launcher, &matmul);
    }
    const kl_portable_matmul_arguments arguments = arguments_for(&matmul);
    kl_gpu_launch how =
        is_thin(launcher->gpu, &matmul)
            ? kl_gpu_grid(kernels->thin, matmul.outputs / KL_GPU_STRIP,
                          KL_CEIL_DIV(matmul.rows, KL_GPU_THIN_ROWS),
                          arguments.runs_at_once * KL_GPU_STRIP)
            : kl_gpu_grid(kernels->broad, matmul.outputs / KL_GPU_PADDING,
                          KL_CEIL_DIV(matmul.rows, KL_GPU_BROAD_ROWS), KL_GPU_MATMUL_THREADS);
    if (matmul.experts.tiles) how.grid_y = matmul.experts.count;
    kl_gpu_run(launcher, how, &arguments);
}

static int32_t expert_tile_groups(const kl_gpu_launcher *launcher, int32_t rows) {
    (void)launcher;
    return (rows <= KL_GPU_THIN_ROWS ? KL_GPU_THIN_ROWS : KL_GPU_BROAD_ROWS) / 8;
}

const kl_gpu_matmuls kl_portable_matmuls = {can_stack,    upload, prepare,
                                            launch_embed, launch, expert_tile_groups};
