/* Calls on a real engine, driven as a server drives them. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "openai/openai.h"
#include "support/testing.h"
#include "support/tiny_model.h"

enum { VOCABULARY = 259, NAN_TOKEN = 256 };

typedef struct fixture {
    kl_path folder;
    openai_service service;
    sem_t news;
} fixture;

static void write_file(const kl_path *folder, const char *name, const char *text) {
    FILE *file = fopen(kl_path_join(folder->text, name).text, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

/* One token for each byte, so random output is full of whole, cut and invalid characters. */
static void write_byte_tokenizer(const kl_path *folder) {
    buffer text = {0};
    buffer_text(&text, "{\"added_tokens\":[],\"decoder\":{\"type\":\"Sequence\",\"decoders\":["
                       "{\"type\":\"Replace\",\"pattern\":{\"String\":\"▁\"},\"content\":\" \"},"
                       "{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"}]},\"model\":{"
                       "\"type\":\"BPE\",\"byte_fallback\":true,\"merges\":[],\"vocab\":{");
    for (int i = 0; i < 256; i++) buffer_format(&text, "%s\"<0x%02X>\":%d", i ? "," : "", i, i);
    buffer_text(&text, "}}}");
    write_file(folder, "tokenizer.json", text.data);
    write_file(folder, "chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
    buffer_free(&text);
}

static int set_up(void **state) {
    fixture *f = *state = test_allocate(1, sizeof *f);
    tiny_model shape = tiny_model_default();
    shape.vocabulary = VOCABULARY;
    shape.tied = false;
    shape.nan_token = NAN_TOKEN;
    f->folder = tiny_model_write(&shape);
    write_byte_tokenizer(&f->folder);
    f->service = (openai_service){.model_name = "tiny", .defaults = OPENAI_NO_DEFAULTS};
    keel_options options = {
        .size = sizeof options, .device = "cpu", .threads = 1, .disable_prefix_caching = true};
    keel_error error;
    assert_ok(keel_model_open(f->folder.text, &f->service.model, &error));
    assert_ok(keel_engine_create(f->service.model, &options, &f->service.engine, &error));
    return sem_init(&f->news, 0, 0);
}

static int tear_down(void **state) {
    fixture *f = *state;
    keel_engine_destroy(f->service.engine);
    keel_model_close(f->service.model);
    tiny_model_remove(&f->folder);
    sem_destroy(&f->news);
    free(f);
    return 0;
}

/* ---- Driving a call ---- */

static void post(void *semaphore) {
    sem_post(semaphore);
}

/* Submits the members of a body, in which ' stands for ". NULL if they are refused. */
static openai_call *start(fixture *f, const char *members, openai_error *error) {
    buffer text = {0};
    buffer_format(&text, "{\"logit_bias\":{\"%d\":-100},%s}", NAN_TOKEN, members);
    for (char *c = text.data; (c = strchr(c, '\''));) *c = '"';
    json_t *body = openai_parse_json(text.data, text.length, error);
    assert_non_null(body);
    openai_route route = json_object_get(body, "messages") ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    openai_call *call = openai_call_create(&f->service, route, body, error);
    json_decref(body);
    buffer_free(&text);
    if (call && openai_call_submit(call, post, &f->news, error)) return call;
    openai_call_destroy(call);
    return NULL;
}

static openai_call *start_valid(fixture *f, const char *members) {
    openai_error error;
    openai_call *call = start(f, members, &error);
    if (!call) fail_msg("%s: %s", members, error.message);
    return call;
}

static json_t *take_json(buffer *text) {
    /* Jansson takes no NUL in a key, so U+0100 stands in for it. */
    for (char *nul = text->data; (nul = strstr(nul, "\\u0000"));) nul[3] = '1';
    json_t *value = json_loads(text->data, JSON_REJECT_DUPLICATES, NULL);
    if (!value) fail_msg("not JSON: %s", text->data);
    buffer_free(text);
    return value;
}

static json_t *whole_response(fixture *f, const char *members) {
    openai_call *call = start_valid(f, members);
    while (!openai_call_pump(call)) sem_wait(&f->news);
    assert_null(openai_call_error(call));
    buffer text = {0};
    openai_call_response(call, &text);
    openai_call_destroy(call);
    return take_json(&text);
}

static json_t *chunks_of(fixture *f, const char *members) {
    openai_call *call = start_valid(f, members);
    assert_true(openai_call_wants_stream(call));
    json_t *chunks = json_array();
    for (bool ended = false; !ended;) {
        sem_wait(&f->news);
        ended = openai_call_pump(call);
        for (buffer text = {0}; openai_call_next_chunk(call, &text);) {
            json_array_append_new(chunks, take_json(&text));
        }
    }
    openai_call_destroy(call);
    return chunks;
}

/* ---- Streams ---- */

/* Joins as a client does: strings and arrays grow, and a null gives way. */
static void accumulate(json_t *so_far, json_t *delta) {
    const char *key;
    json_t *value;
    json_object_foreach(delta, key, value) {
        const char *name = strcmp(key, "delta") == 0 ? "message" : key;
        json_t *old = given_field(so_far, name);
        if (!old) {
            json_object_set_new(so_far, name, json_deep_copy(value));
        } else if (json_is_object(old)) {
            accumulate(old, value);
        } else if (json_is_array(old)) {
            json_array_extend(old, value);
        } else if (json_is_string(old)) {
            json_object_set_new(so_far, name,
                                json_pack("s%+%", json_string_value(old), json_string_length(old),
                                          json_string_value(value), json_string_length(value)));
        }
    }
}

static void expect_same(const json_t *actual, const json_t *expected) {
    if (actual == expected || json_equal(actual, expected)) return;
    fail_msg("%s\nis not\n%s", json_dumps(actual, JSON_ENCODE_ANY),
             json_dumps(expected, JSON_ENCODE_ANY));
}

static void expect_same_member(const json_t *actual, const json_t *expected, const char *name) {
    expect_same(json_object_get(actual, name), json_object_get(expected, name));
}

static void expect_stream_equals_whole(fixture *f, const char *members) {
    buffer text = {0};
    buffer_format(&text, "%s,'seed':7,'stream':true,'stream_options':{'include_usage':true}",
                  members);
    json_t *whole = whole_response(f, text.data), *chunks = chunks_of(f, text.data);
    const json_t *expected = json_object_get(whole, "choices"), *first = json_array_get(chunks, 0);
    json_t *joined = json_array();
    for (size_t i = 0; i < json_array_size(expected); i++) {
        json_array_append_new(joined, json_object());
    }
    size_t last = json_array_size(chunks) - 1;
    for (size_t i = 0; i < last; i++) {
        const json_t *chunk = json_array_get(chunks, i);
        json_t *delta = json_array_get(json_object_get(chunk, "choices"), 0);
        json_t *choice =
            json_array_get(joined, (size_t)json_integer_value(json_object_get(delta, "index")));
        assert_null(given_field(choice, "finish_reason"));
        assert_true(json_is_null(json_object_get(chunk, "usage")));
        expect_same_member(chunk, first, "id");
        accumulate(choice, delta);
    }
    expect_same(joined, expected);
    expect_same_member(first, whole, "seed");
    expect_same_member(first, whole, "prompt_token_ids");
    expect_same_member(json_array_get(chunks, last), whole, "usage");
    assert_int_equal(json_array_size(json_object_get(json_array_get(chunks, last), "choices")), 0);
    json_decref(joined);
    json_decref(chunks);
    json_decref(whole);
    buffer_free(&text);
}

#define CHAT "'messages':[{'role':'user','content':'hé'}]"
#define EVERYTHING "'return_token_ids':true,'return_logits_hash':true,'n':3,'max_tokens':60"

static void streams_equal_whole_responses(void **state) {
    static const char *const requests[] = {
        "'prompt':'a','max_tokens':100",
        "'prompt':'a','max_tokens':0",
        "'prompt':['hé','x'],'echo':true,'logprobs':20," EVERYTHING,
        "'prompt':[[1],[195,169,255]],'echo':true,'logprobs':0,'max_tokens':0,'n':2",
        "'prompt':'a','stop':['a','b','c','d','ef','gh'],'stop_token_ids':[1,2,3]," EVERYTHING,
        CHAT ",'max_tokens':100,'cache_salt':'s','add_special_tokens':true",
        CHAT ",'logprobs':true,'top_logprobs':3,'chat_template_kwargs':{'a':1}," EVERYTHING,
    };
    for (size_t i = 0; i < sizeof requests / sizeof *requests; i++) {
        expect_stream_equals_whole(*state, requests[i]);
    }
}

static void usage_comes_only_when_asked_for(void **state) {
    json_t *plain = chunks_of(*state, CHAT ",'max_tokens':9,'stream':true");
    json_t *counted =
        chunks_of(*state, CHAT ",'max_tokens':9,'stream':true,'stream_options':"
                               "{'include_usage':true,'continuous_usage_stats':true}");
    for (size_t i = 0; i < json_array_size(plain); i++) {
        const json_t *chunk = json_array_get(plain, i);
        assert_null(json_object_get(chunk, "usage"));
        assert_string_equal(json_string_value(json_object_get(chunk, "object")),
                            "chat.completion.chunk");
    }
    for (size_t i = 0; i < json_array_size(counted); i++) {
        assert_non_null(given_field(json_array_get(counted, i), "usage"));
    }
    json_decref(plain);
    json_decref(counted);
}

static void a_failure_ends_the_stream_with_an_error(void **state) {
    json_t *chunks = chunks_of(*state, "'prompt':[[1],[1,256]],'stream':true");
    const json_t *last = json_array_get(chunks, json_array_size(chunks) - 1);
    const json_t *type = json_object_get(json_object_get(last, "error"), "type");
    assert_string_equal(json_string_value(type), "server_error");
    json_decref(chunks);
}

static void a_call_can_be_dropped_midway(void **state) {
    fixture *f = *state;
    openai_call *call = start_valid(f, CHAT ",'n':4,'ignore_eos':true,'logprobs':true");
    while (!openai_call_pump(call) && !openai_call_usage(call).completion_tokens)
        sem_wait(&f->news);
    openai_call_destroy(call);
    json_decref(whole_response(f, "'prompt':'a'"));
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(f->service.engine, &stats);
    assert_in_range(stats.running + stats.waiting, 0, 1);
}

/* ---- Refusals ---- */

static void refusals_name_their_field(void **state) {
    /* The field at fault is the first, and overrides a valid prompt. */
    static const char *const members[] = {
        "'prompt':null",
        "'prompt':''",
        "'prompt':['a',[999]]",
        "'prompt':['a',1]",
        "'prompt':[1.5]",
        "'prompt':{}",
        "'model':1",
        "'max_tokens':-1",
        "'max_tokens':1.5",
        "'n':0",
        "'n':129",
        "'temperature':-1",
        "'temperature':1e39",
        "'top_p':1.1",
        "'top_k':-2",
        "'min_p':true",
        "'presence_penalty':3",
        "'frequency_penalty':-3",
        "'logit_bias':[]",
        "'logit_bias':{'x':1}",
        "'logit_bias':{'1':101}",
        "'logit_bias':{'999':1}",
        "'stop':''",
        "'stop':['a',1]",
        "'stop':'a\\u0000'",
        "'stop_token_ids':1",
        "'stop_token_ids':[999]",
        "'logprobs':21",
        "'logprobs':true",
        "'top_logprobs':1",
        "'echo':1",
        "'seed':1.5",
        "'seed':1e16",
        "'seed':'1x'",
        "'seed':[1,2]",
        "'cache_salt':''",
        "'stream_options':1",
        "'best_of':2",
        "'min_tokens':1",
        "'maxTokens':1",
        "'messages':[]",
        "'mirostat':2",
        "'stream_options':{'include_usage':true}",
    };
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) {
        buffer text = {0};
        bool chat = strncmp(members[i], "'messages'", strlen("'messages'")) == 0;
        buffer_format(&text, "%s%s", chat ? "" : "'prompt':'a',", members[i]);
        openai_error error;
        if (start(*state, text.data, &error)) fail_msg("%s was accepted", members[i]);
        assert_int_equal(openai_error_http_status(&error), 400);
        assert_int_equal(strlen(error.param), strcspn(members[i] + 1, "'"));
        assert_memory_equal(error.param, members[i] + 1, strlen(error.param));
        buffer_free(&text);
    }
}

static void too_many_choices_are_refused(void **state) {
    buffer text = {0};
    buffer_format(&text, "'n':%d,'prompt':['a'", OPENAI_MAX_N);
    for (int i = 0; i < OPENAI_MAX_CHOICES / OPENAI_MAX_N; i++) buffer_text(&text, ",'a'");
    buffer_text(&text, "]");
    openai_error error;
    assert_null(start(*state, text.data, &error));
    assert_non_null(strstr(error.message, "choices"));
    buffer_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_equal_whole_responses),
        cmocka_unit_test(usage_comes_only_when_asked_for),
        cmocka_unit_test(a_failure_ends_the_stream_with_an_error),
        cmocka_unit_test(a_call_can_be_dropped_midway),
        cmocka_unit_test(refusals_name_their_field),
        cmocka_unit_test(too_many_choices_are_refused),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
