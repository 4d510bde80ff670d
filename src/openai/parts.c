#include "openai/parts.h"

#include <inttypes.h>
#include <stdio.h>

static reply_part *last_part(const reply_parts *parts) {
    return part_count(parts) ? part_at(parts, part_count(parts) - 1) : NULL;
}

static reply_part *add_part(reply_parts *parts, part_kind kind) {
    buffer_append(&parts->list, &(reply_part){.kind = kind}, sizeof(reply_part));
    return parts->list.failed ? NULL : last_part(parts);
}

static void name_call(reply_parts *parts, reply_part *call, const keel_reply_piece *piece) {
    call->call_index = parts->call_count++;
    buffer_append(&call->name, piece->text, piece->length);
    snprintf(call->id, sizeof call->id, "call_%016" PRIx64, parts->id_seed + call->call_index);
}

static void take_piece(void *argument, const keel_reply_piece *piece) {
    reply_parts *parts = argument;
    if (parts->failed) return;
    const part_kind kind = piece->kind == KEEL_PIECE_REASONING ? PART_REASONING
                           : piece->kind == KEEL_PIECE_CONTENT ? PART_CONTENT
                                                               : PART_CALL;
    reply_part *part = last_part(parts);
    if (!part || part->kind != kind || piece->kind == KEEL_PIECE_CALL) part = add_part(parts, kind);
    if (!part) {
        parts->failed = true;
        return;
    }
    if (piece->kind == KEEL_PIECE_CALL) {
        name_call(parts, part, piece);
    } else {
        buffer_append(&part->text, piece->text, piece->length);
        parts->unsent_bytes += piece->length;
    }
    part->complete = piece->kind == KEEL_PIECE_CALL_END;
    parts->failed = part->text.failed || part->name.failed;
}

bool parts_begin(reply_parts *parts, const keel_reply_format *format, uint64_t id_seed) {
    parts->id_seed = id_seed;
    return keel_reply_parser_create(format, take_piece, parts, &parts->parser, NULL) == KEEL_OK;
}

bool parts_record(reply_parts *parts, const keel_event *event) {
    if (keel_reply_parser_push(parts->parser, event->text, event->text_length, NULL)) return false;
    if (event->kind == KEEL_EVENT_FINISH) {
        const bool cut = event->finish_reason != KEEL_FINISH_STOP || event->stop_string;
        if (keel_reply_parser_finish(parts->parser, cut, NULL)) return false;
    } else {
        const reply_part *part = last_part(parts);
        parts->reasoning_tokens += part && part->kind == PART_REASONING;
    }
    return !parts->failed;
}

void parts_free(reply_parts *parts) {
    keel_reply_parser_destroy(parts->parser);
    for (size_t i = 0; i < part_count(parts); i++) {
        buffer_free(&part_at(parts, i)->text);
        buffer_free(&part_at(parts, i)->name);
    }
    buffer_free(&parts->list);
}

bool parts_end_in_calls(const reply_parts *parts) {
    const reply_part *part = last_part(parts);
    return parts->call_count && (part->kind != PART_CALL || part->complete);
}

void write_unsent_text(buffer *out, const reply_part *part) {
    buffer_string(out, part->text.data ? part->text.data + part->sent : "",
                  part->text.length - part->sent);
}

void mark_sent(reply_parts *parts, reply_part *part) {
    parts->unsent_bytes -= part->text.length - part->sent;
    part->sent = part->text.length;
    part->announced = true;
}
