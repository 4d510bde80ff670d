/* Times a step of decode at every concurrency, with sequences of unequal lengths, and names the one
 * that is slowest beside a larger one.
 *
 *   bench_step_cliffs MODEL [GPU_KERNELS] */
#include <math.h>
#include <stdio.h>

#include "backends/backend.h"
#include "base/clock.h"
#include "base/error.h"
#include "models/model.h"
#include "ops/reference.h"

enum {
    SEQUENCES = 256,
    PAGE = 16,
    SHORTEST = 64,
    LONGEST = 1088,
    PAGES = LONGEST / PAGE,
    REPEATS = 3
};

typedef struct crowd {
    int32_t tokens[SEQUENCES], pages[SEQUENCES][PAGES];
    kl_segment segments[SEQUENCES];
    kl_readout readouts[SEQUENCES];
    kl_sample samples[SEQUENCES];
} crowd;

/* The cache holds zeros, which take as long as any values. */
static keel_status gather(crowd *all, kl_backend *backend, int32_t vocabulary, keel_error *error) {
    for (int32_t i = 0; i < SEQUENCES; i++) {
        const int32_t length = SHORTEST + (int32_t)(kl_random_draw(1, i, 0) % (LONGEST - SHORTEST));
        for (int32_t page = 0; page <= length / PAGE; page++) {
            all->pages[i][page] = i * PAGES + page;
            KL_TRY(backend->methods->fill_page(backend, all->pages[i][page], 0, error));
        }
        if (backend->info.num_state_slots)
            KL_TRY(backend->methods->fill_state(backend, i, 0, error));
        all->tokens[i] = (int32_t)(kl_random_draw(1, i, 1) % (uint64_t)vocabulary);
        all->segments[i] = (kl_segment){i, 1, length, all->pages[i], i, i};
        all->readouts[i] =
            (kl_readout){.row = i, .sampling.token = KL_DRAW_TOKEN, .sample = &all->samples[i]};
    }
    return KEEL_OK;
}

/* The least of a few. */
static keel_status time_step(double *microseconds, kl_backend *backend, const kl_step *step,
                             keel_error *error) {
    *microseconds = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        const int64_t started = kl_nanoseconds();
        KL_TRY(backend->methods->submit(backend, step, error));
        KL_TRY(backend->methods->wait(backend, error));
        *microseconds = fmin(*microseconds, 1e6 * (double)(kl_nanoseconds() - started) / KL_SECOND);
    }
    return KEEL_OK;
}

static keel_status sweep(kl_backend *backend, int32_t vocabulary, keel_error *error) {
    static crowd all;
    KL_TRY(gather(&all, backend, vocabulary, error));
    double fastest_larger = INFINITY, worst_ratio = 0;
    int32_t worst = 0;
    puts("concurrency,microseconds");
    for (int32_t count = SEQUENCES; count; count--) {
        const kl_step step = {count, count, count, all.tokens, all.segments, all.readouts};
        double microseconds;
        KL_TRY(time_step(&microseconds, backend, &step, error));
        printf("%d,%.0f\n", count, microseconds);
        if (microseconds / fastest_larger > worst_ratio) {
            worst_ratio = microseconds / fastest_larger;
            worst = count;
        }
        fastest_larger = fmin(fastest_larger, microseconds);
    }
    printf("At worst, a step of %d takes %.3f times as long as a larger one.\n", worst,
           worst_ratio);
    return KEEL_OK;
}

static keel_status run(const keel_model *model, const char *gpu_kernels, keel_error *error) {
    const keel_options options = {.size = sizeof options,
                                  .gpu_kernels = gpu_kernels,
                                  .block_size = PAGE,
                                  .num_blocks = SEQUENCES * PAGES,
                                  .max_num_seqs = SEQUENCES};
    const kl_plan *plan = kl_model_plan(model);
    kl_backend *backend;
    KL_TRY(kl_backend_create(plan, LONGEST, &options, &backend, error));
    const keel_status status = sweep(backend, kl_plan_vocabulary(plan), error);
    kl_backend_destroy(backend);
    return status;
}

int main(int count, char **arguments) {
    if (count < 2 || count > 3) {
        fputs("usage: bench_step_cliffs MODEL [GPU_KERNELS]\n", stderr);
        return 2;
    }
    keel_model *model = NULL;
    keel_error error;
    keel_status status = keel_model_open(arguments[1], &model, &error);
    if (status == KEEL_OK) status = run(model, arguments[2], &error);
    if (status != KEEL_OK) fprintf(stderr, "%s\n", error.message);
    keel_model_close(model);
    return status != KEEL_OK;
}
