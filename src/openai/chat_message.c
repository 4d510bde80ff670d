/* The `message` or `delta` of a chat completion's choice. */
#include "openai/reply.h"

static bool has_unsent(const reply_part *part) {
    return part->sent < part->text.length || !part->announced;
}

/* Writes the unsent text of all parts of a kind as one string. Without any it writes `otherwise`,
 * unless that is NULL. */
static void write_joined(buffer *out, const reply_parts *parts, part_kind kind, const char *key,
                         const char *otherwise) {
    buffer joined = {0};
    for (size_t i = parts->first_unclosed; i < part_count(parts); i++) {
        const reply_part *part = part_at(parts, i);
        if (part->kind == kind)
            buffer_append(&joined, part->text.data + part->sent, part->text.length - part->sent);
    }
    out->failed |= joined.failed;
    if (joined.length || otherwise) buffer_key(out, key);
    if (joined.length) {
        buffer_string(out, joined.data, joined.length);
    } else if (otherwise) {
        buffer_text(out, otherwise);
    }
    buffer_free(&joined);
}

static void write_call(buffer *out, const reply_part *call, bool chunk) {
    buffer_comma(out);
    buffer_text(out, "{");
    if (chunk) buffer_format(out, "\"index\":%zu", call->call_index);
    if (!call->announced) {
        buffer_member(out, "id", call->id);
        buffer_member(out, "type", "function");
    }
    buffer_key(out, "function");
    buffer_text(out, "{");
    if (!call->announced) buffer_member(out, "name", call->name.data);
    buffer_key(out, "arguments");
    write_unsent_text(out, call);
    buffer_text(out, "}}");
}

static void write_calls(buffer *out, const reply_parts *parts, bool chunk) {
    bool any = false;
    for (size_t i = parts->first_unclosed; i < part_count(parts); i++) {
        const reply_part *part = part_at(parts, i);
        if (part->kind != PART_CALL || !has_unsent(part)) continue;
        if (!any) buffer_text(out, ",\"tool_calls\":[");
        write_call(out, part, chunk);
        any = true;
    }
    if (any) buffer_text(out, "]");
}

void write_chat_message(buffer *out, const reply_choice *choice, bool chunk) {
    const reply_parts *parts = &choice->parts;
    const bool has_only_content =
        !parts->call_count && !(part_count(parts) && part_at(parts, 0)->kind == PART_REASONING);
    buffer_key(out, chunk ? "delta" : "message");
    buffer_text(out, choice->opened ? "{" : "{\"role\":\"assistant\"");
    write_joined(out, parts, PART_REASONING, "reasoning_content", NULL);
    write_joined(out, parts, PART_CONTENT, "content", chunk || has_only_content ? "\"\"" : "null");
    write_calls(out, parts, chunk);
    buffer_text(out, "}");
}

void mark_chat_message_sent(reply_parts *parts) {
    for (size_t i = parts->first_unclosed; i < part_count(parts); i++) {
        mark_sent(parts, part_at(parts, i));
        parts->first_unclosed = i;
    }
}
