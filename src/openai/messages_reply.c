/* The response of Anthropic's /v1/messages, whole or as events. */
#include "openai/typed_events.h"
#include "json/json.h"

static const struct {
    const char *type, *key, *delta_type, *delta_key;
} KINDS[] = {
    [PART_REASONING] = {"thinking", "thinking", "thinking_delta", "thinking"},
    [PART_CONTENT] = {"text", "text", "text_delta", "text"},
    [PART_CALL] = {"tool_use", "input", "input_json_delta", "partial_json"},
};

/* Arguments that were cut short are no object, so they go where a chat's history puts them. */
static void write_input(buffer *out, const reply_part *call) {
    json_error_t cause;
    json_t *parsed = kl_json_parse(call->text.data, call->text.length,
                                   JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &cause);
    out->failed |= !parsed && kl_json_lacked_memory(&cause);
    if (parsed) {
        buffer_append(out, call->text.data, call->text.length);
    } else {
        buffer_text(out, "{\"raw_arguments\":");
        buffer_string(out, call->text.data, call->text.length);
        buffer_text(out, "}");
    }
    json_decref(parsed);
}

static void write_block(buffer *out, const reply_part *part, bool whole) {
    buffer_text(out, "{");
    buffer_member(out, "type", KINDS[part->kind].type);
    if (part->kind == PART_REASONING) buffer_member(out, "signature", "");
    if (part->kind == PART_CALL) {
        buffer_member(out, "id", part->id);
        buffer_member(out, "name", part->name.data);
    }
    buffer_key(out, KINDS[part->kind].key);
    if (part->kind != PART_CALL) {
        buffer_string(out, part->text.data, whole ? part->text.length : 0);
    } else if (whole) {
        write_input(out, part);
    } else {
        buffer_text(out, "{}");
    }
    buffer_text(out, "}");
}

static void write_stop(buffer *out, const reply_choice *choice, bool ended) {
    const char *reason = choice->finish_reason == KEEL_FINISH_LENGTH ? "max_tokens"
                         : choice->stop_string                       ? "stop_sequence"
                         : parts_end_in_calls(&choice->parts)        ? "tool_use"
                                                                     : "end_turn";
    buffer_member(out, "stop_reason", ended ? reason : NULL);
    buffer_member(out, "stop_sequence", ended ? choice->stop_string : NULL);
}

/* Anthropic's input_tokens leaves out those that came from the cache. */
static void write_usage(buffer *out, const openai_call *call, bool ended) {
    const openai_usage usage = openai_call_usage(call);
    const size_t cached = ended ? usage.cached_tokens : 0;
    buffer_format(out,
                  ",\"usage\":{\"input_tokens\":%zu,\"cache_read_input_tokens\":%zu,\"cache_"
                  "creation_input_tokens\":0,\"output_tokens\":%zu}",
                  usage.prompt_tokens - cached, cached, ended ? usage.completion_tokens : 0);
}

static void write_message(buffer *out, const openai_call *call, bool ended) {
    const reply_parts *parts = &call->choices[0].parts;
    buffer_text(out, "{\"type\":\"message\",\"role\":\"assistant\"");
    buffer_member(out, "id", call->id);
    write_provenance(out, call, true);
    buffer_text(out, ",\"content\":[");
    for (size_t i = 0; ended && i < part_count(parts); i++) {
        buffer_comma(out);
        write_block(out, part_at(parts, i), true);
    }
    buffer_text(out, "]");
    write_stop(out, &call->choices[0], ended);
    write_usage(out, call, ended);
    buffer_text(out, "}");
}

static void write_whole(buffer *out, const openai_call *call) {
    write_message(out, call, true);
}

/* ---- Events ---- */

static void begin_stream(buffer *out, openai_call *call) {
    begin_event(out, "message_start");
    buffer_key(out, "message");
    write_message(out, call, false);
    end_event(out);
}

static void open_part(buffer *out, openai_call *call, size_t index) {
    begin_event(out, "content_block_start");
    buffer_format(out, ",\"index\":%zu,\"content_block\":", index);
    write_block(out, part_at(&call->choices[0].parts, index), false);
    end_event(out);
}

static void extend_part(buffer *out, openai_call *call, size_t index) {
    const reply_part *part = part_at(&call->choices[0].parts, index);
    begin_event(out, "content_block_delta");
    buffer_format(out, ",\"index\":%zu,\"delta\":{\"type\":\"%s\"", index,
                  KINDS[part->kind].delta_type);
    buffer_key(out, KINDS[part->kind].delta_key);
    write_unsent_text(out, part);
    buffer_text(out, "}");
    end_event(out);
}

static void close_part(buffer *out, openai_call *call, size_t index) {
    (void)call;
    begin_event(out, "content_block_stop");
    buffer_format(out, ",\"index\":%zu", index);
    end_event(out);
}

static void end_stream(buffer *out, openai_call *call) {
    begin_event(out, "message_delta");
    buffer_text(out, ",\"delta\":{");
    write_stop(out, &call->choices[0], true);
    buffer_text(out, "}");
    write_usage(out, call, true);
    end_event(out);
    begin_event(out, "message_stop");
    end_event(out);
}

const typed_api messages_api = {write_whole, begin_stream, open_part,
                                extend_part, close_part,   end_stream};
