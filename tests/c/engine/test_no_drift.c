/* The promise: under any schedule, a request gives the bits of its solo run.
 *
 *   test_no_drift [--device D] [--numerics P] [--seed S] [--first F] [--rounds R] [--crowd N]
 *                 [--quantized] [--model FOLDER]
 *
 * Each round takes the next tiny model, runs a fresh mix of requests alone on the CPU, and then
 * throws the mix at several schedules on the device. With --model, every round uses that model and
 * the solo runs are made on the device too. The seed decides everything. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "late_backend.h"
#include "support/tiny_gguf.h"
#include "workload.h"

/* The other sizes are those of tiny_model_of. */
typedef struct shape {
    const char *family;
    kl_dtype dtype;
    int32_t layers, hidden, feed_forward, heads, kv_heads, head_size, vocabulary;
    bool tied;
    int32_t state_size; /* of a recurrent layer's keys and values, or 0 */
} shape;

/* The first SMALL_SHAPES are cheap enough for any CPU. A hybrid of one layer has no attention. */
static const shape SHAPES[] = {
    {"qwen3", KL_BF16, 2, 38, 51, 2, 1, 16, 101, false, 0},
    {"qwen3_5_moe", KL_BF16, 2, 22, 30, 2, 1, 12, 71, true, 6},
    {"qwen2", KL_F16, 2, 46, 135, 3, 1, 40, 211, true, 0},
    {"qwen3_5", KL_F16, 3, 30, 41, 4, 2, 14, 83, false, 0},
    {"llama", KL_F32, 2, 32, 48, 9, 1, 8, 96, false, 0},
    {"qwen3_moe", KL_F32, 2, 26, 33, 2, 2, 10, 64, false, 0},
    {"mistral", KL_BF16, 1, 130, 70, 2, 2, 64, 67, false, 0},
    {"qwen3_5", KL_BF16, 1, 20, 27, 2, 1, 16, 59, true, 16},
    {"qwen3", KL_F16, 1, 24, 40, 1, 1, 256, 300, true, 0},
    {"qwen2", KL_BF16, 1, 20, 33, 4, 1, 128, 75, false, 0},
    {"llama", KL_BF16, 2, 64, 128, 14, 2, 22, 128, true, 0},
    {"qwen3", KL_BF16, 2, 256, 384, 16, 2, 128, 1031, true, 0},
    {"mistral", KL_F16, 3, 200, 264, 10, 2, 80, 517, false, 0},
    {"qwen2", KL_F32, 2, 96, 160, 6, 1, 96, 256, false, 0},
    {"qwen3_5_moe", KL_BF16, 4, 128, 192, 4, 1, 256, 401, false, 128},
};

/* With --quantized, these take their place. Only rows of 256 take K-quants. */
static const shape QUANTIZED_SHAPES[] = {
    {"qwen3_5_moe", TINY_EVERY_TYPE, 2, 32, 32, 2, 1, 16, 71, true, 16},
    {"llama", TINY_EVERY_TYPE, 1, 256, 32, 2, 1, 16, 67, false, 0},
    {"qwen3", KL_Q4_K, 1, 256, 256, 2, 1, 128, 131, true, 0},
    {"qwen2", KL_Q8_0, 2, 96, 160, 6, 2, 64, 211, true, 0},
    {"qwen3_moe", KL_Q6_K, 1, 256, 256, 4, 2, 64, 101, false, 0},
    {"llama", TINY_EVERY_TYPE, 3, 256, 512, 4, 1, 64, 517, false, 0},
    {"qwen3_5", KL_Q5_K, 2, 256, 256, 1, 1, 256, 300, true, 128},
};

enum { GPU_CROWD = 68, CPU_CROWD = 6, SMALL_SHAPES = 10, SMALL_QUANTIZED_SHAPES = 2, NEVER = -1 };

typedef struct trial {
    const char *device, *numerics, *gpu_kernels, *model_folder;
    bool on_gpu, quantized;
    uint64_t seed, random;
    int32_t first_round, rounds, crowd;

    /* What really happened. */
    uint64_t cached_tokens, preemptions, overlapped_steps;
    int32_t cancellations, mixed_steps, most_segments, most_rows;
} trial;

/* The requests of one schedule, and when each comes and goes. */
typedef struct schedule {
    keel_options options;
    bool crowd_only;             /* leave out the longer requests */
    int32_t arrival[MOST_JOBS];  /* in steps */
    int32_t patience[MOST_JOBS]; /* steps from its arrival to its cancellation, or NEVER */
    bool cancels_a_stream;       /* also cancel the first request that is caught generating */
} schedule;

static int32_t between(trial *test, int32_t least, int32_t most) {
    return test_random_between(&test->random, least, most);
}

/* ---- Schedules ---- */

static int32_t any_page_size(trial *test, int32_t largest) {
    if (test->on_gpu || between(test, 0, 2) == 0) return 16 * between(test, 1, largest / 16);
    return between(test, 1, largest);
}

static const char *any_instruction_set(trial *test) {
    static const char *const choices[] = {"scalar", "avx2", "avx2", "avx512", "auto", "auto"};
    return test->on_gpu ? "auto" : choices[between(test, 0, KL_COUNT(choices) - 1)];
}

static keel_options random_options(trial *test, int32_t page_size, int32_t pool_tokens) {
    keel_options options = {.size = sizeof options,
                            .device = test->device,
                            .numerics = test->numerics,
                            .gpu_kernels = test->gpu_kernels,
                            .max_model_len = LONGEST_SEQUENCE,
                            .block_size = page_size,
                            .num_blocks = KL_CEIL_DIV(pool_tokens, page_size)};
    options.cpu_isa = any_instruction_set(test);
    options.threads = between(test, 1, 3);
    options.max_num_seqs = between(test, 4, test->crowd + QUARTET);
    options.max_num_batched_tokens = between(test, 4, between(test, 0, 1) ? 40 : 400);
    options.enforce_eager = between(test, 0, 2) == 0;
    return options;
}

/* From none to spare for snapshots to plenty. */
static void choose_state_slots(trial *test, keel_options *options) {
    const int32_t seats = options->max_num_seqs;
    const int32_t spare[] = {0, 1, between(test, 2, seats + 2), 3 * seats + 8};
    options->num_state_slots = seats + spare[between(test, 0, KL_COUNT(spare) - 1)];
}

/* Everything at once, with room for all of it: the widest and tallest steps. */
static schedule roomy_schedule(trial *test, int32_t page_size) {
    const int32_t seats = test->crowd + QUARTET + between(test, 0, 4);
    schedule plan = {.options = random_options(test, page_size, seats * 2 * LONGEST_SEQUENCE)};
    plan.options.max_num_seqs = seats;
    plan.options.max_num_batched_tokens = between(test, 400, 900);
    for (int32_t i = 0; i < MOST_JOBS; i++) plan.patience[i] = NEVER;
    return plan;
}

/* A pool that just holds the longest sequence. */
static schedule tight_schedule(trial *test, int32_t page_size) {
    schedule plan = {.options = random_options(test, page_size, LONGEST_SEQUENCE),
                     .cancels_a_stream = true};
    plan.options.disable_prefix_caching = between(test, 0, 3) == 0;
    for (int32_t i = 0; i < MOST_JOBS; i++) {
        plan.arrival[i] = between(test, 0, 20);
        plan.patience[i] = NEVER;
    }
    return plan;
}

/* Short requests that keep pushing each other out of a tiny pool. */
static schedule thrashing_schedule(trial *test, int32_t page_size) {
    const int32_t pool_tokens = between(test, LONGEST_IN_CROWD, LONGEST_IN_CROWD + 32);
    schedule plan = {.options = random_options(test, page_size, pool_tokens), .crowd_only = true};
    plan.options.max_model_len = LONGEST_IN_CROWD;
    plan.options.disable_prefix_caching = between(test, 0, 3) == 0;
    for (int32_t i = 0; i < MOST_JOBS; i++) {
        plan.patience[i] = between(test, 0, 5) ? NEVER : between(test, 2, 60);
    }
    return plan;
}

static schedule unruly_schedule(trial *test, int32_t page_size) {
    const int32_t pool_tokens = between(test, LONGEST_SEQUENCE, 4 * LONGEST_SEQUENCE);
    schedule plan = {.options = random_options(test, page_size, pool_tokens)};
    plan.options.max_num_seqs = between(test, 1, test->crowd + QUARTET);
    if (between(test, 0, 3) == 0) plan.options.max_num_batched_tokens = between(test, 1, 3);
    for (int32_t i = 0; i < MOST_JOBS; i++) {
        plan.arrival[i] = between(test, 0, 60);
        plan.patience[i] = between(test, 0, 3) ? NEVER : between(test, 0, 30);
    }
    return plan;
}

/* ---- Running them ---- */

/* Falls back from an instruction set that this machine lacks. */
static keel_engine *start_engine(keel_model *model, keel_options options, bool with_thread) {
    keel_status (*create)(keel_model *, const keel_options *, keel_engine **, keel_error *) =
        with_thread ? keel_engine_create : kl_engine_open;
    keel_engine *engine;
    keel_error error;
    keel_status status = create(model, &options, &engine, &error);
    if (status == KEEL_UNSUPPORTED && strcmp(error.field, "cpu_isa") == 0) {
        options.cpu_isa = "auto";
        status = create(model, &options, &engine, &error);
    }
    assert_ok(status);
    const keel_runtime_info *info = keel_engine_get_info(engine);
    assert_string_equal(info->device, options.device);
    assert_string_equal(info->numerics, options.numerics);
    print_message("  %s, %d threads, %d seats, %d rows, %d pages of %d, %d slots%s%s\n",
                  info->device_name, info->threads, info->max_num_seqs,
                  info->max_num_batched_tokens, info->num_blocks, info->block_size,
                  info->num_state_slots, options.disable_prefix_caching ? ", no cache" : "",
                  options.enforce_eager ? ", eager" : "");
    return engine;
}

static void note_step(trial *test, const kl_step *step) {
    test->most_segments = KL_MAX(test->most_segments, step->segment_count);
    test->most_rows = KL_MAX(test->most_rows, step->row_count);
    test->mixed_steps += step->segment_count > 1 && step->segments[0].row_count == 1 &&
                         step->row_count > step->segment_count;
}

static void compare_and_stop(trial *test, keel_engine *engine, const job *jobs, transcript *logs,
                             int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        finish(engine, &logs[i]);
        expect_same_transcript(&logs[i], &jobs[i].solo);
        const token_stream *choice = &logs[i].choices[0];
        test->cancellations += choice->finish_reason == KEEL_FINISH_CANCELLED && choice->count > 0;
        free_transcript(&logs[i]);
    }
    const keel_engine_stats stats = stats_of(engine);
    assert_int_equal(stats.running + stats.waiting + stats.used_blocks + stats.used_state_slots, 0);
    test->cached_tokens += stats.cached_tokens;
    test->preemptions += stats.preemptions;
    test->overlapped_steps += stats.overlapped_steps;
    keel_engine_destroy(engine);
}

static bool should_cancel(schedule *plan, const job *asked, const transcript *log, int32_t waited,
                          int32_t patience) {
    if (asked->never_cancelled) return false;
    if (plan->cancels_a_stream && log->choices[0].count == 2 && !log->finished_count &&
        asked->solo.choices[0].count > 4) {
        plan->cancels_a_stream = false;
        return true;
    }
    return waited == patience;
}

static void run_schedule(trial *test, keel_model *model, const workload *work, schedule plan) {
    choose_state_slots(test, &plan.options);
    keel_engine *engine = start_engine(model, plan.options, false);
    if (!test->on_gpu && between(test, 0, 2)) deliver_late(engine, between(test, 2, 12));
    poison_free_pages(engine);
    const int32_t count = plan.crowd_only ? QUARTET + test->crowd : work->job_count;
    transcript *logs = test_allocate((size_t)count, sizeof *logs);
    for (int32_t now = 0, unfinished = 1; unfinished; now++) {
        unfinished = 0;
        for (int32_t i = 0; i < count; i++) {
            const int32_t waited = now - plan.arrival[i];
            if (waited == 0) logs[i] = submit(engine, &work->jobs[i].options);
            unfinished += waited < 0 || !read_events(&logs[i]);
            if (waited >= 0 &&
                should_cancel(&plan, &work->jobs[i], &logs[i], waited, plan.patience[i])) {
                keel_request_cancel(logs[i].request);
            }
        }
        if (turn(engine)) note_step(test, &engine->loop.prepared->step);
    }
    compare_and_stop(test, engine, work->jobs, logs, count);
    free(logs);
}

/* The one schedule that the seed does not fix, since the engine runs on its own thread. */
static void run_threaded(trial *test, keel_model *model, const workload *work) {
    const keel_options options = random_options(test, any_page_size(test, 32), 1024);
    keel_engine *engine = start_engine(model, options, true);
    if (!test->on_gpu) deliver_late(engine, QUARTET + test->crowd);
    const int32_t count = QUARTET + test->crowd;
    transcript *logs = test_allocate((size_t)count, sizeof *logs);
    for (int32_t i = 0; i < count; i++) logs[i] = submit(engine, &work->jobs[i].options);
    compare_and_stop(test, engine, work->jobs, logs, count);
    free(logs);
}

/* Prompts of 6, 5, 6 and 7 tokens that share their first step. */
static void run_quartet(trial *test, keel_model *model, const workload *work) {
    keel_options options = random_options(test, 16, 2 * LONGEST_SEQUENCE);
    options.max_num_seqs = QUARTET;
    options.max_num_batched_tokens = 64;
    keel_engine *engine = start_engine(model, options, false);
    transcript logs[QUARTET];
    for (int32_t i = 0; i < QUARTET; i++) logs[i] = submit(engine, &work->jobs[i].options);
    turn(engine);
    assert_int_equal(engine->loop.prepared->step.segment_count, QUARTET);
    assert_int_equal(engine->loop.prepared->step.row_count, 24);
    compare_and_stop(test, engine, work->jobs, logs, QUARTET);
}

/* ---- Rows ---- */

static void expect_row(keel_context *context, size_t row, const token_record *expected,
                       int32_t vocabulary) {
    const float *logits;
    keel_error error;
    assert_ok(keel_context_get_logits(context, row, &logits, &error));
    assert_same_floats(logits, expected->logits, (size_t)vocabulary);
}

/* The quartet as one batch, which a limit of 20 rows splits into steps with no wait between. */
static void run_quartet_rows(keel_context *context, const workload *work) {
    keel_row rows[24];
    size_t count = 0, last_rows[QUARTET];
    for (int32_t i = 0; i < QUARTET; i++) {
        const job *member = &work->jobs[i];
        for (int32_t position = 0; position < member->solo.prompt_count; position++) {
            const bool is_last = position == member->solo.prompt_count - 1;
            last_rows[i] = count;
            rows[count++] = (keel_row){member->prompt[position], position, i, is_last};
        }
    }
    keel_error error;
    assert_ok(keel_context_forward(context, rows, count, &error));
    for (int32_t i = 0; i < QUARTET; i++) {
        const transcript *solo = &work->jobs[i].solo;
        expect_row(context, last_rows[i], &solo->choices[0].tokens[0], solo->vocabulary);
    }
}

/* Decodes, a row at a time, every position that the solo run computed in prefill. */
static void run_decode_rows(keel_context *context, const job *scoring) {
    keel_error error;
    assert_ok(keel_context_truncate(context, 1, 0, &error));
    for (int32_t position = 0; position < scoring->solo.prompt.count; position++) {
        const keel_row row = {scoring->prompt[position], position, 1, true};
        assert_ok(keel_context_forward(context, &row, 1, &error));
        expect_row(context, 0, &scoring->solo.prompt.tokens[position], scoring->solo.vocabulary);
    }
}

/* Goes back into the middle of what run_decode_rows left, and on from there. */
static void run_truncated_rows(keel_context *context, const job *scoring, int32_t position) {
    const keel_row row = {scoring->prompt[position], position, 1, true};
    keel_error error;
    assert_ok(keel_context_truncate(context, 1, position, &error));
    assert_ok(keel_context_forward(context, &row, 1, &error));
    expect_row(context, 0, &scoring->solo.prompt.tokens[position], scoring->solo.vocabulary);
}

static void run_rows(trial *test, keel_model *model, const workload *work) {
    keel_options options = random_options(test, any_page_size(test, 64), 2 * LONGEST_SEQUENCE);
    options.cpu_isa = "auto";
    options.max_num_batched_tokens = 20;
    print_message("  rows, with pages of %d\n", options.block_size);
    keel_context *context;
    keel_error error;
    assert_ok(keel_context_create(model, &options, &context, &error));
    run_quartet_rows(context, work);
    run_decode_rows(context, work->scoring);
    run_truncated_rows(context, work->scoring, between(test, 1, 50));
    keel_context_destroy(context);
}

/* ---- Rounds ---- */

static void run_round(trial *test, keel_model *model, int32_t round) {
    const keel_options alone = {.size = sizeof alone,
                                .device = test->model_folder ? test->device : "cpu",
                                .numerics = test->numerics,
                                .max_model_len = LONGEST_SEQUENCE,
                                .max_num_seqs = 1,
                                .max_num_batched_tokens = LONGEST_SEQUENCE,
                                .num_blocks = LONGEST_SEQUENCE / 16,
                                .disable_prefix_caching = true};
    const int32_t page_size = any_page_size(test, 64);
    keel_engine *solo_engine = start_engine(model, alone, false);
    workload *work =
        make_workload(solo_engine, test->crowd, page_size, round, test_random(&test->random));
    keel_engine_destroy(solo_engine);

    const uint64_t cached_before = test->cached_tokens;
    run_quartet(test, model, work);
    run_rows(test, model, work);
    run_schedule(test, model, work, roomy_schedule(test, page_size));
    run_schedule(test, model, work, tight_schedule(test, any_page_size(test, 32)));
    run_schedule(test, model, work, thrashing_schedule(test, any_page_size(test, 16)));
    run_schedule(test, model, work, unruly_schedule(test, any_page_size(test, 128)));
    run_threaded(test, model, work);
    assert_true(test->cached_tokens > cached_before);
    free_workload(work);
}

static test_model open_shape(const shape *sizes, uint64_t seed) {
    tiny_model model = tiny_model_of(sizes->family);
    model.dtype = sizes->dtype;
    model.layers = sizes->layers;
    model.hidden = sizes->hidden;
    model.feed_forward = sizes->feed_forward;
    model.heads = sizes->heads;
    model.kv_heads = sizes->kv_heads;
    model.head_size = sizes->head_size;
    model.vocabulary = sizes->vocabulary;
    model.tied = sizes->tied;
    model.seed = seed;
    if (sizes->state_size) model.key_size = model.value_size = sizes->state_size;
    if (kl_dtype_is_quantized(sizes->dtype)) {
        model.expert_size = model.shared_expert_size = sizes->feed_forward;
    }
    return open_model(tiny_model_write(&model));
}

static void run_tiny_round(trial *test, int32_t round) {
    const shape *sizes = test->quantized
                             ? &QUANTIZED_SHAPES[(size_t)round % KL_COUNT(QUANTIZED_SHAPES)]
                             : &SHAPES[(size_t)round % KL_COUNT(SHAPES)];
    print_message("  %s in %s, with %d heads of %d over %d\n", sizes->family,
                  sizes->dtype == TINY_EVERY_TYPE ? "mixed types" : kl_dtype_name(sizes->dtype),
                  sizes->heads, sizes->head_size, sizes->kv_heads);
    test_model tiny = open_shape(sizes, test_random(&test->random));
    run_round(test, tiny.model, round);
    close_model(&tiny);
}

static void test_schedules_give_the_bits_of_solo_runs(void **state) {
    trial *test = *state;
    keel_model *given = NULL;
    keel_error error;
    if (test->model_folder) assert_ok(keel_model_open(test->model_folder, &given, &error));
    test->random = test->seed;
    for (int32_t round = test->first_round; round < test->first_round + test->rounds; round++) {
        print_message("seed %" PRIu64 ", round %d\n", test->seed, round);
        if (given) {
            run_round(test, given, round);
        } else {
            run_tiny_round(test, round);
        }
    }
    keel_model_close(given);
    print_message("%" PRIu64 " cached tokens, %" PRIu64 " preemptions, %" PRIu64
                  " overlapped steps, %d streams cancelled, %d "
                  "mixed steps, up to %d sequences and %d rows in a step\n",
                  test->cached_tokens, test->preemptions, test->overlapped_steps,
                  test->cancellations, test->mixed_steps, test->most_segments, test->most_rows);
    assert_true(test->on_gpu || test->overlapped_steps > 0);
    assert_true(test->preemptions > 0);
    assert_true(test->cancellations > 0);
    assert_true(test->mixed_steps > 0);
    assert_true(test->most_segments >= test->crowd);
    assert_true(test->most_rows >= KL_MIN(6 * test->crowd, 400));
}

static bool device_is_missing(const trial *test) {
    test_model tiny = open_shape(&SHAPES[0], 0);
    const keel_options options =
        complete_options((keel_options){.device = test->device, .numerics = test->numerics});
    keel_context *context;
    keel_error error;
    /* Tensor cores that depart from their profile must fail the test, not skip it. */
    const bool missing =
        keel_context_create(tiny.model, &options, &context, &error) == KEEL_UNSUPPORTED &&
        !strstr(error.message, "its tensor cores gave");
    if (missing) print_message("skipped: %s\n", error.message);
    keel_context_destroy(context);
    close_model(&tiny);
    return missing;
}

static bool parse_arguments(trial *test, int argc, char **argv) {
    static const struct option flags[] = {
        {"device", required_argument, NULL, 'd'},      {"numerics", required_argument, NULL, 'n'},
        {"gpu-kernels", required_argument, NULL, 'k'}, {"seed", required_argument, NULL, 's'},
        {"first", required_argument, NULL, 'f'},       {"rounds", required_argument, NULL, 'r'},
        {"crowd", required_argument, NULL, 'c'},       {"model", required_argument, NULL, 'm'},
        {"quantized", no_argument, NULL, 'q'},         {0},
    };
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        switch (flag) {
        case 'd': test->device = optarg; break;
        case 'n': test->numerics = optarg; break;
        case 'k': test->gpu_kernels = optarg; break;
        case 's': test->seed = strtoull(optarg, NULL, 10); break;
        case 'f': test->first_round = (int32_t)strtol(optarg, NULL, 10); break;
        case 'r': test->rounds = (int32_t)strtol(optarg, NULL, 10); break;
        case 'c': test->crowd = (int32_t)strtol(optarg, NULL, 10); break;
        case 'm': test->model_folder = optarg; break;
        case 'q': test->quantized = true; break;
        default: return false;
        }
    }
    test->on_gpu = strcmp(test->device, "cpu") != 0;
    if (!test->rounds && test->quantized) {
        test->rounds = test->on_gpu ? (int32_t)KL_COUNT(QUANTIZED_SHAPES) : SMALL_QUANTIZED_SHAPES;
    }
    if (!test->rounds) test->rounds = test->on_gpu ? (int32_t)KL_COUNT(SHAPES) : SMALL_SHAPES;
    if (!test->crowd) test->crowd = test->on_gpu ? GPU_CROWD : CPU_CROWD;
    return optind == argc && test->first_round >= 0 && test->rounds > 0 && test->crowd > 0 &&
           test->crowd <= MOST_JOBS - 32;
}

int main(int argc, char **argv) {
    trial test = {.device = "cpu", .numerics = "portable", .seed = 1};
    if (!parse_arguments(&test, argc, argv)) {
        fprintf(stderr,
                "usage: test_no_drift [--device D] [--numerics P] [--seed S] [--first F] "
                "[--rounds R] [--crowd N] [--quantized] [--model FOLDER] [--gpu-kernels K]\n");
        return 2;
    }
    if (test.on_gpu && device_is_missing(&test)) return TEST_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(test_schedules_give_the_bits_of_solo_runs, &test),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
