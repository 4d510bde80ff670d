#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench_measure.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/report.h"

enum { LONGEST_LIST = 16, MOST_REPEATS = 100, WARM_UP_INPUT = 64, WARM_UP_OUTPUT = 4 };

typedef struct number_list {
    int32_t values[LONGEST_LIST];
    size_t count;
} number_list;

typedef struct bench_settings {
    number_list inputs, outputs, concurrencies;
    int32_t repeats;
    bool json;
} bench_settings;

static const char *const figure_names[FIGURE_COUNT] = {
    [PREFILL_RATE] = "prefill_tokens_per_second",
    [DECODE_RATE] = "decode_tokens_per_second",
    [DECODE_BANDWIDTH] = "decode_gb_per_second",
    [FIRST_TOKEN_LATENCY] = "time_to_first_token_ms",
};

static const char *flag_list(const char *text, void *value) {
    number_list *list = value;
    for (list->count = 0; list->count < LONGEST_LIST;) {
        char *end;
        long long number = strtoll(text, &end, 10);
        if (number < 1 || number > INT32_MAX || (*end && *end != ',')) break;
        list->values[list->count++] = (int32_t)number;
        if (!*end) return NULL;
        text = end + 1;
    }
    return "a positive whole number, or up to 16 with commas between, such as 1,4,32";
}

static const char *flag_repeats(const char *text, void *value) {
    bool valid = !flag_positive(text, value) && *(int32_t *)value <= MOST_REPEATS;
    return valid ? NULL : "a whole number from 1 to 100";
}

#define AT(member) offsetof(bench_settings, member)

static const flag bench_flags[] = {
    {"input-len", "N,...", flag_list, AT(inputs), "tokens in each prompt (default: 512)"},
    {"output-len", "N,...", flag_list, AT(outputs), "new tokens for each (default: 128)"},
    {"concurrency", "N,...", flag_list, AT(concurrencies), "requests at once (default: 1)"},
    {"repeats", "N", flag_repeats, AT(repeats), "runs to take the median of (default: 3)"},
    {"json", NULL, flag_on, AT(json), "print JSON"},
    {0},
};

static int32_t largest(const number_list *list) {
    int32_t most = 0;
    for (size_t i = 0; i < list->count; i++) most = list->values[i] > most ? list->values[i] : most;
    return most;
}

/* Every request of the largest shape must be able to decode in the same step. */
static bool check_capacity(const bench_settings *settings, const keel_runtime_info *runtime) {
    long long concurrency = largest(&settings->concurrencies);
    long long tokens = (long long)largest(&settings->inputs) + largest(&settings->outputs);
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

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static int measure_shape(const session *opened, bench_shape shape, int32_t repeats,
                         uint64_t *random, double *figures) {
    bench_shape warm_up = shape;
    if (warm_up.input_length > WARM_UP_INPUT) warm_up.input_length = WARM_UP_INPUT;
    if (warm_up.output_length > WARM_UP_OUTPUT) warm_up.output_length = WARM_UP_OUTPUT;
    int status = bench_measure(opened, warm_up, random, figures);

    double samples[FIGURE_COUNT][MOST_REPEATS];
    progress line = progress_start();
    for (int32_t run = 0; run < repeats && status == EXIT_OK; run++) {
        char text[32];
        snprintf(text, sizeof text, "run %d of %d", run + 1, repeats);
        if (line.on_terminal) progress_show(&line, text);
        status = bench_measure(opened, shape, random, figures);
        for (int i = 0; i < FIGURE_COUNT; i++) samples[i][run] = figures[i];
    }
    progress_clear(&line);
    for (int i = 0; i < FIGURE_COUNT && status == EXIT_OK; i++) {
        figures[i] = median(samples[i], (size_t)repeats);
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
    buffer_comma(out);
    buffer_format(out, "{\"input_len\":%d,\"output_len\":%d,\"concurrency\":%d", shape.input_length,
                  shape.output_length, shape.concurrency);
    for (int i = 0; i < FIGURE_COUNT; i++) {
        buffer_key(out, figure_names[i]);
        buffer_float(out, (float)figures[i]);
    }
    buffer_text(out, "}");
}

static void print_head(const char *name, const keel_runtime_info *runtime, int32_t repeats) {
    printf("%s on %s, median of %d\n\n", name, describe_runtime(runtime).text, repeats);
    printf("%6s%7s%12s%15s%15s%15s%15s\n", "input", "output", "concurrency", "prefill tok/s",
           "decode tok/s", "decode GB/s", "first token ms");
}

static void print_result(bench_shape shape, const double *figures) {
    printf("%6d%7d%12d", shape.input_length, shape.output_length, shape.concurrency);
    for (int i = 0; i < FIGURE_COUNT; i++) {
        if (isnan(figures[i])) {
            printf("%15s", "-");
        } else {
            printf("%15.1f", figures[i]);
        }
    }
    putchar('\n');
}

static int run_bench(const session *opened, const char *name, const bench_settings *settings) {
    if (!check_capacity(settings, opened->runtime)) return EXIT_BAD_INPUT;
    buffer json = {0};
    write_head(&json, name, opened->runtime, settings->repeats);
    if (!settings->json) print_head(name, opened->runtime, settings->repeats);

    const size_t loads = settings->concurrencies.count, outputs = settings->outputs.count;
    uint64_t random = 0;
    int status = EXIT_OK;
    for (size_t i = 0; i < settings->inputs.count * outputs * loads && status == EXIT_OK; i++) {
        bench_shape shape = {settings->inputs.values[i / loads / outputs],
                             settings->outputs.values[i / loads % outputs],
                             settings->concurrencies.values[i % loads]};
        double figures[FIGURE_COUNT];
        status = measure_shape(opened, shape, settings->repeats, &random, figures);
        if (status != EXIT_OK) break;
        write_result(&json, shape, figures);
        if (!settings->json) print_result(shape, figures);
        if (!flush_output()) status = EXIT_FAILED;
    }
    buffer_text(&json, "]}");
    if (status == EXIT_OK && settings->json && !print_line(&json)) status = EXIT_FAILED;
    buffer_free(&json);
    return status;
}

int command_bench(int argc, char **argv) {
    keel_options options = {.size = sizeof options};
    bench_settings settings = {
        .inputs = {{512}, 1}, .outputs = {{128}, 1}, .concurrencies = {{1}, 1}, .repeats = 3};
    const command_syntax syntax = {
        .name = "bench",
        .operands = {"MODEL"},
        .description =
            "Measures greedy requests on random prompts, for each combination of the three lists.\n"
            "Prefill is prompt tokens a second until every prompt is in. Decode is new tokens a\n"
            "second over all requests from then on. Both include scheduling and sampling.\n"
            "--max-num-seqs defaults to the highest concurrency.\n",
        .groups = {{"Options", bench_flags, &settings}, {"Engine", engine_flags, &options}},
    };
    const char *name;
    parse_arguments(&syntax, argc, argv, &name);
    if (!options.max_num_seqs) options.max_num_seqs = largest(&settings.concurrencies);

    session opened;
    int status = session_open(&opened, name, &options);
    if (status == EXIT_OK) status = run_bench(&opened, name, &settings);
    session_close(&opened);
    return status;
}
