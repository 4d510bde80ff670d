/* The backend for any GPU: it settles the profile and shares out the device's memory. */
#include "backends/gpu/gpu_backend.h"

#include <stdlib.h>
#include <string.h>

#include "backends/gpu/queue.h"
#include "backends/gpu/tensor_core_check.h"

enum {
    START_UP_CHECK_TILES = 64,
    LEAST_PARTIALS = 4096, /* splits: half a million tokens of context in one step */
    /* The samples that a later step takes its tokens from must all come from one block. */
    LEAST_EDITS = KL_GPU_MAX_READOUTS * KEEL_MAX_LOGIT_BIASES,
    HOPPER_SPANS = 2, /* attention blocks that fill a multiprocessor */
    PORTABLE_SPANS = 4,
    SMALL_GPU_SPANS = 4, /* cuts a long row in a step of two lone rows, but not in one of three */
    DRIVER_RESERVE = 512 << 20 /* bytes left free for graphs and the driver's own needs */
};

static const float DEFAULT_UTILIZATION = 0.9F;
static const double GIGABYTE = 1e9;

typedef struct gpu_backend {
    kl_backend backend;
    kl_gpu *gpu;
    const kl_plan *plan;
    bool small; /* see kl_backend_create_small */
    kl_kernel_set set;
    kl_gpu_memory memory;
    kl_gpu_program program;
    kl_gpu_launcher launcher;
    kl_gpu_queue queue;
    size_t page_values; /* of one layer */
} gpu_backend;

static keel_status leave(kl_gpu *gpu, keel_error *error) {
    gpu->driver->leave(gpu);
    return kl_gpu_status(gpu, error);
}

static keel_status submit(kl_backend *backend, const kl_step *step, keel_error *error) {
    gpu_backend *self = (gpu_backend *)backend;
    self->gpu->driver->enter(self->gpu);
    kl_gpu_queue_submit(&self->queue, step);
    return leave(self->gpu, error);
}

static keel_status wait(kl_backend *backend, keel_error *error) {
    gpu_backend *self = (gpu_backend *)backend;
    self->gpu->driver->enter(self->gpu);
    kl_gpu_queue_wait(&self->queue);
    return leave(self->gpu, error);
}

static keel_status wait_for_earlier(kl_backend *backend, keel_error *error) {
    gpu_backend *self = (gpu_backend *)backend;
    self->gpu->driver->enter(self->gpu);
    kl_gpu_queue_wait_for_earlier(&self->queue);
    return leave(self->gpu, error);
}

static keel_status fill_page(kl_backend *backend, int32_t page, uint8_t byte, keel_error *error) {
    gpu_backend *self = (gpu_backend *)backend;
    kl_gpu *gpu = self->gpu;
    gpu->driver->enter(gpu);
    for (size_t layer = 0; layer < (size_t)self->plan->attention.layers; layer++) {
        uint16_t *values = self->launcher.cache + layer * self->launcher.layer_values +
                           (size_t)page * self->page_values;
        gpu->driver->fill(gpu, values, byte, self->page_values * sizeof *values);
    }
    return leave(gpu, error);
}

static size_t state_bytes(const kl_plan *plan) {
    return (size_t)plan->recurrent.layers * kl_gpu_state_layer_length(&plan->recurrent) *
           sizeof(float);
}

static keel_status fill_state(kl_backend *backend, int32_t slot, uint8_t byte, keel_error *error) {
    gpu_backend *self = (gpu_backend *)backend;
    const size_t bytes = state_bytes(self->plan);
    self->gpu->driver->enter(self->gpu);
    self->gpu->driver->fill(self->gpu, (char *)self->launcher.states + (size_t)slot * bytes, byte,
                            bytes);
    return leave(self->gpu, error);
}

static keel_status observe(kl_backend *backend, kl_observer *observer, keel_error *error) {
    (void)error;
    kl_gpu_queue_observe(&((gpu_backend *)backend)->queue, observer);
    return KEEL_OK;
}

static void destroy(kl_backend *backend) {
    gpu_backend *self = (gpu_backend *)backend;
    kl_gpu *gpu = self->gpu;
    gpu->driver->enter(gpu);
    gpu->driver->wait_for_all(gpu);
    kl_gpu_queue_free(&self->queue);
    kl_gpu_program_free(&self->program);
    kl_gpu_memory_free(&self->memory);
    gpu->driver->leave(gpu);
    gpu->driver->close(gpu);
    free(self);
}

static const kl_backend_methods METHODS = {.submit = submit,
                                           .wait = wait,
                                           .wait_for_earlier = wait_for_earlier,
                                           .fill_page = fill_page,
                                           .fill_state = fill_state,
                                           .observe = observe,
                                           .destroy = destroy};

static keel_status choose_kernels(gpu_backend *self, const char *name, keel_error *error) {
    const bool is_hopper = self->gpu->has_hopper_kernels;
    if (!is_hopper && strcmp(name, "hopper") == 0) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "gpu_kernels",
                             "--gpu-kernels hopper needs a Hopper GPU, which the %s is not",
                             self->gpu->name);
    }
    self->set = is_hopper && strcmp(name, "mma") != 0 ? KL_HOPPER_KERNELS : KL_MMA_KERNELS;
    return KEEL_OK;
}

static keel_status check_profile(gpu_backend *self, kl_numerics numerics, keel_error *error) {
    const kl_numerics fastest = self->gpu->fastest;
    if (numerics == KL_PORTABLE) return KEEL_OK;
    if (numerics == fastest)
        return kl_check_tensor_cores(self->gpu, self->set, START_UP_CHECK_TILES, error);
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "its fastest profile is `%s`, and --device cpu replays any",
                   kl_numerics_name(fastest));
}

static keel_status choose_numerics(gpu_backend *self, const kl_backend_settings *settings,
                                   kl_numerics *numerics, keel_error *error) {
    *numerics = settings->numerics_chosen ? settings->numerics : self->gpu->fastest;
    const char *name = kl_numerics_name(*numerics);
    keel_error cause;
    const keel_status status = check_profile(self, *numerics, &cause);
    if (status == KEEL_OK) return KEEL_OK;
    if (status != KEEL_UNSUPPORTED || settings->numerics_chosen) {
        return KL_FAIL_FIELD(error, status, "numerics", "the %s cannot run `%s`: %s",
                             self->gpu->name, name, cause.message);
    }
    kl_add_notice(&self->backend, "The %s runs `portable` and not `%s`: %s.", self->gpu->name, name,
                  cause.message);
    *numerics = KL_PORTABLE;
    return KEEL_OK;
}

static int32_t busy_spans(const gpu_backend *self, kl_numerics numerics) {
    if (self->small) return SMALL_GPU_SPANS;
    const kl_attention_shape *shape = &self->plan->attention;
    const int32_t busy_blocks =
        (numerics == KL_PORTABLE ? PORTABLE_SPANS : HOPPER_SPANS) * self->gpu->multiprocessors;
    return KL_MAX(busy_blocks / kl_gpu_head_blocks(shape->heads, shape->kv_heads), 1);
}

static kl_gpu_packing packing_for(const gpu_backend *self, kl_numerics numerics) {
    const kl_attention_shape *shape = &self->plan->attention;
    const keel_runtime_info *info = &self->backend.info;
    return (kl_gpu_packing){
        .recurrent = self->plan->recurrent.layers > 0,
        .page_size = info->block_size,
        .group = shape->heads / shape->kv_heads,
        .busy_spans = busy_spans(self, numerics),
        .partial_capacity = KL_MAX(KL_CEIL_DIV(info->max_model_len, KL_SPLIT_KEYS), LEAST_PARTIALS),
        .readout_capacity = KL_MIN(info->max_num_batched_tokens, KL_GPU_MAX_READOUTS),
        .edit_capacity = KL_MAX(kl_plan_vocabulary(self->plan), LEAST_EDITS),
        .mask_words = KL_CEIL_DIV(kl_plan_vocabulary(self->plan), 32),
    };
}

static void allocate_attention_scratch(gpu_backend *self, const kl_gpu_packing *packing) {
    const kl_attention_shape *shape = &self->plan->attention;
    const keel_runtime_info *info = &self->backend.info;
    const size_t heads = (size_t)shape->heads, head = (size_t)kl_gpu_padded_head(shape->head_size);
    const size_t partial_bytes =
        (size_t)packing->partial_capacity * heads * (head + 4) * sizeof(float);
    kl_gpu_launcher *launcher = &self->launcher;
    launcher->partials = kl_gpu_allocate(&self->memory, partial_bytes);
    if (self->program.numerics == KL_PORTABLE || !launcher->partials) return;
    self->gpu->driver->fill(self->gpu, launcher->partials, (uint8_t)KL_GPU_UNSAVED, partial_bytes);
    launcher->narrow_queries =
        kl_gpu_allocate(&self->memory, (size_t)KL_ROUND_UP(info->max_num_batched_tokens, 8) *
                                           heads * head * sizeof(uint16_t));
}

static keel_status load_model(gpu_backend *self, kl_numerics numerics, keel_error *error) {
    const keel_runtime_info *info = &self->backend.info;
    const kl_gpu_packing packing = packing_for(self, numerics);
    const kl_gpu_capacity capacity = {info->max_num_batched_tokens, packing.readout_capacity};
    kl_gpu_memory_init(&self->memory, self->gpu);
    KL_TRY(kl_gpu_program_create(&self->program, self->plan, numerics, capacity, &self->memory,
                                 error));
    kl_gpu_memory_end_loading(&self->memory);
    kl_gpu_launcher_init(&self->launcher, self->gpu, &self->program, self->set);
    self->backend.carried_readouts = packing.readout_capacity;
    self->launcher.page_size = info->block_size;
    self->launcher.vocabulary = kl_plan_vocabulary(self->plan);
    self->launcher.samples =
        kl_gpu_allocate_zeroed(&self->memory, KL_GPU_MAX_READOUTS * sizeof(kl_sample));
    self->launcher.portable.scratch =
        kl_gpu_allocate(&self->memory, kl_portable_scratch_bytes(&self->program, capacity.rows));
    allocate_attention_scratch(self, &packing);
    kl_gpu_queue_init(&self->queue, &self->launcher, &packing,
                      kl_gpu_input_capacity(&packing, info), &self->memory);
    return kl_gpu_status(self->gpu, error);
}

/* As in vLLM, the utilization is the share of the whole GPU that the weights and the pool take. */
static keel_status allocate_pool(gpu_backend *self, const kl_backend_settings *settings,
                                 keel_error *error) {
    kl_gpu *gpu = self->gpu;
    const keel_options *options = &settings->options;
    const kl_attention_shape *shape = &self->plan->attention;
    const keel_runtime_info *info = &self->backend.info;
    self->page_values = (size_t)info->block_size * (size_t)shape->kv_heads * 2 *
                        (size_t)kl_gpu_padded_head(shape->head_size);
    const size_t page_bytes = self->page_values * (size_t)shape->layers * sizeof(uint16_t);

    const double utilization =
        options->gpu_memory_utilization > 0 ? options->gpu_memory_utilization : DEFAULT_UTILIZATION;
    const size_t free_bytes = gpu->driver->free_bytes(gpu),
                 budget = (size_t)(utilization * (double)gpu->total_bytes);
    size_t available = free_bytes - KL_MIN(free_bytes, DRIVER_RESERVE);
    if (!options->num_blocks)
        available = KL_MIN(available, budget - KL_MIN(budget, self->memory.bytes));
    const size_t most_pages =
        (size_t)info->max_num_seqs * (size_t)KL_CEIL_DIV(info->max_model_len, info->block_size);
    /* Unless told otherwise, a GPU with the CPU's memory leaves some for everything else. */
    const bool leaves_half = gpu->shares_memory && !(options->gpu_memory_utilization > 0);
    const kl_pool_budget pool = {.page_bytes = page_bytes,
                                 .state_bytes = state_bytes(self->plan),
                                 .available_bytes = available,
                                 .preferred_bytes = leaves_half ? available / 2 : available,
                                 .most_pages = most_pages};
    KL_TRY(kl_gpu_status(gpu, error));
    KL_TRY(kl_settle_pool(&self->backend, settings, pool, error));
    self->launcher.layer_values = (size_t)info->num_blocks * self->page_values;
    self->launcher.cache = kl_gpu_allocate(&self->memory, (size_t)info->num_blocks * page_bytes);
    self->launcher.states =
        kl_gpu_allocate(&self->memory, (size_t)info->num_state_slots * pool.state_bytes);
    return kl_gpu_status(gpu, error);
}

static keel_status start(gpu_backend *self, const kl_backend_settings *settings,
                         keel_error *error) {
    kl_gpu *gpu = self->gpu;
    const keel_runtime_info *info = &self->backend.info;
    if (settings->options.block_size % KL_GPU_TILE_KEYS) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "block_size",
                             "on a GPU --block-size must be a multiple of %d, not %d",
                             KL_GPU_TILE_KEYS, settings->options.block_size);
    }
    KL_TRY(choose_kernels(self, settings->options.gpu_kernels, error));
    kl_numerics numerics;
    KL_TRY(choose_numerics(self, settings, &numerics, error));
    const kl_device_defaults defaults = {
        .max_num_seqs = 256, .max_num_batched_tokens = numerics == KL_PORTABLE ? 2048 : 8192};
    kl_settle_limits(&self->backend, settings, numerics, defaults);
    const size_t free_bytes = gpu->driver->free_bytes(gpu);
    keel_status status = load_model(self, numerics, error);
    if (status == KEEL_OK) status = allocate_pool(self, settings, error);
    if (status == KEEL_OK && !settings->options.enforce_eager) {
        kl_gpu_queue_record_graphs(
            &self->queue, KL_MIN(info->max_num_seqs, self->queue.packing.readout_capacity));
    }
    gpu->driver->wait_for_all(gpu);
    if (gpu->failure.status == KEEL_OUT_OF_MEMORY) {
        kl_prefix_error(
            &gpu->failure,
            "the model does not fit the %.1f GB that are free on the %s; lower "
            "--max-num-batched-tokens or --gpu-memory-utilization, or pass --device cpu",
            (double)free_bytes / GIGABYTE, gpu->name);
    }
    KL_TRY(kl_gpu_status(gpu, error));
    return status;
}

keel_status kl_gpu_backend_create(kl_gpu *gpu, const kl_plan *plan,
                                  const kl_backend_settings *settings, kl_backend **backend,
                                  keel_error *error) {
    gpu_backend *self = calloc(1, sizeof *self);
    if (!self) {
        gpu->driver->close(gpu);
        return KL_FAIL_MEMORY(error);
    }
    self->backend = (kl_backend){
        .methods = &METHODS,
        .info = {
            .device = gpu->kind, .device_name = gpu->name, .threads = 1, .driver = gpu->runtime}};
    self->gpu = gpu;
    self->plan = plan;
    self->small = settings->small;
    gpu->driver->enter(gpu);
    const keel_status status = start(self, settings, error);
    gpu->driver->leave(gpu);
    if (status == KEEL_OK) {
        *backend = &self->backend;
    } else {
        destroy(&self->backend);
    }
    return status;
}
