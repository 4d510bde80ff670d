/* keel bench --url: its flags and its report. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cli/bench_load.h"
#include "cli/commands.h"
#include "cli/evidence.h"
#include "cli/report.h"

enum {
    DEFAULT_TIMEOUT = 600,
    REQUESTS_PER_STREAM = 4,
    FEWEST_REQUESTS = 16,
    REQUESTS_AT_A_RATE = 100,
    FIGURE_WIDTH = 12
};

static const double BUSY_SHARE = 0.8; /* of a core, above which this program may be the limit */

typedef struct server_settings {
    const char *url, *api_key, *model;
    int32_t requests, timeout;
    float rate;
} server_settings;

static const struct {
    const char *key, *title;
} latency_names[LATENCY_KINDS] = {
    [FIRST_TOKEN] = {"time_to_first_token_ms", "time to first token"},
    [BETWEEN_TOKENS] = {"time_between_tokens_ms", "time between tokens"},
    [PER_TOKEN] = {"time_per_output_token_ms", "time per output token"},
    [WHOLE_REQUEST] = {"request_latency_ms", "request latency"},
};

static const char *flag_rate(const char *text, void *value) {
    bool valid = !flag_number(text, value) && *(float *)value > 0;
    return valid ? NULL : "a number above 0, such as 2.5";
}

#define AT(member) offsetof(server_settings, member)

static const flag server_flags[] = {
    {"url", "URL", flag_text, AT(url), "the server, such as http://127.0.0.1:8000"},
    {"api-key", "KEY", flag_text, AT(api_key), "its key (default: KEEL_API_KEY)"},
    {"request-rate", "X", flag_rate, AT(rate), "Poisson arrivals a second"},
    {"num-prompts", "N", flag_positive, AT(requests), "requests in each measurement"},
    {"timeout", "SECONDS", flag_positive, AT(timeout), "the limit for one request (default: 600)"},
    {0},
};

/* ---- Reporting ---- */

static void write_figure(buffer *out, const char *name, double figure) {
    buffer_key(out, name);
    buffer_float(out, (float)figure);
}

static void write_result(buffer *out, const bench_load *load, const load_result *result) {
    const token_counts *tokens = &result->tokens;
    bench_write_shape(out, load->shape);
    write_figure(out, "request_rate", load->rate > 0 ? load->rate : NAN);
    buffer_format(out, ",\"completed\":%d,\"failed\":%d", result->completed, result->failed);
    buffer_format(out, ",\"input_tokens\":%lld,\"output_tokens\":%lld,\"cached_tokens\":%lld",
                  tokens->input, tokens->output, tokens->cached);
    write_figure(out, "seconds", result->seconds);
    write_figure(out, "requests_per_second", result->completed / result->seconds);
    write_figure(out, "input_tokens_per_second", (double)tokens->input / result->seconds);
    write_figure(out, "output_tokens_per_second", (double)tokens->output / result->seconds);
    for (int kind = 0; kind < LATENCY_KINDS; kind++) {
        buffer_key(out, latency_names[kind].key);
        buffer_text(out, "{");
        write_figure(out, "p50", result->p50[kind]);
        write_figure(out, "p99", result->p99[kind]);
        buffer_text(out, "}");
    }
    buffer_text(out, "}");
}

static void add_to_receipt(receipt *kept, const bench_load *load, const load_result *result) {
    const token_counts *tokens = &result->tokens;
    bench_add_case(kept, load->shape, load->rate, result->failed ? "requests failed" : NULL);
    receipt_add_speed(kept, "requests_per_second", result->completed / result->seconds);
    receipt_add_speed(kept, "input_tokens_per_second", (double)tokens->input / result->seconds);
    receipt_add_speed(kept, "output_tokens_per_second", (double)tokens->output / result->seconds);
}

static void print_result(const bench_load *load, const load_result *result) {
    printf("\ninput %d, output %d", load->shape.input_length, load->shape.output_length);
    if (load->shape.concurrency) printf(", concurrency %d", load->shape.concurrency);
    if (load->rate > 0) printf(", %g arrivals a second", load->rate);
    printf(": %d completed and %d failed in %.2f s\n", result->completed, result->failed,
           result->seconds);
    printf("  %.2f requests/s, %.1f input tokens/s, %.1f output tokens/s\n",
           result->completed / result->seconds, (double)result->tokens.input / result->seconds,
           (double)result->tokens.output / result->seconds);
    printf("  %-22s%*s%*s\n", "", FIGURE_WIDTH, "p50 ms", FIGURE_WIDTH, "p99 ms");
    for (int kind = 0; kind < LATENCY_KINDS; kind++) {
        printf("  %-22s", latency_names[kind].title);
        bench_print_figure(FIGURE_WIDTH, result->p50[kind]);
        bench_print_figure(FIGURE_WIDTH, result->p99[kind]);
        putchar('\n');
    }
}

static void report_trouble(const bench_load *load, const load_result *result) {
    int32_t unexplained = result->failed;
    for (int i = 0; i < MOST_CAUSES && result->causes[i].count; i++) {
        report("%d of %d requests failed: %s", result->causes[i].count, load->requests,
               result->causes[i].text);
        unexplained -= result->causes[i].count;
    }
    if (unexplained) report("%d more failed for other reasons", unexplained);
    if (result->cut_short) {
        report("warning: %d of %d replies had fewer than %d tokens; the server's context may be "
               "too short, or it may lack ignore_eos",
               result->cut_short, result->completed, load->shape.output_length);
    }
    if (result->seconds > 1 && result->cpu_seconds > BUSY_SHARE * result->seconds) {
        report("warning: keel bench itself kept a core busy, so the server may be faster");
    }
}

/* ---- Measuring ---- */

static bool warm_up(bench_client *client, const char *model, bench_shape shape, uint64_t *random) {
    const bench_load load = {.model = model, .shape = bench_warm_up(shape), .requests = 1};
    load_result result;
    if (!bench_run_load(client, &load, random, &result)) return false;
    if (result.failed)
        report("%s/completions: %s", bench_client_url(client), result.causes[0].text);
    return !result.failed;
}

static int32_t count_requests(const server_settings *settings, int32_t concurrency) {
    if (settings->requests) return settings->requests;
    if (settings->rate > 0) return REQUESTS_AT_A_RATE;
    if (concurrency > INT32_MAX / REQUESTS_PER_STREAM) return INT32_MAX;
    int32_t count = REQUESTS_PER_STREAM * concurrency;
    return count < FEWEST_REQUESTS ? FEWEST_REQUESTS : count;
}

/* A server keeps its cache from one run to the next, so each run needs prompts of its own. */
static uint64_t new_seed(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec << 32 | (uint64_t)now.tv_nsec;
}

/* Sets `verdict` unless the run breaks off. */
static int run_bench(bench_client *client, const server_settings *settings, const bench_plan *plan,
                     receipt *kept, const char **verdict) {
    receipt_add_device(kept, "server", settings->model);
    uint64_t random = new_seed();
    if (!warm_up(client, settings->model, bench_shape_at(plan, 0), &random)) return EXIT_FAILED;
    buffer json = {0};
    buffer_text(&json, "{");
    buffer_member(&json, "model", settings->model);
    buffer_member(&json, "url", bench_client_url(client));
    buffer_text(&json, ",\"results\":[");
    if (!plan->json) {
        print_harmless(stdout, settings->model, strlen(settings->model));
        printf(" at %s\n", bench_client_url(client));
    }

    bool working = true, all_completed = true;
    for (size_t i = 0; i < bench_shape_count(plan) && working; i++) {
        const bench_shape shape = bench_shape_at(plan, i);
        const bench_load load = {settings->model, shape,
                                 count_requests(settings, shape.concurrency), settings->rate};
        load_result result;
        working = bench_run_load(client, &load, &random, &result);
        if (!working) break;
        write_result(&json, &load, &result);
        add_to_receipt(kept, &load, &result);
        if (!plan->json) print_result(&load, &result);
        working = flush_output();
        report_trouble(&load, &result);
        all_completed &= !result.failed;
    }
    buffer_text(&json, "]}");
    if (working && plan->json) working = print_line(&json);
    buffer_free(&json);
    if (working) *verdict = all_completed ? "measured" : "requests failed";
    return working && all_completed ? EXIT_OK : EXIT_FAILED;
}

int command_bench_url(int argc, char **argv) {
    bench_plan plan = bench_default_plan();
    plan.concurrencies.values[0] = 0;
    server_settings settings = {
        .url = "", .api_key = getenv("KEEL_API_KEY"), .timeout = DEFAULT_TIMEOUT};
    evidence run = {0};
    const command_syntax syntax = {
        .name = "bench --url URL",
        .operands = {"[MODEL]"},
        .description =
            "Measures an OpenAI-style server with streamed greedy completions of random prompts,\n"
            "for each combination of the three lists. MODEL defaults to the server's first.\n"
            "With --request-rate, there is no limit on concurrency unless you give one.\n"
            "--num-prompts defaults to 4 for each stream and at least 16, or to 100 at a rate.\n",
        .groups = {{"Server", server_flags, &settings},
                   {"Options", bench_plan_flags, &plan},
                   {"Evidence", evidence_flags, &run},
                   {"The server, in a receipt", comparator_flags, &run}},
    };
    parse_arguments(&syntax, argc, argv, &settings.model);
    if (!plan.concurrencies.values[0] && settings.rate == 0) plan.concurrencies.values[0] = 1;

    bench_client *client;
    buffer listed = {0};
    const char *verdict = NULL;
    int status = bench_client_open(settings.url, settings.api_key ? settings.api_key : "",
                                   settings.timeout, &client);
    if (status == EXIT_OK) status = evidence_begin(&run, "bench --url", argc, argv);
    if (status == EXIT_OK && !settings.model) {
        exchange listing;
        if (!bench_client_find_model(client, &listed, &listing)) {
            report("%s/models: %s", bench_client_url(client), listing.failure);
            status = EXIT_FAILED;
        }
        settings.model = listed.data;
    }
    if (status == EXIT_OK) status = run_bench(client, &settings, &plan, run.receipt, &verdict);
    buffer_free(&listed);
    bench_client_close(client);
    return evidence_end(&run, verdict, status);
}
