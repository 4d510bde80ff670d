/* The response of OpenAI's /v1/responses, whole or as events. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "openai/typed_events.h"

static const struct {
    const char *item_type, *id_prefix, *text_type, *event_prefix;
} KINDS[] = {
    [PART_REASONING] = {"reasoning", "rs", "reasoning_text", "reasoning_text"},
    [PART_CONTENT] = {"message", "msg", "output_text", "output_text"},
    [PART_CALL] = {"function_call", "fc", NULL, "function_call_arguments"},
};

static const reply_part *part_of(const openai_call *call, size_t index) {
    return part_at(&call->choices[0].parts, index);
}

static bool was_cut(const openai_call *call) {
    return call->choices[0].finish_reason == KEEL_FINISH_LENGTH;
}

static void write_item_id(buffer *out, const char *key, const openai_call *call, size_t index) {
    buffer_key(out, key);
    buffer_format(out, "\"%s%s%zu\"", KINDS[part_of(call, index)->kind].id_prefix,
                  strchr(call->id, '_'), index);
}

static void write_text(buffer *out, const char *key, const reply_part *part, bool whole) {
    buffer_key(out, key);
    buffer_string(out, part->text.data, whole ? part->text.length : 0);
}

static void write_content_part(buffer *out, const reply_part *part, bool whole) {
    buffer_text(out, "{");
    buffer_member(out, "type", KINDS[part->kind].text_type);
    write_text(out, "text", part, whole);
    buffer_text(out, part->kind == PART_CONTENT ? ",\"annotations\":[],\"logprobs\":[]}" : "}");
}

static void write_name(buffer *out, const openai_call *call, const reply_part *part) {
    const json_t *names = json_object_get(call->translation.namespaced, part->name.data);
    buffer_member(out, "name",
                  names ? json_string_value(json_array_get(names, 1)) : part->name.data);
    if (names) buffer_member(out, "namespace", json_string_value(json_array_get(names, 0)));
}

static void write_item(buffer *out, const openai_call *call, size_t index, bool whole) {
    const reply_part *part = part_of(call, index);
    const bool is_last = index + 1 == part_count(&call->choices[0].parts);
    const bool cut = part->kind == PART_CALL ? !part->complete : is_last && was_cut(call);
    buffer_text(out, "{");
    buffer_member(out, "type", KINDS[part->kind].item_type);
    write_item_id(out, "id", call, index);
    buffer_member(out, "status", !whole ? "in_progress" : cut ? "incomplete" : "completed");
    if (part->kind == PART_CALL) {
        buffer_member(out, "call_id", part->id);
        write_name(out, call, part);
        write_text(out, "arguments", part, whole);
    } else {
        buffer_text(out, part->kind == PART_CONTENT ? ",\"role\":\"assistant\",\"content\":["
                                                    : ",\"summary\":[],\"content\":[");
        if (whole) write_content_part(out, part, true);
        buffer_text(out, "]");
    }
    buffer_text(out, "}");
}

static void write_usage(buffer *out, const openai_call *call) {
    const openai_usage usage = openai_call_usage(call);
    buffer_format(out,
                  ",\"usage\":{\"input_tokens\":%zu,\"input_tokens_details\":{\"cached_tokens\":%"
                  "zu,\"cache_write_tokens\":0},"
                  "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%zu},"
                  "\"total_tokens\":%zu}",
                  usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens,
                  call->choices[0].parts.reasoning_tokens,
                  usage.prompt_tokens + usage.completion_tokens);
}

static void write_response(buffer *out, const openai_call *call, bool ended) {
    const bool cut = ended && was_cut(call);
    buffer_text(out, "{");
    buffer_member(out, "id", call->id);
    buffer_format(
        out, ",\"object\":\"response\",\"created_at\":%" PRId64 ",\"error\":null,\"store\":false",
        call->created);
    write_provenance(out, call, true);
    buffer_member(out, "status", !ended ? "in_progress" : cut ? "incomplete" : "completed");
    buffer_format(out, ",\"incomplete_details\":%s",
                  cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    buffer_append(out, call->translation.echoed.data, call->translation.echoed.length);
    buffer_text(out, ",\"output\":[");
    for (size_t i = 0; ended && i < part_count(&call->choices[0].parts); i++) {
        buffer_comma(out);
        write_item(out, call, i, true);
    }
    buffer_text(out, "]");
    if (ended) write_usage(out, call);
    buffer_text(out, "}");
}

static void write_whole(buffer *out, const openai_call *call) {
    write_response(out, call, true);
}

/* ---- Events ---- */

/* The type is "response.<subject><verb>". */
static void begin_numbered(buffer *out, openai_call *call, const char *subject, const char *verb) {
    char type[64];
    snprintf(type, sizeof type, "response.%s%s", subject, verb);
    begin_event(out, type);
    buffer_format(out, ",\"sequence_number\":%zu", call->event_count++);
}

static void write_response_event(buffer *out, openai_call *call, const char *name, bool ended) {
    begin_numbered(out, call, name, "");
    buffer_key(out, "response");
    write_response(out, call, ended);
    end_event(out);
}

static void write_item_event(buffer *out, openai_call *call, size_t index, bool whole) {
    begin_numbered(out, call, "output_item", whole ? ".done" : ".added");
    buffer_format(out, ",\"output_index\":%zu,\"item\":", index);
    write_item(out, call, index, whole);
    end_event(out);
}

static void begin_within_item(buffer *out, openai_call *call, size_t index, const char *subject,
                              const char *verb) {
    begin_numbered(out, call, subject, verb);
    write_item_id(out, "item_id", call, index);
    buffer_format(out, ",\"output_index\":%zu%s", index,
                  part_of(call, index)->kind == PART_CALL ? "" : ",\"content_index\":0");
}

static void write_content_event(buffer *out, openai_call *call, size_t index, bool whole) {
    if (part_of(call, index)->kind == PART_CALL) return;
    begin_within_item(out, call, index, "content_part", whole ? ".done" : ".added");
    buffer_key(out, "part");
    write_content_part(out, part_of(call, index), whole);
    end_event(out);
}

static void end_text_event(buffer *out, const reply_part *part) {
    if (part->kind == PART_CONTENT) buffer_text(out, ",\"logprobs\":[]");
    end_event(out);
}

static void begin_stream(buffer *out, openai_call *call) {
    write_response_event(out, call, "created", false);
    write_response_event(out, call, "in_progress", false);
}

static void open_part(buffer *out, openai_call *call, size_t index) {
    write_item_event(out, call, index, false);
    write_content_event(out, call, index, false);
}

static void extend_part(buffer *out, openai_call *call, size_t index) {
    const reply_part *part = part_of(call, index);
    begin_within_item(out, call, index, KINDS[part->kind].event_prefix, ".delta");
    buffer_key(out, "delta");
    write_unsent_text(out, part);
    end_text_event(out, part);
}

static void close_part(buffer *out, openai_call *call, size_t index) {
    const reply_part *part = part_of(call, index);
    begin_within_item(out, call, index, KINDS[part->kind].event_prefix, ".done");
    if (part->kind == PART_CALL) write_name(out, call, part);
    write_text(out, part->kind == PART_CALL ? "arguments" : "text", part, true);
    end_text_event(out, part);
    write_content_event(out, call, index, true);
    write_item_event(out, call, index, true);
}

static void end_stream(buffer *out, openai_call *call) {
    write_response_event(out, call, was_cut(call) ? "incomplete" : "completed", true);
}

void write_responses_failure(buffer *out, const openai_call *call, const openai_error *error) {
    begin_event(out, "response.failed");
    buffer_format(out,
                  ",\"sequence_number\":%zu,\"response\":{\"object\":\"response\",\"status\":"
                  "\"failed\",\"output\":[],\"created_at\":%" PRId64,
                  (size_t)call->event_count, call->created);
    buffer_member(out, "id", call->id);
    write_provenance(out, call, true);
    buffer_append(out, call->translation.echoed.data, call->translation.echoed.length);
    buffer_text(out, ",\"error\":{\"code\":\"server_error\"");
    buffer_member(out, "message", error->message);
    buffer_text(out, "}}");
    end_event(out);
}

const typed_api responses_api = {write_whole, begin_stream, open_part,
                                 extend_part, close_part,   end_stream};
