#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

tiny_model cheap_shape(void) {
    tiny_model shape = tiny_model_default();
    shape.layers = 1;
    shape.hidden = 18;
    shape.feed_forward = 23;
    shape.heads = 2;
    shape.kv_heads = 1;
    shape.head_size = 8;
    shape.vocabulary = 61;
    return shape;
}

tiny_model cheap_hybrid_shape(void) {
    tiny_model shape = tiny_model_of("qwen3_5");
    shape.layers = 2;
    shape.hidden = 18;
    shape.feed_forward = 23;
    shape.vocabulary = 61;
    shape.context = 2048;
    return shape;
}

void amend_json(const kl_path *folder, const char *name, const char *text) {
    const kl_path path = kl_path_join(folder->text, name);
    json_t *object = kl_path_exists(path.text) ? json_load_file(path.text, 0, NULL) : json_object();
    assert_int_equal(json_object_update_new(object, json_loads(text, 0, NULL)), 0);
    assert_int_equal(json_dump_file(object, path.text, 0), 0);
    json_decref(object);
}

test_model open_model(kl_path folder) {
    test_model opened = {.folder = folder};
    keel_error error;
    assert_ok(keel_model_open(folder.text, &opened.model, &error));
    opened.vocabulary = keel_model_get_info(opened.model)->vocabulary_size;
    return opened;
}

void close_model(test_model *model) {
    keel_model_close(model->model);
    tiny_model_remove(&model->folder);
}

int set_up_cheap_model(void **state) {
    const tiny_model shape = cheap_shape();
    test_model *model = test_allocate(1, sizeof *model);
    *model = open_model(tiny_model_write(&shape));
    *state = model;
    return 0;
}

int tear_down_model(void **state) {
    close_model(*state);
    free(*state);
    return 0;
}

keel_options complete_options(keel_options options) {
    options.size = sizeof options;
    if (!options.device) options.device = "cpu";
    if (!options.threads) options.threads = 1;
    if (!options.num_blocks) options.num_blocks = 64;
    return options;
}

keel_engine *open_engine(keel_model *model, keel_options options) {
    options = complete_options(options);
    keel_engine *engine;
    keel_error error;
    assert_ok(kl_engine_open(model, &options, &engine, &error));
    return engine;
}

bool turn(keel_engine *engine) {
    const bool stepped = kl_engine_turn(engine);
    const char *fault = kl_scheduler_audit(&engine->loop.scheduler);
    if (fault) fail_msg("an invariant does not hold: %s", fault);
    return stepped;
}

keel_engine_stats stats_of(keel_engine *engine) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(engine, &stats);
    return stats;
}

void poison_free_pages(keel_engine *engine) {
    const kl_scheduler *scheduler = &engine->loop.scheduler;
    keel_error error;
    for (int32_t page = 0; page < scheduler->pool.size; page++) {
        if (kl_page_pool_holders(&scheduler->pool, page)) continue;
        if (kl_prefix_cache_has(&scheduler->cache, page)) continue;
        assert_ok(engine->backend->methods->fill_page(engine->backend, page, 0xff, &error));
    }
    for (int32_t slot = 0; slot < scheduler->limits.state_count; slot++) {
        if (kl_page_pool_holders(&scheduler->states.slots, slot)) continue;
        if (scheduler->states.snapshots[slot].exists) continue;
        assert_ok(engine->backend->methods->fill_state(engine->backend, slot, 0xff, &error));
    }
}

void fill_tokens(int32_t *tokens, int32_t count, int32_t vocabulary, uint64_t seed) {
    for (int32_t i = 0; i < count; i++) tokens[i] = test_random_between(&seed, 0, vocabulary - 1);
}

keel_request_options greedy_request(const keel_model *model, const int32_t *prompt,
                                    int32_t prompt_count, int32_t max_tokens) {
    keel_request_options options;
    keel_request_defaults(model, &options, sizeof options);
    options.prompt = prompt;
    options.prompt_count = (size_t)prompt_count;
    options.max_tokens = max_tokens;
    options.seed = 0;
    options.temperature = 0;
    options.logprobs = options.logits = true;
    return options;
}

/* ---- Transcripts ---- */

transcript submit(keel_engine *engine, const keel_request_options *options) {
    transcript log = {
        .vocabulary = engine->setting.vocabulary,
        .prompt_count = (int32_t)options->prompt_count,
        .choice_count = options->n,
        .scores_prompt = options->prompt_logprobs,
        .choices = test_allocate((size_t)options->n, sizeof *log.choices),
    };
    keel_error error;
    assert_ok(keel_engine_submit(engine, options, &log.request, &error));
    return log;
}

static void record_token(token_stream *stream, const keel_event *event, int32_t vocabulary) {
    token_record record = {.token = event->token,
                           .position = event->position,
                           .top_count = event->top_count,
                           .logprob = event->logprob,
                           .logits_hash = event->logits_hash};
    for (int32_t i = 0; i < event->top_count; i++) record.top[i] = event->top[i];
    if (event->logits) {
        record.logits = test_allocate((size_t)vocabulary, sizeof *record.logits);
        memcpy(record.logits, event->logits, (size_t)vocabulary * sizeof *record.logits);
    }
    token_record *grown = reallocarray(stream->tokens, (size_t)stream->count + 1, sizeof record);
    if (!grown) abort();
    stream->tokens = grown;
    stream->tokens[stream->count++] = record;
}

static void record_finish(token_stream *choice, const keel_event *event) {
    assert_int_not_equal(event->finish_reason, KEEL_FINISH_NONE);
    assert_int_equal(event->error != NULL, event->finish_reason == KEEL_FINISH_ERROR);
    choice->finish_reason = event->finish_reason;
    choice->stop_token = event->stop_token;
    if (event->error) choice->error = *event->error;
    if (event->stop_string) {
        snprintf(choice->stop_string, sizeof choice->stop_string, "%s", event->stop_string);
    }
}

static void record_event(transcript *log, const keel_event *event) {
    assert_in_range(event->choice, 0, log->choice_count - 1);
    token_stream *choice = &log->choices[event->choice];
    assert_int_equal(choice->finish_reason, KEEL_FINISH_NONE);
    const size_t used = strlen(choice->text);
    snprintf(choice->text + used, sizeof choice->text - used, "%.*s", (int)event->text_length,
             event->text);
    if (event->kind == KEEL_EVENT_PROMPT) {
        assert_int_equal(event->position, log->prompt.count + 1);
        assert_int_equal(log->finished_count, 0);
        record_token(&log->prompt, event, log->vocabulary);
    } else if (event->kind == KEEL_EVENT_TOKEN || event->kind == KEEL_EVENT_RESUMED) {
        assert_int_equal(log->prompt.count, log->scores_prompt ? log->prompt_count - 1 : 0);
        assert_int_equal(event->position, log->prompt_count + choice->count);
        record_token(choice, event, log->vocabulary);
    } else {
        record_finish(choice, event);
        log->cached_tokens = event->cached_tokens;
        log->finished_count++;
    }
}

bool read_events(transcript *log) {
    for (const keel_event *event; (event = keel_request_poll(log->request));) {
        record_event(log, event);
    }
    return log->finished_count == log->choice_count;
}

void finish(keel_engine *engine, transcript *log) {
    if (engine->has_thread) {
        for (const keel_event *event; (event = keel_request_wait(log->request));) {
            record_event(log, event);
        }
    } else {
        while (!read_events(log) && turn(engine)) continue;
    }
    assert_true(read_events(log));
}

transcript run(keel_engine *engine, const keel_request_options *options) {
    transcript log = submit(engine, options);
    finish(engine, &log);
    release_request(&log);
    return log;
}

transcript run_solo(keel_model *model, const keel_request_options *options) {
    keel_engine *engine =
        open_engine(model, (keel_options){.max_num_seqs = 1, .disable_prefix_caching = true});
    const transcript log = run(engine, options);
    keel_engine_destroy(engine);
    return log;
}

void release_request(transcript *log) {
    keel_request_release(log->request);
    log->request = NULL;
}

static void free_stream(token_stream *stream) {
    for (int32_t i = 0; i < stream->count; i++) free(stream->tokens[i].logits);
    free(stream->tokens);
}

void free_transcript(transcript *log) {
    release_request(log);
    free_stream(&log->prompt);
    for (int32_t i = 0; i < log->choice_count; i++) free_stream(&log->choices[i]);
    free(log->choices);
}

void expect_same_record(const token_record *actual, const token_record *expected,
                        int32_t vocabulary) {
    assert_int_equal(actual->position, expected->position);
    assert_int_equal(actual->logits != NULL, expected->logits != NULL);
    if (actual->logits) assert_same_floats(actual->logits, expected->logits, (size_t)vocabulary);
    assert_int_equal(actual->logits_hash, expected->logits_hash);
    assert_int_equal(actual->token, expected->token);
    assert_same_floats(&actual->logprob, &expected->logprob, 1);
    assert_int_equal(actual->top_count, expected->top_count);
    for (int32_t i = 0; i < actual->top_count; i++) {
        assert_int_equal(actual->top[i].token, expected->top[i].token);
        assert_same_floats(&actual->top[i].logprob, &expected->top[i].logprob, 1);
    }
}

static void expect_same_start(const token_stream *actual, const token_stream *expected,
                              int32_t vocabulary) {
    assert_in_range(actual->count, 0, expected->count);
    for (int32_t i = 0; i < actual->count; i++) {
        expect_same_record(&actual->tokens[i], &expected->tokens[i], vocabulary);
    }
}

void expect_same_transcript(const transcript *actual, const transcript *expected) {
    assert_int_equal(actual->choice_count, expected->choice_count);
    expect_same_start(&actual->prompt, &expected->prompt, actual->vocabulary);
    for (int32_t i = 0; i < actual->choice_count; i++) {
        const token_stream *choice = &actual->choices[i], *wanted = &expected->choices[i];
        if (choice->error.status) fail_msg("choice %d failed: %s", i, choice->error.message);
        expect_same_start(choice, wanted, actual->vocabulary);
        if (choice->finish_reason == KEEL_FINISH_CANCELLED) continue;
        assert_int_equal(actual->prompt.count, expected->prompt.count);
        assert_int_equal(choice->count, wanted->count);
        assert_int_equal(choice->finish_reason, wanted->finish_reason);
        assert_int_equal(choice->stop_token, wanted->stop_token);
        assert_string_equal(choice->text, wanted->text);
    }
}

void expect_same_as_solo(const transcript *actual, keel_model *model,
                         const keel_request_options *options) {
    transcript solo = run_solo(model, options);
    expect_same_transcript(actual, &solo);
    free_transcript(&solo);
}
