#include "cli/bench_stream.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "terminal/progress.h"

/* The server's vocabulary is unknown, but every model has these ids. In byte-level and
 * byte-fallback vocabularies they are mostly ASCII characters. */
enum { FIRST_PROMPT_ID = 40, PROMPT_IDS = 50 };

/* Asking for token ids makes a server send even the tokens that have no text. */
static void write_request(buffer *out, const char *model, bench_shape shape, uint64_t *random) {
    buffer_text(out, "{");
    buffer_member(out, "model", model);
    buffer_text(out, ",\"prompt\":[");
    for (int32_t i = 0; i < shape.input_length && !out->failed; i++) {
        int32_t id = FIRST_PROMPT_ID + random_below(random, PROMPT_IDS);
        buffer_ids(out, &id, 1);
    }
    buffer_format(out,
                  "],\"max_tokens\":%d,\"temperature\":0,\"ignore_eos\":true,\"stream\":true,"
                  "\"stream_options\":{\"include_usage\":true},\"return_token_ids\":true}",
                  shape.output_length);
}

static void note_token(bench_stream *stream, double time) {
    buffer_append(&stream->token_times, &time, sizeof time);
}

/* Keeps a count within bounds, so that no sum of them overflows. */
static long long count_in(const json_t *object, const char *name) {
    json_int_t count = json_integer_value(json_object_get(object, name));
    return count >= 0 && count <= INT32_MAX ? count : 0;
}

static void read_chunk(bench_stream *stream, const json_t *chunk, double now) {
    const json_t *choice = json_array_get(json_object_get(chunk, "choices"), 0);
    bool finishes = json_is_string(json_object_get(choice, "finish_reason"));
    if (finishes && !json_string_length(json_object_get(choice, "text"))) {
        stream->bare_finish = now;
    } else if (choice && !stream->finished) {
        note_token(stream, now);
    }
    stream->finished |= finishes;

    const json_t *usage = json_object_get(chunk, "usage");
    if (!json_is_object(usage)) return;
    stream->has_usage = true;
    stream->usage = (token_counts){
        .input = count_in(usage, "prompt_tokens"),
        .output = count_in(usage, "completion_tokens"),
        .cached = count_in(json_object_get(usage, "prompt_tokens_details"), "cached_tokens"),
    };
}

/* Parsing every chunk would be most of this program's work. No generated text can spell these keys,
 * since its quotes are escaped. */
static bool is_plain_token(const char *data) {
    return strstr(data, "\"finish_reason\":null") && !strstr(data, "\"completion_tokens\"") &&
           !strstr(data, "\"error\"");
}

/* Other lines of an event stream are blank, comments, or fields that OpenAI does not use. */
static void read_line(bench_stream *stream, const char *line, double now) {
    if (strncmp(line, "data:", strlen("data:")) != 0) return;
    const char *data = line + strlen("data:");
    data += strspn(data, " ");
    if (strcmp(data, "[DONE]") == 0) return;
    if (!stream->finished && is_plain_token(data)) {
        note_token(stream, now);
        return;
    }
    json_t *chunk = json_loads(data, JSON_ALLOW_NUL, NULL);
    const json_t *error = json_object_get(chunk, "error");
    if (!chunk) {
        exchange_fail(&stream->http, "a chunk is not JSON: %s", data);
    } else if (error && !json_is_null(error)) {
        exchange_fail(&stream->http, "an error in the stream: %s", data);
    } else {
        read_chunk(stream, chunk, now);
    }
    json_decref(chunk);
}

static void read_whole_lines(exchange *http) {
    bench_stream *stream = (bench_stream *)http;
    const double now = seconds_now();
    char *line = http->received.data, *end = line + http->received.length;
    char *unread = line + stream->partial_line;
    for (char *stop; (stop = memchr(unread, '\n', (size_t)(end - unread)));) {
        line[strcspn(line, "\r\n")] = '\0';
        read_line(stream, line, now);
        unread = line = stop + 1;
    }
    http->received.length = stream->partial_line = (size_t)(end - line);
    if (line != http->received.data) memmove(http->received.data, line, http->received.length);
}

bench_stream *bench_stream_start(bench_client *client, const char *model, bench_shape shape,
                                 uint64_t *random) {
    bench_stream *stream = calloc(1, sizeof *stream);
    if (!stream) return NULL;
    stream->http.on_data = read_whole_lines;
    write_request(&stream->http.body, model, shape, random);
    if (bench_client_start(client, "/completions", &stream->http)) return stream;
    bench_stream_free(stream);
    return NULL;
}

bool bench_stream_end(bench_stream *stream) {
    /* Some servers finish in a chunk of its own, and others along with a token that has no text. */
    long long chunks = (long long)(stream->token_times.length / sizeof(double));
    if (stream->bare_finish > 0 && chunks < stream->usage.output) {
        note_token(stream, stream->bare_finish);
    }
    exchange *http = &stream->http;
    if (stream->token_times.failed) exchange_fail(http, "out of memory");
    if (!stream->finished) exchange_fail(http, "the reply is not a stream with a finish_reason");
    if (!stream->has_usage) exchange_fail(http, "the stream has no usage to count tokens from");
    if (!stream->usage.output) exchange_fail(http, "the reply has no tokens");
    return !http->failure[0];
}

void bench_stream_free(bench_stream *stream) {
    exchange_free(&stream->http);
    buffer_free(&stream->token_times);
    free(stream);
}
