#include "cli/probe_server.h"

#include <inttypes.h>
#include <unistd.h>

#include "cli/probe_reply.h"
#include "verify/failure.h"
#include "verify/probe_prompts.h"

enum { ORDERS = 2, WAYS = 3, SENTENCES = 4 /* enough to fill a few pages of a prefix cache */ };

/* The fields that keep a prompt from the cache: vLLM's, and llama-server's. */
enum { CACHE_SALT = 1, CACHE_PROMPT = 2 };

typedef struct server_run {
    bench_client *client;
    const server_probe *settings;
    probe_record *record;
    const json_t *prompts;
    int32_t at_once;
    int cache_fields;
    uint64_t salt; /* a server keeps its cache from one run to the next, so it starts at random */
} server_run;

/* ---- Requests ---- */

static void write_request(const server_run *run, const char *prompt, bool cached, buffer *out) {
    buffer_text(out, "{");
    buffer_member(out, "model", run->settings->model);
    buffer_member(out, "prompt", prompt);
    buffer_format(out, ",\"max_tokens\":%d,\"temperature\":0,\"logprobs\":%d",
                  run->settings->max_tokens, PROBE_TOP);
    if (run->cache_fields & CACHE_SALT) {
        buffer_format(out, ",\"cache_salt\":\"%016" PRIx64 "\"", run->salt);
    }
    if (run->cache_fields & CACHE_PROMPT) {
        buffer_format(out, ",\"cache_prompt\":%s", cached ? "true" : "false");
    }
    buffer_text(out, "}");
}

/* Starts them all before it waits for any. */
static void send_together(bench_client *client, exchange *requests, int32_t count) {
    int32_t running = 0;
    for (int32_t i = 0; i < count; i++) {
        if (bench_client_start(client, "/completions", &requests[i])) {
            running++;
        } else {
            exchange_fail(&requests[i], "out of memory");
        }
    }
    while (running) running -= bench_client_poll(client, 1) != NULL;
}

static keel_status check_exchange(const server_run *run, const exchange *request,
                                  keel_error *error) {
    if (!request->failure[0]) return KEEL_OK;
    return VERIFY_FAIL_AS(error, KEEL_DEVICE_FAILURE, "%s/completions: %s",
                          bench_client_url(run->client), request->failure);
}

/* A strict server refuses a field that it does not know, so offer fewer until it agrees. */
static keel_status agree_on_fields(server_run *run, keel_error *error) {
    for (run->cache_fields = CACHE_SALT | CACHE_PROMPT;; run->cache_fields--) {
        exchange request = {0};
        write_request(run, "Hello", false, &request.body);
        send_together(run->client, &request, 1);
        exchange_free(&request);
        const bool refused = request.status == 400 || request.status == 422;
        if (!refused || !run->cache_fields) return check_exchange(run, &request, error);
    }
}

static keel_status ask(const server_run *run, probe_pass pass, int32_t first, int32_t count,
                       keel_error *error) {
    exchange requests[PROBE_MOST_PROMPTS] = {0};
    for (int32_t i = 0; i < count; i++) {
        const json_t *prompt = json_array_get(run->prompts, (size_t)first + (size_t)i);
        write_request(run, json_string_value(prompt), pass.way == PROBE_CACHED, &requests[i].body);
    }
    send_together(run->client, requests, count);
    keel_status status = KEEL_OK;
    for (int32_t i = 0; i < count; i++) {
        exchange *request = &requests[i];
        if (!request->failure[0]) {
            json_t *sample = probe_record_add(run->record, pass, first + i);
            const char *fault = probe_read_reply(&request->received, run->record, sample);
            if (fault) exchange_fail(request, "%s", fault);
        }
        if (status == KEEL_OK) status = check_exchange(run, request, error);
        exchange_free(request);
    }
    return status;
}

/* The cached pass keeps the salt of the pass before it, and so reads what that one wrote. */
static keel_status run_pass(server_run *run, probe_pass pass, int32_t first, keel_error *error) {
    if (pass.way != PROBE_CACHED) run->salt++;
    if (pass.way == PROBE_CONCURRENT) return ask(run, pass, first, run->at_once, error);
    for (int32_t i = 0; i < run->at_once; i++) VERIFY_TRY(ask(run, pass, first + i, 1, error));
    return KEEL_OK;
}

/* Each order has its own half of the probe's prompts. Its first pass thus meets them uncached, even
 * on a server that knows neither field. */
static keel_status run_passes(server_run *run, int32_t repeats, keel_error *error) {
    static const probe_way orders[ORDERS][WAYS] = {{PROBE_ALONE, PROBE_CONCURRENT, PROBE_CACHED},
                                                   {PROBE_CONCURRENT, PROBE_ALONE, PROBE_CACHED}};
    const int32_t firsts[ORDERS] = {0, (int32_t)json_array_size(run->prompts) - run->at_once};
    for (int32_t repeat = 0; repeat < repeats; repeat++) {
        for (size_t order = 0; order < ORDERS; order++) {
            for (size_t i = 0; i < WAYS; i++) {
                const probe_pass pass = {orders[order][i], orders[order][0], repeat};
                VERIFY_TRY(run_pass(run, pass, firsts[order], error));
            }
        }
    }
    return KEEL_OK;
}

/* ---- The record ---- */

static json_t *list_prompts(probe_record *record, const prompt_list *own, int32_t concurrency) {
    json_t *prompts = json_array();
    for (int32_t i = 0; i < (own->count ? own->count : ORDERS * concurrency); i++) {
        buffer text = {0};
        if (!own->count) probe_write_prose(&text, i, SENTENCES);
        json_t *prompt = document_string(own->count ? own->texts[i] : text.data);
        record->lacked_memory |= json_array_append_new(prompts, prompt) != 0 || text.failed;
        buffer_free(&text);
    }
    return prompts;
}

/* What the server's own counts leave open about its cache, or NULL. */
static const char *doubt_about_cache(const json_t *samples) {
    size_t counted = 0, wanted_hits = 0, unwanted_hits = 0;
    for (size_t i = 0; i < json_array_size(samples); i++) {
        const json_t *sample = json_array_get(samples, i);
        const bool wanted = strcmp(document_text(sample, "way"), probe_way_name(PROBE_CACHED)) == 0;
        counted += json_is_integer(json_object_get(sample, "cached_tokens"));
        if (document_integer(sample, "cached_tokens") > 0)
            ++*(wanted ? &wanted_hits : &unwanted_hits);
    }
    if (!counted) return "whether the cache was used: this server does not count cached tokens";
    if (!wanted_hits) return "a cache hit: this server reported none, even for the cached passes";
    if (!unwanted_hits) return NULL;
    return "every prompt uncached: this server also reported hits alone or concurrent";
}

static json_t *list_unseen(const json_t *samples) {
    return json_pack("[s s s s*]",
                     "whole logits: only the likeliest tokens' logprobs, as the server rounds them",
                     "which requests shared a batch, with each other or with other clients'",
                     "the engine's microbatches, synchronization and graphs, or a fresh context",
                     doubt_about_cache(samples));
}

keel_status probe_server(bench_client *client, const server_probe *settings, probe_command *command,
                         keel_error *error) {
    probe_record *record = &command->record;
    server_run run = {.client = client, .settings = settings, .record = record};
    run.at_once = command->prompts.count ? command->prompts.count : settings->concurrency;
    json_t *setting =
        json_pack("{so so si si si}", "model", document_string(settings->model), "prompts",
                  list_prompts(record, &command->prompts, settings->concurrency), "concurrency",
                  run.at_once, "max_tokens", settings->max_tokens, "repeats", command->repeats);
    if (json_object_update_new(record->document, setting) != 0 || record->lacked_memory) {
        return VERIFY_FAIL_MEMORY(error);
    }
    run.prompts = json_object_get(record->document, "prompts");
    if (getentropy(&run.salt, sizeof run.salt) != 0)
        return VERIFY_FAIL_ERRNO(error, "draw", "a salt");

    VERIFY_TRY(agree_on_fields(&run, error));
    probe_record_set(record, record->document, "cache_fields",
                     json_pack("[s* s*]", run.cache_fields & CACHE_SALT ? "cache_salt" : NULL,
                               run.cache_fields & CACHE_PROMPT ? "cache_prompt" : NULL));
    VERIFY_TRY(run_passes(&run, command->repeats, error));
    probe_record_set(record, record->document, "unseen", list_unseen(record->samples));
    return KEEL_OK;
}
