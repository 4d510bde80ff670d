#include "server/metrics.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The bounds are vLLM's too, so that its dashboards and alerts carry over. */
static const struct {
    const char *name, *help;
    double bounds[MOST_BUCKETS];
} latencies[LATENCY_COUNT] = {
    [TO_FIRST_TOKEN] = {"vllm:time_to_first_token_seconds",
                        "Time from a request's arrival to a choice's first token.",
                        {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5,  0.75,    1,
                         2.5,   5,     7.5,  10,   20,   40,   80,   160, 640,  2560, INFINITY}},
    [BETWEEN_TOKENS] = {"vllm:inter_token_latency_seconds",
                        "Time between a choice's tokens.",
                        {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                         0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80,  INFINITY}},
    [END_TO_END] = {"vllm:e2e_request_latency_seconds",
                    "Time from a request's arrival to a choice's end.",
                    {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,   20,
                     30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680, INFINITY}},
};

void metrics_observe(metrics *figures, latency kind, double seconds) {
    size_t bucket = 0;
    while (seconds > latencies[kind].bounds[bucket]) bucket++;
    figures->latencies[kind].counts[bucket]++;
    figures->latencies[kind].sum += seconds;
}

void metrics_count_finish(metrics *figures, keel_finish_reason reason) {
    figures->stopped += reason == KEEL_FINISH_STOP;
    figures->cut_off += reason == KEEL_FINISH_LENGTH;
    figures->failed += reason == KEEL_FINISH_ERROR;
}

/* ---- The text format ---- */

static void write_labels(buffer *out, const char *model_name) {
    buffer_text(out, "engine=\"0\",model_name=\"");
    for (size_t left = strlen(model_name), size; left; model_name += size, left -= size) {
        int32_t character;
        size = read_character(model_name, left, &character);
        if (character == '"' || character == '\\') buffer_text(out, "\\");
        if (character < 0 || character == '\n') {
            buffer_text(out, character < 0 ? "\xef\xbf\xbd" : "\\n");
        } else {
            buffer_append(out, model_name, size);
        }
    }
    buffer_text(out, "\"");
}

static void write_family(buffer *out, const char *name, const char *type, const char *help) {
    buffer_format(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_single_values(buffer *out, const char *labels, const metrics *figures,
                                keel_engine *engine, http_load load) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(engine, &stats);
    const double usage = (double)stats.used_blocks / keel_engine_get_info(engine)->num_blocks;
    const struct {
        const char *name, *type, *help;
        double value;
    } values[] = {
        {"vllm:num_requests_running", "gauge", "Sequences that are running.", stats.running},
        {"vllm:num_requests_waiting", "gauge", "Sequences that wait to run.", stats.waiting},
        {"vllm:kv_cache_usage_perc", "gauge", "Share of the KV pages that sequences hold, 0 to 1.",
         usage},
        {"vllm:gpu_cache_usage_perc", "gauge", "The same, under its former name.", usage},
        {"vllm:prefix_cache_queries_total", "counter", "Prompt tokens that could have been cached.",
         (double)stats.prompt_tokens},
        {"vllm:prefix_cache_hits_total", "counter", "Prompt tokens taken from the prefix cache.",
         (double)stats.cached_tokens},
        {"vllm:num_preemptions_total", "counter", "Times that a sequence gave up its pages.",
         (double)stats.preemptions},
        {"vllm:prompt_tokens_total", "counter", "Prompt tokens, cached ones included.",
         (double)stats.prompt_tokens},
        {"vllm:generation_tokens_total", "counter", "Generated tokens.",
         (double)stats.generated_tokens},
        {"keel:steps_total", "counter", "Steps of the engine.", (double)stats.steps},
        {"keel:overlapped_steps_total", "counter", "Steps submitted while the one before ran.",
         (double)stats.overlapped_steps},
        {"keel:used_state_slots", "gauge", "Recurrent states that sequences hold.",
         stats.used_state_slots},
        {"keel:cached_state_slots", "gauge", "Snapshots that only the prefix cache holds.",
         stats.cached_state_slots},
        {"keel:connections", "gauge", "Open connections.", (double)load.connections},
        {"keel:held_request_bytes", "gauge", "Bytes of large bodies that are not yet parsed.",
         (double)load.held_bytes},
        {"keel:unread_reply_bytes", "gauge", "Bytes of large replies that wait for their clients.",
         (double)load.unread_bytes},
        {"keel:hang_ups_total", "counter", "Requests whose client left or stopped reading.",
         (double)figures->hang_ups},
    };
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        write_family(out, values[i].name, values[i].type, values[i].help);
        buffer_format(out, "%s{%s} %.17g\n", values[i].name, labels, values[i].value);
    }
}

static void write_finishes(buffer *out, const char *labels, const metrics *figures) {
    const char *name = "vllm:request_success_total", *reasons[] = {"stop", "length", "error"};
    const uint64_t counts[] = {figures->stopped, figures->cut_off, figures->failed};
    write_family(out, name, "counter", "Choices that have ended.");
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        buffer_format(out, "%s{%s,finished_reason=\"%s\"} %" PRIu64 "\n", name, labels, reasons[i],
                      counts[i]);
    }
}

static void write_cache_config(buffer *out, const keel_runtime_info *runtime) {
    const char *name = "vllm:cache_config_info";
    write_family(out, name, "gauge", "The size of the KV pool.");
    buffer_format(out, "%s{engine=\"0\",block_size=\"%d\",num_gpu_blocks=\"%d\"} 1\n", name,
                  runtime->block_size, runtime->num_blocks);
}

/* Kubernetes' inference gateway logs an error for a server that lacks this. */
static void write_adapters(buffer *out) {
    const char *name = "vllm:lora_requests_info";
    write_family(out, name, "gauge", "Keel serves no LoRA adapters.");
    buffer_format(
        out, "%s{max_lora=\"0\",running_lora_adapters=\"\",waiting_lora_adapters=\"\"} 0\n", name);
}

static void write_histogram(buffer *out, const char *labels, latency kind, const histogram *seen) {
    const char *name = latencies[kind].name;
    const double *bounds = latencies[kind].bounds;
    write_family(out, name, "histogram", latencies[kind].help);
    uint64_t count = 0;
    size_t bucket = 0;
    for (; isfinite(bounds[bucket]); bucket++) {
        count += seen->counts[bucket];
        buffer_format(out, "%s_bucket{%s,le=\"", name, labels);
        buffer_float(out, (float)bounds[bucket]);
        buffer_format(out, "\"} %" PRIu64 "\n", count);
    }
    count += seen->counts[bucket];
    buffer_format(out, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, labels, count);
    buffer_format(out, "%s_count{%s} %" PRIu64 "\n", name, labels, count);
    buffer_format(out, "%s_sum{%s} %.17g\n", name, labels, seen->sum);
}

void metrics_write(buffer *out, const metrics *figures, const openai_service *service,
                   http_load load) {
    buffer labels = {0};
    write_labels(&labels, service->model_name);
    if (labels.failed) {
        out->failed = true;
    } else {
        write_single_values(out, labels.data, figures, service->engine, load);
        write_finishes(out, labels.data, figures);
        write_cache_config(out, keel_engine_get_info(service->engine));
        write_adapters(out);
        for (latency kind = 0; kind < LATENCY_COUNT; kind++) {
            write_histogram(out, labels.data, kind, &figures->latencies[kind]);
        }
    }
    buffer_free(&labels);
}
