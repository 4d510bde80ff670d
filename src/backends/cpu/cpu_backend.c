/* The CPU backend: its defaults, its threads and its memory. A runner does the arithmetic. */
#include <assert.h>
#include <stdlib.h>

#include "backends/cpu/isa.h"
#include "backends/cpu/runner.h"
#include "backends/settings.h"
#include "base/float_mode.h"
#include "base/sizes.h"
#include "base/system.h"

static const size_t PREFERRED_POOL_BYTES = (size_t)2 << 30;
static const size_t HEADROOM_BYTES = (size_t)128 << 20; /* for the rest of the process */
static const double MEGABYTE = 1e6;

typedef struct cpu_backend {
    kl_backend base;
    kl_cpu cpu;
    const kl_cpu_runner *runner;
    void *state;
    kl_arena memory, pages;
} cpu_backend;

static keel_status submit(kl_backend *backend, const kl_step *step, keel_error *error) {
    (void)error;
    cpu_backend *self = (cpu_backend *)backend;
    assert(step->row_count <= self->cpu.max_rows);
    for (int32_t i = 0; i < step->segment_count; i++) {
        const kl_segment *segment = &step->segments[i];
        assert(segment->first_position + segment->row_count <= self->cpu.max_length);
        for (int32_t row = 0; row < segment->row_count; row++) {
            self->cpu.rows[segment->first_row + row] =
                (kl_cpu_row){segment->first_position + row, segment->pages};
        }
    }
    const fenv_t callers = kl_enter_default_float_mode();
    self->runner->run(self->state, step);
    kl_restore_float_mode(&callers);
    return KEEL_OK;
}

/* A step is over when submit returns. */
static keel_status wait_for_steps(kl_backend *backend, keel_error *error) {
    (void)backend, (void)error;
    return KEEL_OK;
}

static keel_status fill_page(kl_backend *backend, int32_t page, uint8_t byte, keel_error *error) {
    (void)error;
    assert(page >= 0 && page < backend->info.num_blocks);
    const kl_cpu_cache *cache = &((cpu_backend *)backend)->cpu.cache;
    memset(cache->data + (size_t)page * cache->page_length, byte,
           cache->page_length * sizeof *cache->data);
    return KEEL_OK;
}

static keel_status fill_state(kl_backend *backend, int32_t slot, uint8_t byte, keel_error *error) {
    (void)error;
    assert(slot >= 0 && slot < backend->info.num_state_slots);
    const kl_cpu *cpu = &((cpu_backend *)backend)->cpu;
    memset(kl_cpu_state(cpu, slot), byte, cpu->state_length * sizeof *cpu->states);
    return KEEL_OK;
}

static void destroy(kl_backend *backend) {
    cpu_backend *self = (cpu_backend *)backend;
    kl_pool_destroy(self->cpu.pool);
    kl_arena_free(&self->memory);
    kl_arena_free(&self->pages);
    free(self);
}

static keel_status observe(kl_backend *backend, kl_observer *observer, keel_error *error) {
    (void)error;
    ((cpu_backend *)backend)->cpu.observer = observer;
    return KEEL_OK;
}

static keel_status measure_limits(const kl_backend *backend, keel_limits *limits,
                                  keel_error *error) {
    const cpu_backend *self = (const cpu_backend *)backend;
    if (!self->cpu.kernels)
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "the scalar reference cannot measure a CPU's limits");
    return kl_tuned_measure_limits(self->state, limits, error);
}

static const kl_backend_methods METHODS = {.submit = submit,
                                           .wait = wait_for_steps,
                                           .fill_page = fill_page,
                                           .fill_state = fill_state,
                                           .destroy = destroy,
                                           .observe = observe,
                                           .measure_limits = measure_limits};

/* Running streams wait for a whole step, so it has about the fewest rows that keep the kernels at
 * full speed. More threads want more, to cut into blocks, and so do experts, each of which sees
 * only some of the rows. A wide model takes fewer, to keep its buffers small. */
static kl_device_defaults defaults_for(const kl_plan *plan, int32_t threads) {
    enum { FEWEST_ROWS = 64, MOST_BUFFER_BYTES = 130 * 1000 * 1000 };
    const size_t row_bytes = kl_tuned_bytes_per_row(plan);
    int32_t rows = plan->experts.count ? 512 : threads < 4 ? 128 : 256;
    while (rows > FEWEST_ROWS && (size_t)rows * row_bytes > MOST_BUFFER_BYTES) rows /= 2;
    return (kl_device_defaults){.max_num_seqs = 32, .max_num_batched_tokens = rows};
}

static keel_status choose_runner(cpu_backend *self, const char *isa_name, keel_error *error) {
    const kl_cpu_isa *isa;
    KL_TRY(kl_cpu_isa_choose(isa_name, &isa, error));
    if (self->cpu.numerics != KL_PORTABLE) {
        kl_add_notice(&self->base,
                      "A CPU replays `%s` several times slower than it runs `portable`.",
                      kl_numerics_name(self->cpu.numerics));
    }
    self->cpu.kernels = isa->kernels;
    self->cpu.isa = isa->name;
    self->runner = isa->kernels ? &kl_tuned_runner : &kl_reference_runner;
    self->base.info.device_name = isa->name;
    return KEEL_OK;
}

static void lay_out(cpu_backend *self) {
    self->cpu.rows = kl_arena_take(&self->memory, (size_t)self->cpu.max_rows, sizeof(kl_cpu_row));
    self->state = self->runner->lay_out(&self->cpu, &self->memory);
}

static void lay_out_pages(cpu_backend *self) {
    kl_cpu_cache *cache = &self->cpu.cache;
    cache->data = kl_arena_take(&self->pages, (size_t)self->base.info.num_blocks,
                                cache->page_length * sizeof *cache->data);
    kl_arena_take(&self->pages, KL_CACHE_OVERREAD, sizeof *cache->data);
    self->cpu.states = kl_arena_take(&self->pages, (size_t)self->base.info.num_state_slots,
                                     self->cpu.state_length * sizeof *self->cpu.states);
}

/* Nothing is touched here, so a model that does not fit is refused at once. */
static keel_status reserve_memory(cpu_backend *self, const kl_backend_settings *settings,
                                  keel_error *error) {
    lay_out(self);
    const size_t available = kl_probe_memory(KL_THIS_SYSTEM);
    const size_t needed = self->memory.used + HEADROOM_BYTES;
    if (needed > available) {
        return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                       "the weights and buffers need %.0f MB of memory but %.0f MB are available; "
                       "use a smaller model, or lower --max-num-batched-tokens",
                       (double)needed / MEGABYTE, (double)available / MEGABYTE);
    }
    const size_t spare = available - needed;
    const kl_pool_budget budget = {
        .page_bytes = self->cpu.cache.page_length * sizeof *self->cpu.cache.data,
        .state_bytes = self->cpu.state_length * sizeof *self->cpu.states,
        .available_bytes = spare,
        .preferred_bytes = KL_MIN(PREFERRED_POOL_BYTES, spare / 2),
    };
    KL_TRY(kl_settle_pool(&self->base, settings, budget, error));
    lay_out_pages(self);
    if (!kl_arena_reserve(&self->memory) || !kl_arena_reserve(&self->pages)) {
        return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                       "the system refused %.0f MB for the weights, buffers and KV cache; lower "
                       "--num-blocks, or use a smaller model",
                       (double)(needed + self->pages.used) / MEGABYTE);
    }
    lay_out(self);
    lay_out_pages(self);
    return KEEL_OK;
}

static keel_status start(cpu_backend *self, const kl_plan *plan,
                         const kl_backend_settings *settings, keel_error *error) {
    const keel_options *options = &settings->options;
    const kl_numerics numerics = settings->numerics_chosen ? settings->numerics : KL_PORTABLE;
    keel_runtime_info *info = &self->base.info;
    info->device = "cpu";
    info->threads = options->threads ? options->threads : kl_probe_cpus(KL_THIS_SYSTEM).physical;
    kl_settle_limits(&self->base, settings, numerics, defaults_for(plan, info->threads));
    const size_t page_size = (size_t)info->block_size;
    self->cpu = (kl_cpu){
        .plan = plan,
        .numerics = numerics,
        .threads = info->threads,
        .max_rows = info->max_num_batched_tokens,
        .max_length = info->max_model_len,
        .cache = {.page_size = info->block_size,
                  .part_length = page_size * (size_t)plan->attention.head_size,
                  .page_length = page_size * kl_plan_kv_bytes_per_token(plan) / sizeof(uint16_t)},
        .state_length = KL_ROUND_UP(kl_plan_state_bytes(plan), KL_CACHE_LINE) / sizeof(float),
    };
    KL_TRY(choose_runner(self, options->cpu_isa, error));
    KL_TRY(kl_pool_create(info->threads, &self->cpu.pool, error));
    KL_TRY(reserve_memory(self, settings, error));
    if (self->runner->load_weights) self->runner->load_weights(self->state);
    return KEEL_OK;
}

keel_status kl_cpu_backend_create(const kl_plan *plan, const kl_backend_settings *settings,
                                  kl_backend **backend, keel_error *error) {
    cpu_backend *self = calloc(1, sizeof *self);
    if (!self) return KL_FAIL_MEMORY(error);
    self->base.methods = &METHODS;
    const keel_status status = start(self, plan, settings, error);
    if (status != KEEL_OK) {
        destroy(&self->base);
        return status;
    }
    *backend = &self->base;
    return KEEL_OK;
}
