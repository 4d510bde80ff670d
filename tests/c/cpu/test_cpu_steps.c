/* Whole steps of tiny models: the tuned backend, on any schedule, against the scalar one. */
#include <fenv.h>
#include <stdlib.h>

#include "backends/backend.h"
#include "cpu/each_isa.h"
#include "models/model.h"
#include "support/tiny_gguf.h"

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

enum { SEQUENCES = 3, MOST_TOKENS = 320 };

/* Sequences of given lengths, and the logits of each position, followed by the head's input. */
typedef struct workload {
    kl_path folder;
    keel_model *model;
    const char *numerics;
    int32_t vocabulary, readout_length, lengths[SEQUENCES], tokens[SEQUENCES][MOST_TOKENS];
    float *expected;
} workload;

typedef struct schedule {
    const char *isa;
    int32_t threads, block_size;
    int32_t chunk;      /* the most rows of one sequence in a step */
    int32_t read_every; /* the other positions have no readout */
} schedule;

static size_t logits_before(const workload *work, int32_t sequence, int32_t position) {
    for (int32_t i = 0; i < sequence; i++) position += work->lengths[i];
    return (size_t)position * (size_t)work->readout_length;
}

static float *logits_at(const workload *work, float *all, int32_t sequence, int32_t position) {
    return all + logits_before(work, sequence, position);
}

static kl_backend *open_backend(const workload *work, const schedule *plan) {
    const keel_options options = {.size = sizeof options,
                                  .device = "cpu",
                                  .numerics = work->numerics,
                                  .cpu_isa = plan->isa,
                                  .threads = plan->threads,
                                  .block_size = plan->block_size,
                                  .max_num_batched_tokens = SEQUENCES * plan->chunk,
                                  .num_state_slots = 2 * SEQUENCES,
                                  .num_blocks =
                                      SEQUENCES * KL_CEIL_DIV(MOST_TOKENS, plan->block_size)};
    kl_backend *backend;
    keel_error error;
    assert_ok(
        kl_backend_create(kl_model_plan(work->model), MOST_TOKENS, &options, &backend, &error));
    assert_string_equal(backend->info.device_name, plan->isa);
    for (int32_t page = 0; page < options.num_blocks; page++) {
        assert_ok(backend->methods->fill_page(backend, page, 0xff, &error));
    }
    for (int32_t slot = 0; slot < backend->info.num_state_slots; slot++) {
        assert_ok(backend->methods->fill_state(backend, slot, 0xff, &error));
    }
    return backend;
}

/* Runs the next chunk of each sequence from position `start`; false once all have ended. */
static bool run_step(kl_backend *backend, const workload *work, const schedule *plan, int32_t start,
                     float *logits) {
    static int32_t pages[SEQUENCES][MOST_TOKENS], tokens[SEQUENCES * MOST_TOKENS];
    static kl_readout readouts[SEQUENCES * MOST_TOKENS];
    kl_segment segments[SEQUENCES];
    kl_step step = {.tokens = tokens, .segments = segments, .readouts = readouts};
    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        const int32_t count = KL_MIN(plan->chunk, work->lengths[sequence] - start);
        if (count <= 0) continue;
        /* A state stays in its slot for one step and moves in the next. */
        const int32_t turn = start / plan->chunk, slots = 2 * sequence;
        segments[step.segment_count++] = (kl_segment){step.row_count,
                                                      count,
                                                      start,
                                                      pages[sequence],
                                                      slots + turn / 2 % 2,
                                                      slots + (turn + 1) / 2 % 2};
        for (int32_t position = start; position < start + count; position++, step.row_count++) {
            const int32_t index = position / plan->block_size;
            pages[sequence][index] = backend->info.num_blocks - 1 - index * SEQUENCES - sequence;
            tokens[step.row_count] = work->tokens[sequence][position];
            if (position % plan->read_every) continue;
            float *out = logits_at(work, logits, sequence, position);
            readouts[step.readout_count++] = (kl_readout){
                .row = step.row_count, .logits = out, .hidden = out + work->vocabulary};
        }
    }
    if (!step.row_count) return false;
    keel_error error;
    assert_ok(backend->methods->submit(backend, &step, &error));
    assert_ok(backend->methods->wait(backend, &error));
    return true;
}

static float *run_schedule(const workload *work, schedule plan) {
    float *logits = test_allocate(logits_before(work, SEQUENCES, 0), sizeof *logits);
    kl_backend *backend = open_backend(work, &plan);
    for (int32_t start = 0; run_step(backend, work, &plan, start, logits);) start += plan.chunk;
    backend->methods->destroy(backend);
    return logits;
}

static void check_schedule(const workload *work, schedule plan) {
    float *actual = run_schedule(work, plan);
    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        for (int32_t i = 0; i < work->lengths[sequence]; i += plan.read_every) {
            assert_same_floats(logits_at(work, actual, sequence, i),
                               logits_at(work, work->expected, sequence, i),
                               (size_t)work->readout_length);
        }
    }
    free(actual);
}

static workload open_in_profile(tiny_model model, int32_t longest, const char *numerics) {
    model.context = MOST_TOKENS;
    workload work = {.folder = tiny_model_write(&model),
                     .numerics = numerics,
                     .vocabulary = model.vocabulary,
                     .readout_length = model.vocabulary + model.hidden,
                     .lengths = {5, longest, 17}};
    keel_error error;
    assert_ok(keel_model_open(work.folder.text, &work.model, &error));
    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        for (int32_t i = 0; i < MOST_TOKENS; i++) {
            work.tokens[sequence][i] = test_random_between(&model.seed, 0, model.vocabulary - 1);
        }
    }
    work.expected = run_schedule(&work, (schedule){"scalar", 1, 16, MOST_TOKENS, 1});
    return work;
}

static workload open_workload(tiny_model model, int32_t longest) {
    return open_in_profile(model, longest, "portable");
}

static void close_workload(workload *work) {
    free(work->expected);
    keel_model_close(work->model);
    tiny_model_remove(&work->folder);
}

static tiny_model narrow_model(void) {
    tiny_model model = tiny_model_default();
    model.hidden = 22, model.feed_forward = 37, model.vocabulary = 41;
    model.heads = 6, model.kv_heads = 2, model.head_size = 6;
    return model;
}

static void every_family_and_type(void **state) {
    const char *isa = isa_of(state)->name;
    static const char *const FAMILIES[] = {"qwen3", "qwen2", "llama"};
    for (int32_t i = 0; i < 2 * KL_FLOAT_TYPE_COUNT; i++) {
        tiny_model model = narrow_model();
        model.family = FAMILIES[i / 2];
        model.dtype = (kl_dtype)(i % KL_FLOAT_TYPE_COUNT);
        model.tied = i % 2;
        model.feed_forward = model.vocabulary = KL_BLOCK_OUTPUTS + 7;
        workload work = open_workload(model, 20);
        check_schedule(&work, (schedule){isa, 1, 16, MOST_TOKENS, 1});
        check_schedule(&work, (schedule){isa, 2, 4, 3, 2});
        close_workload(&work);
    }
}

/* Long enough for several splits and row blocks, and with enough threads to share one query. */
static void any_schedule(void **state) {
    const char *isa = isa_of(state)->name;
    workload work = open_workload(narrow_model(), KL_BLOCK_ROWS + 1);
    const schedule schedules[] = {
        {isa, 1, 16, MOST_TOKENS, 1}, {isa, 3, 1, MOST_TOKENS, 7}, {isa, 2, 5, 1, 1},
        {isa, 5, 200, 7, 16},         {isa, 2, 32, 100, 1},        {"scalar", 3, 7, 50, 5}};
    for (size_t i = 0; i < KL_COUNT(schedules); i++) check_schedule(&work, schedules[i]);
    close_workload(&work);
}

static tiny_model narrow_hybrid(const char *family) {
    tiny_model model = narrow_model();
    model.family = family;
    model.layers = 3, model.rotary_width = 4, model.value_heads = 4;
    model.key_size = 5, model.value_size = 7, model.expert_size = model.shared_expert_size = 9;
    return model;
}

static void hybrids_and_experts_of_every_form(void **state) {
    const char *isa = isa_of(state)->name;
    tiny_model models[] = {narrow_hybrid("qwen3_5"),   narrow_hybrid("qwen3_5"),
                           narrow_hybrid("qwen3_5"),   narrow_hybrid("qwen3_5_moe"),
                           narrow_hybrid("qwen3_moe"), narrow_hybrid("qwen3_moe")};
    models[0].key_size = 16, models[0].value_size = 125, models[0].taps = KL_MAX_TAPS;
    models[1].attention_interval = 9, models[1].taps = 1, models[1].value_size = 33;
    models[2].attention_interval = 1, models[2].rotary_width = 0;
    models[3].dtype = TINY_MIXED_TYPES, models[3].expert_size = KL_BLOCK_OUTPUTS + 7;
    models[4].experts = 45, models[4].unnormalized_routes = models[4].fused_experts = true;
    models[5].used_experts = 1, models[5].expert_interval = 2;
    for (size_t i = 0; i < KL_COUNT(models); i++) {
        workload work = open_workload(models[i], KL_DELTA_ROWS + 3);
        check_schedule(&work, (schedule){isa, 1, 16, MOST_TOKENS, 1});
        check_schedule(&work, (schedule){isa, 9, 4, 10, 3});
        check_schedule(&work, (schedule){isa, 2, 4, 1, 1});
        check_schedule(&work, (schedule){"scalar", 2, 4, 2, 2});
        close_workload(&work);
    }
}

static void quantized_types_mixed_in_one_model(void **state) {
    const char *isa = isa_of(state)->name;
    tiny_model model = narrow_model();
    model.dtype = TINY_EVERY_TYPE, model.tied = true;
    model.hidden = model.feed_forward = KL_MAX_BLOCK, model.heads = 4, model.head_size = 8;
    workload work = open_workload(model, 3);
    check_schedule(&work, (schedule){isa, 1, 16, MOST_TOKENS, 1});
    check_schedule(&work, (schedule){isa, 3, 4, 2, 2});
    close_workload(&work);
}

/* With every type in turn, a layer's gates and ups cannot share their staged inputs. */
static void quantized_experts(void **state) {
    const char *isa = isa_of(state)->name;
    static const kl_dtype TYPES[] = {KL_Q4_1, TINY_EVERY_TYPE};
    for (size_t i = 0; i < KL_COUNT(TYPES); i++) {
        tiny_model model = narrow_hybrid("qwen3_5_moe");
        model.dtype = TYPES[i], model.layers = 2, model.hidden = 160, model.expert_size = 32;
        workload work = open_workload(model, 3);
        check_schedule(&work, (schedule){isa, 1, 16, MOST_TOKENS, 1});
        check_schedule(&work, (schedule){isa, 3, 4, 2, 2});
        close_workload(&work);
    }
}

static void hopper_replays_on_any_schedule(void **state) {
    const char *isa = isa_of(state)->name;
    const tiny_model models[] = {narrow_model(), narrow_hybrid("qwen3_5_moe")};
    for (size_t i = 0; i < KL_COUNT(models); i++) {
        workload work = open_in_profile(models[i], i ? 20 : KL_SPLIT_KEYS + 3, "hopper");
        check_schedule(&work, (schedule){isa, 1, 16, MOST_TOKENS, 1});
        check_schedule(&work, (schedule){isa, 3, 5, 7, 2});
        close_workload(&work);
    }
}

static void an_expert_with_more_rows_than_a_block(void **state) {
    const char *isa = isa_of(state)->name;
    tiny_model model = narrow_hybrid("qwen3_5_moe");
    model.layers = 1, model.experts = model.used_experts = 2;
    workload work = open_workload(model, KL_BLOCK_ROWS + 1);
    check_schedule(&work, (schedule){isa, 2, 16, MOST_TOKENS, 1});
    close_workload(&work);
}

static void more_readouts_than_the_head_takes_at_once(void **state) {
#if defined(__SANITIZE_THREAD__)
    skip(); /* millions of logits by the reference take too long */
#endif
    const char *isa = isa_of(state)->name;
    tiny_model model = narrow_model();
    model.hidden = 2, model.vocabulary = 160000;
    workload work = open_workload(model, 15);
    check_schedule(&work, (schedule){isa, 2, 16, 20, 1});
    close_workload(&work);
}

static void the_callers_floating_point_modes_change_nothing_and_survive(void **state) {
    const char *isa = isa_of(state)->name;
    workload work = open_workload(narrow_model(), 20);
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
    check_schedule(&work, (schedule){isa, 3, 16, 8, 1});
    check_schedule(&work, (schedule){"scalar", 3, 16, 8, 1});
    assert_int_equal(fegetround(), FE_UPWARD);
#if defined(__x86_64__)
    assert_int_equal(_MM_GET_FLUSH_ZERO_MODE(), _MM_FLUSH_ZERO_ON);
#endif
    fesetenv(FE_DFL_ENV);
    close_workload(&work);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_family_and_type),
        cmocka_unit_test(any_schedule),
        cmocka_unit_test(hybrids_and_experts_of_every_form),
        cmocka_unit_test(quantized_types_mixed_in_one_model),
        cmocka_unit_test(quantized_experts),
        cmocka_unit_test(hopper_replays_on_any_schedule),
        cmocka_unit_test(an_expert_with_more_rows_than_a_block),
        cmocka_unit_test(more_readouts_than_the_head_takes_at_once),
        cmocka_unit_test(the_callers_floating_point_modes_change_nothing_and_survive),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
