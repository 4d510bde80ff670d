/* Checks a caller's options and picks the device. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "backends/gpu/gpu_backend.h"
#include "backends/settings.h"
#include "base/options.h"
#include "base/sizes.h"

enum { DEFAULT_BLOCK_SIZE = 16 };

static const char *const GPU_KINDS[] = {"cuda", "rocm"};

static bool is(const char *text, const char *word) {
    return strcmp(text, word) == 0;
}

static bool is_auto(const char *text) {
    return !text || is(text, "auto");
}

static keel_status check_ranges(const keel_options *options, int32_t context_length,
                                keel_error *error) {
    const struct {
        const char *field, *flag;
        int32_t value, largest;
    } ranges[] = {
        {"threads", "threads", options->threads, 1024},
        {"max_num_seqs", "max-num-seqs", options->max_num_seqs, 4096},
        {"max_num_batched_tokens", "max-num-batched-tokens", options->max_num_batched_tokens,
         65536},
        {"block_size", "block-size", options->block_size, 1024},
        {"num_blocks", "num-blocks", options->num_blocks, INT32_MAX},
        {"num_state_slots", "num-state-slots", options->num_state_slots, 1 << 20},
    };
    for (size_t i = 0; i < KL_COUNT(ranges); i++) {
        if (ranges[i].value < 0 || ranges[i].value > ranges[i].largest) {
            return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, ranges[i].field,
                                 "--%s must be from 1 to %d, not %d", ranges[i].flag,
                                 ranges[i].largest, ranges[i].value);
        }
    }
    if (options->max_model_len < 0 || options->max_model_len > context_length) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "max_model_len",
                             "--max-model-len must be from 1 to the model's context of %d, not %d",
                             context_length, options->max_model_len);
    }
    if (!(options->gpu_memory_utilization >= 0 && options->gpu_memory_utilization <= 1)) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "gpu_memory_utilization",
                             "--gpu-memory-utilization must be above 0 and at most 1, not %g",
                             options->gpu_memory_utilization);
    }
    return KEEL_OK;
}

static keel_status parse_numerics(kl_backend_settings *settings, keel_error *error) {
    const char *name = settings->options.numerics;
    for (kl_numerics numerics = 0; numerics < KL_NUMERICS_COUNT; numerics++) {
        if (is(name, kl_numerics_name(numerics))) {
            settings->numerics = numerics;
            settings->numerics_chosen = true;
        }
    }
    if (settings->numerics_chosen || is(name, "auto")) return KEEL_OK;
    return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "numerics",
                         "--numerics must be auto, portable, hopper or ampere, not '%s'", name);
}

static keel_status check_gpu_kernels(const char *name, keel_error *error) {
    if (is(name, "auto") || is(name, "hopper") || is(name, "mma")) return KEEL_OK;
    return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "gpu_kernels",
                         "--gpu-kernels must be auto, hopper or mma, not '%s'", name);
}

keel_status kl_gpu_open(const char *kind, kl_gpu **gpu, keel_error *error) {
    return is(kind, "cuda") ? kl_cuda_open(gpu, error) : kl_hip_open(gpu, error);
}

/* With "auto", an instruction set shows that the CPU is meant. */
static bool allows_gpu(const keel_options *options, const char *kind) {
    return is_auto(options->device) ? is_auto(options->cpu_isa) : is(options->device, kind);
}

/* The first GPU that the options allow and that works, or NULL. `causes` has a place for each kind,
 * and says why those that were tried did not open. */
static kl_gpu *open_chosen_gpu(const keel_options *options, keel_error *causes) {
    kl_gpu *gpu = NULL;
    for (size_t i = 0; i < KL_COUNT(GPU_KINDS); i++) {
        causes[i].status = KEEL_OK;
        if (!gpu && allows_gpu(options, GPU_KINDS[i]))
            (void)kl_gpu_open(GPU_KINDS[i], &gpu, &causes[i]);
    }
    return gpu;
}

kl_gpu *kl_open_chosen_gpu(const keel_options *options) {
    keel_error causes[KL_COUNT(GPU_KINDS)];
    return open_chosen_gpu(options, causes);
}

/* "auto" takes a GPU if there is one. A GPU that is there but does not work is passed over with a
 * notice. */
static keel_status create_on_device(const kl_plan *plan, const kl_backend_settings *settings,
                                    kl_backend **backend, keel_error *error) {
    const char *device = settings->options.device;
    keel_error causes[KL_COUNT(GPU_KINDS)];
    kl_gpu *gpu = open_chosen_gpu(&settings->options, causes);
    if (gpu && settings->small) gpu->multiprocessors = 1;
    if (gpu) return kl_gpu_backend_create(gpu, plan, settings, backend, error);
    for (size_t i = 0; i < KL_COUNT(GPU_KINDS); i++) {
        if (is(device, GPU_KINDS[i]) && causes[i].status != KEEL_OK)
            return KL_FAIL_FIELD(error, causes[i].status, "device", "--device %s: %s", device,
                                 causes[i].message);
    }
    if (!is_auto(device) && !is(device, "cpu")) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "device",
                             "--device must be auto, cpu, cuda or rocm, not '%s'", device);
    }
    KL_TRY(kl_cpu_backend_create(plan, settings, backend, error));
    for (size_t i = 0; i < KL_COUNT(GPU_KINDS); i++) {
        if (causes[i].status != KEEL_OK && causes[i].status != KEEL_UNSUPPORTED)
            kl_add_notice(*backend, "The GPU is not used: %s.", causes[i].message);
    }
    return KEEL_OK;
}

static keel_status create_expanded(const kl_plan *plan, const kl_backend_settings *settings,
                                   kl_backend **backend, keel_error *error) {
    kl_expansion *expansion;
    keel_status status = kl_expand(&expansion, plan, error);
    if (status == KEEL_OK) status = create_on_device(&expansion->plan, settings, backend, error);
    if (status != KEEL_OK) {
        kl_expansion_free(expansion);
        return status;
    }
    assert(*backend);
    (*backend)->expansion = expansion;
    (*backend)->info.dequantized = expansion->dequantizes;
    return KEEL_OK;
}

static keel_status create(const kl_plan *plan, int32_t context_length, const keel_options *options,
                          bool small, kl_backend **backend, keel_error *error) {
    *backend = NULL;
    kl_backend_settings settings = {.context_length = KL_MIN(context_length, KL_MAX_POSITIONS),
                                    .small = small};
    keel_options *own = &settings.options;
    if (options) KL_TRY(kl_copy_options(own, sizeof *own, options, error));
    if (!own->device) own->device = "auto";
    if (!own->numerics) own->numerics = "auto";
    if (!own->cpu_isa) own->cpu_isa = "auto";
    if (!own->gpu_kernels) own->gpu_kernels = "auto";
    if (!own->block_size) own->block_size = DEFAULT_BLOCK_SIZE;
    KL_TRY(check_ranges(own, settings.context_length, error));
    KL_TRY(parse_numerics(&settings, error));
    KL_TRY(check_gpu_kernels(own->gpu_kernels, error));
    if (own->expand_weights) return create_expanded(plan, &settings, backend, error);
    return create_on_device(plan, &settings, backend, error);
}

keel_status kl_backend_create(const kl_plan *plan, int32_t context_length,
                              const keel_options *options, kl_backend **backend,
                              keel_error *error) {
    return create(plan, context_length, options, false, backend, error);
}

keel_status kl_backend_create_small(const kl_plan *plan, int32_t context_length,
                                    const keel_options *options, kl_backend **backend,
                                    keel_error *error) {
    return create(plan, context_length, options, true, backend, error);
}

keel_status keel_describe_gpu(const char *device, keel_gpu_info *info, keel_error *error) {
    if (!is(device, "cuda") && !is(device, "rocm")) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "device",
                             "a GPU is cuda or rocm, not '%s'", device);
    }
    kl_gpu *gpu;
    KL_TRY(kl_gpu_open(device, &gpu, error));
    keel_gpu_info own = {.size = info->size,
                         .memory_bytes = gpu->total_bytes,
                         .visible_count = gpu->visible_count,
                         .shares_memory = gpu->shares_memory,
                         .verified = gpu->verified,
                         .runs_hopper = gpu->fastest == KL_HOPPER};
    snprintf(own.name, sizeof own.name, "%s", gpu->name);
    snprintf(own.architecture, sizeof own.architecture, "%s", gpu->target);
    snprintf(own.runtime, sizeof own.runtime, "%s", gpu->runtime);
    snprintf(own.numerics, sizeof own.numerics, "%s", kl_numerics_name(gpu->fastest));
    gpu->driver->close(gpu);
    memcpy(info, &own, KL_MIN(info->size, sizeof own));
    return KEEL_OK;
}

void kl_backend_destroy(kl_backend *backend) {
    kl_expansion *expansion = backend->expansion;
    backend->methods->destroy(backend);
    kl_expansion_free(expansion);
}
