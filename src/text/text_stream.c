#include "text/text_stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/parts.h"
#include "text/utf8.h"

/* A Knuth-Morris-Pratt search for one stop string, which sees each byte of text once. */
typedef struct stop_search {
    const char *text;
    size_t length;
    size_t matched;   /* how much of the stop string the text ends with */
    size_t *fallback; /* [length + 1] what is left of a match of each length when it breaks */
} stop_search;

struct kl_text_stream {
    const keel_tokenizer *tokenizer;
    kl_decoding decoding;
    kl_utf8_mender mender;
    stop_search *stops;
    size_t stop_count;
    bool stopped, keeps_markers;
    kl_thinking thinking;
    size_t marker_matched; /* of the marker that would start or end the thought */
    int framing;           /* line breaks that may still belong to the thought's end */
    char *token_bytes;     /* room for the longest token */
    size_t most_per_token;
    char *text; /* [capacity] the bytes from `sent` to `length` are held back */
    size_t sent, length, capacity;
};

static size_t extend_match(const stop_search *stop, size_t matched, char byte) {
    while (matched > 0 && stop->text[matched] != byte) matched = stop->fallback[matched];
    return stop->text[matched] == byte ? matched + 1 : 0;
}

static bool prepare_search(stop_search *stop, const char *text) {
    *stop = (stop_search){.text = text, .length = strlen(text)};
    stop->fallback = calloc(stop->length + 1, sizeof *stop->fallback);
    if (!stop->fallback) return false;
    for (size_t i = 1; i < stop->length; i++)
        stop->fallback[i + 1] = extend_match(stop, stop->fallback[i], text[i]);
    return true;
}

static bool allocate(kl_text_stream *stream, const kl_text_stream_options *options) {
    stream->stops = calloc(options->stop_count + 1, sizeof *stream->stops);
    if (!stream->stops) return false;
    size_t longest_stop = 0;
    for (size_t i = 0; i < options->stop_count; i++) {
        if (!prepare_search(&stream->stops[i], options->stops[i])) return false;
        stream->stop_count++;
        longest_stop = KL_MAX(longest_stop, stream->stops[i].length);
    }
    const size_t longest_token = stream->tokenizer ? stream->tokenizer->decoder.longest : 0;
    stream->most_per_token = KL_UTF8_MENDED_SIZE(longest_token);
    /* Twice what can be held back, so that moving it to the front costs constant time a byte. */
    stream->capacity = 2 * longest_stop + stream->most_per_token;
    stream->token_bytes = malloc(longest_token + 1);
    stream->text = malloc(stream->capacity);
    return stream->token_bytes && stream->text;
}

static size_t decode(kl_text_stream *stream, int32_t token) {
    if (!stream->tokenizer) return 0;
    size_t length = 0;
    const char *bytes = stream->keeps_markers
                            ? keel_tokenizer_token_bytes(stream->tokenizer, token, &length)
                            : NULL;
    const bool skips = stream->decoding.skip_control;
    stream->decoding.skip_control = skips && !(bytes && kl_is_reply_marker(bytes, length));
    length =
        kl_decode_token(&stream->tokenizer->decoder, &stream->decoding, token, stream->token_bytes);
    stream->decoding.skip_control = skips;
    return length;
}

keel_status kl_text_stream_create(const kl_text_stream_options *options, kl_text_stream **stream,
                                  keel_error *error) {
    *stream = NULL;
    kl_text_stream *created = calloc(1, sizeof *created);
    if (!created) return KL_FAIL_MEMORY(error);
    created->tokenizer = options->tokenizer;
    created->decoding.skip_control = !options->keep_special_tokens;
    created->keeps_markers = options->keep_markers;
    created->thinking = options->thinking;
    if (!allocate(created, options)) {
        kl_text_stream_destroy(created);
        return KL_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < options->prompt_count && !created->decoding.started; i++)
        decode(created, options->prompt[i]);
    *stream = created;
    return KEEL_OK;
}

void kl_text_stream_destroy(kl_text_stream *stream) {
    if (!stream) return;
    for (size_t i = 0; i < stream->stop_count; i++) free(stream->stops[i].fallback);
    free(stream->stops);
    free(stream->token_bytes);
    free(stream->text);
    free(stream);
}

/* Where the text of one more token can be written. */
static char *make_room(kl_text_stream *stream) {
    if (stream->length + stream->most_per_token > stream->capacity) {
        stream->length -= stream->sent;
        memmove(stream->text, stream->text + stream->sent, stream->length);
        stream->sent = 0;
    }
    return stream->text + stream->length;
}

/* Follows the thought through the text from `from` on, and gives the first byte after it. Neither
 * marker repeats its first character, so a broken match can start again only at this byte. */
static size_t pass_thought(kl_text_stream *stream, size_t from) {
    for (size_t at = from; at < stream->length && stream->thinking != KL_THINKING_NONE; at++) {
        const bool is_open = stream->thinking == KL_THINKING_OPEN;
        const char *marker = is_open ? KL_THINK_CLOSE : KL_THINK_OPEN, byte = stream->text[at];
        if (byte == marker[stream->marker_matched]) {
            stream->marker_matched++;
        } else if (is_open) {
            stream->marker_matched = byte == marker[0];
        } else if (stream->marker_matched || !kl_is_white_space(byte)) {
            stream->thinking = KL_THINKING_NONE;
        }
        if (is_open || !marker[stream->marker_matched]) from = at + 1;
        if (marker[stream->marker_matched]) continue;
        stream->thinking = is_open ? KL_THINKING_NONE : KL_THINKING_OPEN;
        stream->marker_matched = 0;
        stream->framing = is_open ? KL_MOST_FRAMING : 0;
        for (size_t i = 0; i < stream->stop_count; i++) stream->stops[i].matched = 0;
    }
    while (stream->framing && from < stream->length) {
        const bool frames = stream->text[from] == '\n';
        stream->framing = frames ? stream->framing - 1 : 0;
        from += frames;
    }
    return from;
}

/* Searches the `added` bytes after `length`. Gives the stop string whose match starts first, the
 * shortest among equals, and in `*end` where the text that may be sent ends. */
static const stop_search *search_stops(kl_text_stream *stream, size_t added, size_t *end) {
    stream->length += added;
    const size_t from = pass_thought(stream, stream->length - added);
    const stop_search *found = NULL;
    size_t found_start = 0, held = 0;
    for (size_t i = 0; i < stream->stop_count; i++) {
        stop_search *stop = &stream->stops[i];
        size_t at = from;
        while (at < stream->length && stop->matched < stop->length)
            stop->matched = extend_match(stop, stop->matched, stream->text[at++]);
        held = KL_MAX(held, stop->matched);
        if (stop->matched < stop->length) continue;
        const size_t start = at - stop->length;
        if (found &&
            (start > found_start || (start == found_start && stop->length > found->length)))
            continue;
        found = stop;
        found_start = start;
    }
    *end = found ? found_start : stream->length - held;
    return found;
}

static kl_text_piece release(kl_text_stream *stream, size_t added, bool is_last) {
    size_t end;
    const stop_search *stop = search_stops(stream, added, &end);
    if (is_last && !stop) end = stream->length;
    const kl_text_piece piece = {stream->text + stream->sent, end - stream->sent,
                                 stop ? stop->text : NULL};
    stream->sent = end;
    stream->stopped = is_last || stop;
    return piece;
}

kl_text_piece kl_text_stream_push(kl_text_stream *stream, int32_t token) {
    if (stream->stopped) return (kl_text_piece){.text = ""};
    const size_t length = decode(stream, token);
    char *room = make_room(stream);
    return release(stream, kl_utf8_mend(&stream->mender, stream->token_bytes, length, room), false);
}

kl_text_piece kl_text_stream_finish(kl_text_stream *stream) {
    if (stream->stopped) return (kl_text_piece){.text = ""};
    return release(stream, kl_utf8_mend_finish(&stream->mender, make_room(stream)), true);
}
