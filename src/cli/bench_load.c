#include "cli/bench_load.h"

#include <math.h>
#include <string.h>
#include <time.h>

#include "cli/report.h"
#include "terminal/progress.h"

typedef struct load_run {
    bench_client *client;
    const bench_load *load;
    load_result *result;
    uint64_t *prompt_random;
    uint64_t arrival_random; /* starts at 0, so that every server meets the same arrivals */
    double next_arrival;
    int32_t sent, running;
    buffer samples[LATENCY_KINDS]; /* doubles, in milliseconds */
} load_run;

static void add_sample(load_run *run, latency_kind kind, double seconds) {
    double milliseconds = 1e3 * seconds;
    buffer_append(&run->samples[kind], &milliseconds, sizeof milliseconds);
}

static void count_failure(load_result *result, const char *cause) {
    result->failed++;
    for (int i = 0; i < MOST_CAUSES; i++) {
        if (result->causes[i].count && strcmp(result->causes[i].text, cause) != 0) continue;
        snprintf(result->causes[i].text, sizeof result->causes[i].text, "%s", cause);
        result->causes[i].count++;
        return;
    }
}

static void count_success(load_run *run, const bench_stream *stream) {
    load_result *result = run->result;
    result->completed++;
    result->cut_short += stream->usage.output < run->load->shape.output_length;
    result->tokens.input += stream->usage.input;
    result->tokens.output += stream->usage.output;
    result->tokens.cached += stream->usage.cached;

    const double *times = (const double *)stream->token_times.data;
    const size_t last = stream->token_times.length / sizeof *times - 1;
    add_sample(run, FIRST_TOKEN, times[0] - stream->arrived);
    add_sample(run, WHOLE_REQUEST, seconds_now() - stream->arrived);
    for (size_t i = 0; i < last; i++) add_sample(run, BETWEEN_TOKENS, times[i + 1] - times[i]);
    if (last && stream->usage.output > 1) {
        add_sample(run, PER_TOKEN, (times[last] - times[0]) / (double)(stream->usage.output - 1));
    }
}

static void end_request(load_run *run, bench_stream *stream) {
    if (bench_stream_end(stream)) {
        count_success(run, stream);
    } else {
        count_failure(run->result, stream->http.failure);
    }
    bench_stream_free(stream);
    run->running--;
}

/* At a set rate, a request's clock starts when it is due even if it cannot be sent yet. Otherwise
 * a server that falls behind would look faster for it. */
static void start_request(load_run *run) {
    const bench_load *load = run->load;
    bench_stream *stream =
        bench_stream_start(run->client, load->model, load->shape, run->prompt_random);
    run->sent++;
    if (stream) {
        stream->arrived = load->rate > 0 ? run->next_arrival : seconds_now();
        run->running++;
    } else {
        count_failure(run->result, "out of memory");
    }
    if (load->rate > 0) {
        double uniform = (random_below(&run->arrival_random, INT32_MAX) + 0.5) / INT32_MAX;
        run->next_arrival -= log(uniform) / load->rate;
    }
}

static double seconds_to_next_request(const load_run *run) {
    const int32_t limit = run->load->shape.concurrency;
    bool must_wait = run->sent == run->load->requests || (limit && run->running == limit);
    return must_wait ? INFINITY : run->next_arrival - seconds_now();
}

static void run_requests(load_run *run) {
    progress line = progress_start();
    while (run->running || run->sent < run->load->requests) {
        if (seconds_to_next_request(run) <= 0) start_request(run);
        double wait = fmin(seconds_to_next_request(run), PROGRESS_MILLISECONDS / 1e3);
        exchange *ended = bench_client_poll(run->client, wait);
        if (ended) end_request(run, (bench_stream *)ended);
        if (!progress_due(&line)) continue;
        char text[96];
        snprintf(text, sizeof text, "%d of %d requests done, %d running, %d failed",
                 run->result->completed, run->load->requests, run->running, run->result->failed);
        progress_show(&line, text);
    }
    progress_clear(&line);
}

bool bench_run_load(bench_client *client, const bench_load *load, uint64_t *random,
                    load_result *result) {
    *result = (load_result){0};
    const double started = seconds_now();
    const clock_t cpu_started = clock();
    load_run run = {.client = client, .load = load, .result = result, .next_arrival = started};
    run.prompt_random = random;
    run_requests(&run);
    result->seconds = seconds_now() - started;
    result->cpu_seconds = (double)(clock() - cpu_started) / CLOCKS_PER_SEC;

    bool whole = true;
    for (int kind = 0; kind < LATENCY_KINDS; kind++) {
        double *samples = (double *)run.samples[kind].data;
        size_t count = run.samples[kind].length / sizeof *samples;
        sort_doubles(samples, count);
        result->p50[kind] = percentile(samples, count, 50);
        result->p99[kind] = percentile(samples, count, 99);
        whole &= !run.samples[kind].failed;
        buffer_free(&run.samples[kind]);
    }
    if (!whole) report("out of memory");
    return whole;
}
