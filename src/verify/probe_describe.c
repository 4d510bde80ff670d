/* A judged probe record, in words. */
#include <string.h>

#include "verify/probe_verdict.h"

enum { LINE_WIDTH = 90, MOST_LISTED = 8 };

static void write_member(buffer *out, const char *before, const json_t *object, const char *key) {
    buffer_text(out, before);
    document_print(out, json_object_get(object, key));
}

/* Ends the line too. Lines after the first start with `indent`. */
static void write_wrapped(buffer *out, const char *start, const char *indent, const char *text) {
    size_t column = strlen(start);
    buffer_text(out, start);
    while (*text) {
        const size_t word = strcspn(text, " ");
        if (column + 1 + word > LINE_WIDTH) {
            buffer_format(out, "\n%s", indent);
            column = strlen(indent);
        } else {
            buffer_text(out, " ");
            column++;
        }
        buffer_append(out, text, word);
        column += word;
        text += word + (text[word] == ' ');
    }
    buffer_text(out, "\n");
}

static void write_setting(const probe_record *record, buffer *out) {
    const json_t *document = record->document;
    const json_int_t repeats = document_integer(document, "repeats");
    if (!record->logits) {
        buffer_format(out, "%s at %s\n", document_text(document, "model"),
                      document_text(document, "url"));
        buffer_format(out, "%lld requests at once, %lld tokens each, %lld repeat%s\n",
                      document_integer(document, "concurrency"),
                      document_integer(document, "max_tokens"), repeats, repeats == 1 ? "" : "s");
        return;
    }
    buffer_format(out, "%s on %s, graphs %s, %lld repeat%s\n", document_text(document, "engine"),
                  document_text(document, "device"),
                  json_is_true(json_object_get(document, "graphs")) ? "on" : "off", repeats,
                  repeats == 1 ? "" : "s");
    if (json_object_get(document, "notice")) {
        buffer_format(out, "%s\n", document_text(document, "notice"));
    }
    write_member(out, "lengths ", document, "lengths");
    write_member(out, ", last rows ", document, "last_rows");
    write_member(out, ", microbatches ", document, "microbatches");
    buffer_text(out, "\n");
}

static void write_gap(buffer *out, const json_t *object, const char *unit) {
    const json_t *gap = json_object_get(object, "logprob_gap");
    if (json_is_number(gap)) {
        buffer_format(out, "%.3g%s", json_number_value(gap), unit);
    } else {
        buffer_text(out, "invalid values");
    }
}

static void write_ways(const json_t *ways, buffer *out) {
    buffer_format(out, "\n%-12s%-14s%-12s%-12s%s\n", "first", "way", "result", "repeatable",
                  "logprob gap");
    for (size_t i = 0; i < json_array_size(ways); i++) {
        const json_t *way = json_array_get(ways, i);
        const json_t *repeatable = json_object_get(way, "repeatable");
        const char *answer = json_is_true(repeatable) ? "yes" : "no";
        buffer_format(out, "%-12s%-14s%-12s%-12s", document_text(way, "first"),
                      document_text(way, "way"), document_text(way, "result"),
                      json_is_null(repeatable) ? "-" : answer);
        write_gap(out, way, "");
        buffer_text(out, "\n");
    }
}

static void write_corrupt_sample(const json_t *samples, const json_t *sample, buffer *out) {
    const json_t *reference =
        json_array_get(samples, (size_t)document_integer(sample, "reference"));
    buffer_format(out, "%s, repeat %lld, prompt %lld: ", document_text(sample, "way"),
                  document_integer(sample, "repeat"), document_integer(sample, "prompt"));
    write_gap(out, sample, " nats");
    write_member(out, ", first token ", sample, "token");
    write_member(out, " (alone ", reference, "token");
    buffer_text(out, ")");
    if (json_object_get(sample, "mismatch"))
        buffer_format(out, ", and %s", document_text(sample, "mismatch"));
    if (json_is_integer(json_object_get(sample, "resembles"))) {
        write_member(out, ", like prompt ", sample, "resembles");
    }
    buffer_text(out, "\n");
}

static void write_corrupt_samples(const json_t *samples, buffer *out) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(samples); i++) {
        const json_t *sample = json_array_get(samples, i);
        if (strcmp(document_text(sample, "result"), probe_result_name(PROBE_CORRUPTION)) != 0) {
            continue;
        }
        if (!count) buffer_text(out, "\n");
        if (++count <= MOST_LISTED) write_corrupt_sample(samples, sample, out);
    }
    if (count > MOST_LISTED) buffer_format(out, "and %zu more\n", count - MOST_LISTED);
}

void probe_describe(const probe_record *record, buffer *out) {
    const json_t *document = record->document, *unseen = json_object_get(document, "unseen");
    write_setting(record, out);
    write_ways(json_object_get(document, "ways"), out);
    write_corrupt_samples(record->samples, out);
    char verdict[32];
    snprintf(verdict, sizeof verdict, "%s:", document_text(document, "verdict"));
    buffer_text(out, "\n");
    write_wrapped(out, verdict, "", document_text(document, "implication"));
    if (unseen) buffer_text(out, "\nOver HTTP the probe cannot see:\n");
    for (size_t i = 0; i < json_array_size(unseen); i++) {
        write_wrapped(out, "-", "  ", json_string_value(json_array_get(unseen, i)));
    }
}
