#include <math.h>

#include "cli/bench_kernels.h"
#include "cli/bench_measure.h"
#include "cli/commands.h"
#include "cli/evidence.h"
#include "cli/report.h"
#include "terminal/progress.h"

enum { FIGURE_WIDTH = 15 };

static const char *const figure_names[FIGURE_COUNT] = {
    [PREFILL_RATE] = "prefill_tokens_per_second", [DECODE_RATE] = "decode_tokens_per_second",
    [DECODE_BANDWIDTH] = "decode_gb_per_second",  [FIRST_TOKEN_LATENCY] = "time_to_first_token_ms",
    [PREFILL_SHARE] = "prefill_percent_of_peak",  [DECODE_SHARE] = "decode_percent_of_bandwidth",
};

typedef struct bench_runs {
    int32_t repeats;
    bench_sampling sampling;
} bench_runs;

#define RUNS(member) offsetof(bench_runs, member)

static const flag run_flags[] = {
    {"repeats", "N", flag_repeats, RUNS(repeats), "runs to take the median of (default: 3)"},
    {"temperature", "X", flag_number, RUNS(sampling.temperature), "0 is greedy (default)"},
    {"top-p", "X", flag_fraction, RUNS(sampling.top_p), "1 is off (default)"},
    {"top-logprobs", "N", flag_count, RUNS(sampling.top_logprobs),
     "logprobs to list for each token (default: 0)"},
    {0},
};

static int32_t largest(const number_list *list) {
    int32_t most = 0;
    for (size_t i = 0; i < list->count; i++) most = list->values[i] > most ? list->values[i] : most;
    return most;
}

/* Every request of the largest shape must be able to decode in the same step. */
static bool check_capacity(const bench_plan *plan, const keel_runtime_info *runtime) {
    long long concurrency = largest(&plan->concurrencies);
    long long tokens = (long long)largest(&plan->inputs) + largest(&plan->outputs);
    const struct {
        const char *flag;
        long long needed, present;
    } limits[] = {
        {"max-model-len", tokens, runtime->max_model_len},
        {"max-num-seqs", concurrency, runtime->max_num_seqs},
        {"max-num-batched-tokens", concurrency, runtime->max_num_batched_tokens},
        {"num-blocks", concurrency * ((tokens - 1) / runtime->block_size + 1), runtime->num_blocks},
    };
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        if (limits[i].needed <= limits[i].present) continue;
        report("%lld tokens at concurrency %lld need a --%s of at least %lld; it is %lld", tokens,
               concurrency, limits[i].flag, limits[i].needed, limits[i].present);
        return false;
    }
    return true;
}

/* ---- Measuring ---- */

/* They are NaN where the device cannot measure them. */
static int measure_limits(const session *opened, keel_limits *limits) {
    *limits = (keel_limits){sizeof *limits, NAN, NAN, NAN, NAN};
    keel_error error;
    keel_status status = keel_engine_measure_limits(opened->engine, limits, &error);
    return status == KEEL_OK || status == KEEL_UNSUPPORTED ? EXIT_OK : report_error(&error);
}

static int measure_shape(const session *opened, const keel_limits *limits, bench_shape shape,
                         bench_runs runs, uint64_t *random, double *figures) {
    const int32_t repeats = runs.repeats;
    int status = bench_measure(opened, bench_warm_up(shape), runs.sampling, random, figures);

    double samples[FIGURE_COUNT][MOST_REPEATS];
    progress line = progress_start();
    for (int32_t run = 0; run < repeats && status == EXIT_OK; run++) {
        char text[32];
        snprintf(text, sizeof text, "run %d of %d", run + 1, repeats);
        if (line.on_terminal) progress_show(&line, text);
        status = bench_measure(opened, shape, runs.sampling, random, figures);
        bench_find_shares(limits, shape, figures);
        for (int i = 0; i < FIGURE_COUNT; i++) samples[i][run] = figures[i];
    }
    progress_clear(&line);
    for (int i = 0; i < FIGURE_COUNT && status == EXIT_OK; i++) {
        sort_doubles(samples[i], (size_t)repeats);
        figures[i] = percentile(samples[i], (size_t)repeats, 50);
    }
    return status;
}

/* ---- Reporting ---- */

static void write_head(buffer *out, const char *name, const keel_runtime_info *runtime,
                       int32_t repeats) {
    buffer_text(out, "{");
    buffer_member(out, "model", name);
    buffer_member(out, "device", runtime->device);
    buffer_member(out, "device_name", runtime->device_name);
    buffer_member(out, "numerics", runtime->numerics);
    buffer_format(out, ",\"numerics_version\":%d,\"threads\":%d,\"repeats\":%d,\"results\":[",
                  runtime->numerics_version, runtime->threads, repeats);
}

static void write_result(buffer *out, bench_shape shape, const double *figures) {
    bench_write_shape(out, shape);
    for (int i = 0; i < FIGURE_COUNT; i++) {
        buffer_key(out, figure_names[i]);
        buffer_float(out, (float)figures[i]);
    }
    buffer_text(out, "}");
}

static void add_to_receipt(receipt *kept, bench_shape shape, const double *figures) {
    bench_add_case(kept, shape, 0, NULL);
    receipt_add_speed(kept, figure_names[PREFILL_RATE], figures[PREFILL_RATE]);
    receipt_add_speed(kept, figure_names[DECODE_RATE], figures[DECODE_RATE]);
}

static void print_head(const char *name, const keel_runtime_info *runtime, int32_t repeats) {
    printf("%s on %s, median of %d\n\n", name, describe_runtime(runtime).text, repeats);
    printf("%6s%7s%12s%15s%15s%15s%15s%15s%15s\n", "input", "output", "concurrency",
           "prefill tok/s", "decode tok/s", "decode GB/s", "first token ms", "% of peak",
           "% of bandwidth");
}

static void print_result(bench_shape shape, const double *figures) {
    printf("%6d%7d%12d", shape.input_length, shape.output_length, shape.concurrency);
    for (int i = 0; i < FIGURE_COUNT; i++) bench_print_figure(FIGURE_WIDTH, figures[i]);
    putchar('\n');
}

static int run_bench(const session *opened, const char *name, const bench_plan *plan,
                     bench_runs runs, receipt *kept) {
    if (!check_capacity(plan, opened->runtime)) return EXIT_BAD_INPUT;
    buffer json = {0};
    write_head(&json, name, opened->runtime, runs.repeats);
    if (!plan->json) print_head(name, opened->runtime, runs.repeats);

    uint64_t random = 0;
    keel_limits limits;
    int status = measure_limits(opened, &limits);
    for (size_t i = 0; i < bench_shape_count(plan) && status == EXIT_OK; i++) {
        bench_shape shape = bench_shape_at(plan, i);
        double figures[FIGURE_COUNT];
        status = measure_shape(opened, &limits, shape, runs, &random, figures);
        if (status != EXIT_OK) break;
        write_result(&json, shape, figures);
        add_to_receipt(kept, shape, figures);
        if (!plan->json) print_result(shape, figures);
        if (!flush_output()) status = EXIT_FAILED;
    }
    buffer_text(&json, "]}");
    if (status == EXIT_OK && plan->json && !print_line(&json)) status = EXIT_FAILED;
    buffer_free(&json);
    return status;
}

int command_bench(int argc, char **argv) {
    if (has_flag(argc, argv, "url")) return command_bench_url(argc, argv);
    keel_options options = {.size = sizeof options};
    bench_plan plan = bench_default_plan();
    bench_runs runs = {.repeats = 3, .sampling.top_p = 1};
    evidence run = {0};
    const command_syntax syntax = {
        .name = "bench",
        .operands = {"MODEL"},
        .description =
            "Measures requests on random prompts, for each combination of the three lists.\n"
            "Prefill is prompt tokens a second until every prompt is in. Decode is new tokens a\n"
            "second over all requests from then on. Both include scheduling and sampling.\n"
            "--max-num-seqs defaults to the highest concurrency.\n"
            "To measure a server instead, see 'keel bench --url URL --help'.\n",
        .groups = {{"Options", bench_plan_flags, &plan},
                   {"Runs", run_flags, &runs},
                   {"Evidence", evidence_flags, &run},
                   {"Engine", engine_flags, &options}},
    };
    const char *name;
    parse_arguments(&syntax, argc, argv, &name);
    if (!options.max_num_seqs) options.max_num_seqs = largest(&plan.concurrencies);

    session opened = {0};
    int status = evidence_begin(&run, "bench", argc, argv);
    if (status == EXIT_OK) status = session_open(&opened, name, &options);
    if (status == EXIT_OK) {
        receipt_add_model(run.receipt, opened.path);
        receipt_add_runtime(run.receipt, opened.runtime, &options);
        status = run_bench(&opened, name, &plan, runs, run.receipt);
    }
    if (status == EXIT_OK && run.receipt) {
        const bench_shape heaviest = {largest(&plan.inputs), 1, largest(&plan.concurrencies)};
        status = bench_count_kernels(&opened, &options, heaviest, run.receipt);
    }
    session_close(&opened);
    return evidence_end(&run, status == EXIT_OK ? "measured" : NULL, status);
}
