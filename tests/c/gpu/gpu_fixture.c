#include "gpu_fixture.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/gpu/gpu_backend.h"
#include "base/sizes.h"
#include "models/model.h"
#include "ops/reference.h"

enum { MAX_KERNELS = 128, MAX_ROWS = 2048, PAGE_STRIDE = 7919 /* a prime above any pool here */ };

static const char *device = "cuda", *gpu_kernels = "auto";

/* The real driver, with a note taken of the kernels that pass through it. */
static struct {
    kl_gpu_driver driver;
    const kl_gpu_driver *real;
    struct {
        char name[64];
        const kl_gpu_kernel *handle;
        bool launched;
    } kernels[MAX_KERNELS];
    int count;
} watch;

static kl_gpu_kernel *find_and_note(kl_gpu *gpu, const char *module, const char *name) {
    kl_gpu_kernel *kernel = watch.real->find_kernel(gpu, module, name);
    for (int i = 0; i < watch.count; i++) {
        if (watch.kernels[i].handle == kernel) watch.kernels[i].handle = NULL; /* of a closed GPU */
    }
    int at = 0;
    while (at < watch.count && strcmp(watch.kernels[at].name, name) != 0) at++;
    assert_true(at < MAX_KERNELS);
    watch.count = KL_MAX(watch.count, at + 1);
    snprintf(watch.kernels[at].name, sizeof watch.kernels[at].name, "%s", name);
    watch.kernels[at].handle = kernel;
    return kernel;
}

static void launch_and_note(kl_gpu *gpu, const kl_gpu_launch *launch, const void *arguments) {
    for (int i = 0; i < watch.count; i++)
        watch.kernels[i].launched |= watch.kernels[i].handle == launch->kernel;
    watch.real->launch(gpu, launch, arguments);
}

int report_unlaunched_kernels(void) {
    int unlaunched = 0;
    for (int i = 0; i < watch.count; i++) {
        if (watch.kernels[i].launched) continue;
        print_error("never launched: %s\n", watch.kernels[i].name);
        unlaunched++;
    }
    return unlaunched;
}

fixture_model fixture_model_open(const tiny_model *shape) {
    fixture_model result = {tiny_model_write(shape), NULL, shape->vocabulary, shape->context};
    keel_error error;
    assert_ok(keel_model_open(result.folder.text, &result.model, &error));
    return result;
}

void fixture_model_close(fixture_model *model) {
    keel_model_close(model->model);
    tiny_model_remove(&model->folder);
}

static kl_backend *create_backend(const fixture_model *model, runner_options options) {
    const kl_backend_settings settings = {
        .options = {.size = sizeof(keel_options),
                    .cpu_isa = "auto",
                    .gpu_kernels = gpu_kernels,
                    .block_size = FIXTURE_PAGE,
                    .num_blocks = options.pages,
                    .num_state_slots = 2 * FIXTURE_SEQUENCES,
                    .max_num_seqs = FIXTURE_SEQUENCES,
                    .max_num_batched_tokens = MAX_ROWS,
                    .enforce_eager = options.eager},
        .numerics_chosen = true,
        .numerics = options.numerics,
        .context_length = model->context,
    };
    const kl_plan *plan = kl_model_plan(model->model);
    kl_backend *backend = NULL;
    keel_error error;
    if (!options.on_gpu) {
        assert_ok(kl_cpu_backend_create(plan, &settings, &backend, &error));
        return backend;
    }
    kl_gpu *gpu;
    assert_ok(kl_gpu_open(device, &gpu, &error));
    watch.real = gpu->driver;
    watch.driver = *gpu->driver;
    watch.driver.find_kernel = find_and_note;
    watch.driver.launch = launch_and_note;
    gpu->driver = &watch.driver;
    if (options.multiprocessors) gpu->multiprocessors = options.multiprocessors;
    assert_ok(kl_gpu_backend_create(gpu, plan, &settings, &backend, &error));
    return backend;
}

runner runner_create(const fixture_model *model, runner_options options) {
    runner self = {.model = model, .backend = create_backend(model, options)};
    for (int i = 0; i < FIXTURE_SEQUENCES; i++) {
        self.page_tables[i] =
            test_allocate((size_t)KL_CEIL_DIV(model->context, FIXTURE_PAGE), sizeof(int32_t));
    }
    for (int32_t slot = 0; slot < self.backend->info.num_state_slots; slot++) {
        keel_error error;
        assert_ok(self.backend->methods->fill_state(self.backend, slot, 0xff, &error));
    }
    return self;
}

void runner_destroy(runner *self) {
    self->backend->methods->destroy(self->backend);
    for (int i = 0; i < FIXTURE_SEQUENCES; i++) free(self->page_tables[i]);
}

static void grow_sequence(runner *self, int32_t sequence, int32_t length) {
    assert_true(length <= self->model->context);
    while (self->page_counts[sequence] * FIXTURE_PAGE < length) {
        assert_true(self->pages_used < self->backend->info.num_blocks);
        const int32_t page = self->pages_used++ * PAGE_STRIDE % self->backend->info.num_blocks;
        keel_error error;
        assert_ok(self->backend->methods->fill_page(self->backend, page, 0xff, &error));
        self->page_tables[sequence][self->page_counts[sequence]++] = page;
    }
}

/* Never the last token of the vocabulary, so that a test can keep that one for planting. */
static int32_t token_at(const runner *self, int32_t sequence, int32_t position) {
    if (position && position == self->planted_position) return self->planted_token;
    return (int32_t)(kl_random_draw(1, sequence, position) %
                     (uint64_t)(self->model->vocabulary - 1));
}

void runner_step(runner *self, const int32_t *counts, int32_t sequences, const kl_readout *readouts,
                 int32_t readout_count) {
    int32_t tokens[MAX_ROWS];
    kl_segment segments[FIXTURE_SEQUENCES];
    kl_step step = {.tokens = tokens,
                    .segments = segments,
                    .readouts = readouts,
                    .readout_count = readout_count};
    for (int32_t sequence = 0; sequence < sequences; sequence++) {
        const int32_t first = self->lengths[sequence], count = counts[sequence];
        if (!count) continue;
        assert_true(step.row_count + count <= MAX_ROWS);
        grow_sequence(self, sequence, first + count);
        const int32_t side = self->state_sides[sequence];
        const int32_t next_side = self->rewinds || (self->steps + sequence) % 2 ? !side : side;
        segments[step.segment_count++] = (kl_segment){
            step.row_count,          count, first, self->page_tables[sequence], 2 * sequence + side,
            2 * sequence + next_side};
        if (!self->rewinds) {
            self->lengths[sequence] += count;
            self->state_sides[sequence] = next_side;
        }
        for (int32_t i = 0; i < count; i++)
            tokens[step.row_count++] = token_at(self, sequence, first + i);
    }
    self->steps++;
    keel_error error;
    assert_ok(self->backend->methods->submit(self->backend, &step, &error));
    assert_ok(self->backend->methods->wait(self->backend, &error));
}

float *runner_logits(runner *self, const int32_t *counts, int32_t sequences, int32_t every,
                     size_t *count) {
    int32_t rows = 0;
    for (int32_t i = 0; i < sequences; i++) rows += counts[i];
    const size_t wanted = (size_t)KL_CEIL_DIV(rows, every),
                 vocabulary = (size_t)self->model->vocabulary;
    *count = wanted * vocabulary;
    float *logits = test_allocate(*count, sizeof *logits);
    memset(logits, 0xff, *count * sizeof *logits);
    kl_readout *readouts = test_allocate(wanted, sizeof *readouts);
    for (size_t i = 0; i < wanted; i++)
        readouts[i] = (kl_readout){.row = (int32_t)i * every, .logits = logits + i * vocabulary};
    runner_step(self, counts, sequences, readouts, (int32_t)wanted);
    free(readouts);
    return logits;
}

static bool gpu_can_run(kl_numerics numerics) {
    kl_gpu *gpu;
    keel_error error;
    const keel_status status = kl_gpu_open(device, &gpu, &error);
    if (status != KEEL_OK) {
        print_message("%s\n", error.message);
        return status != KEEL_UNSUPPORTED; /* a broken GPU must fail its tests */
    }
    const bool can = numerics == KL_PORTABLE || numerics == gpu->fastest;
    if (!can) print_message("the %s does not run %s\n", gpu->name, kl_numerics_name(numerics));
    gpu->driver->close(gpu);
    return can;
}

kl_numerics profile_from_arguments(int count, char **arguments) {
    for (; count > 2; count -= 2, arguments += 2) {
        if (strcmp(arguments[1], "--device") == 0) {
            device = arguments[2];
        } else if (strcmp(arguments[1], "--gpu-kernels") == 0) {
            gpu_kernels = arguments[2];
        } else {
            break;
        }
    }
    for (kl_numerics numerics = 0; count >= 2 && numerics < KL_NUMERICS_COUNT; numerics++) {
        if (strcmp(arguments[1], kl_numerics_name(numerics)) != 0) continue;
        if (!gpu_can_run(numerics)) exit(TEST_SKIPPED);
        if (count > 2) cmocka_set_test_filter(arguments[2]);
        return numerics;
    }
    print_error("arguments: [--device cuda|rocm] [--gpu-kernels mma] PROFILE [TEST]\n");
    exit(2);
}
