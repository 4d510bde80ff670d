#include "openai/typed_events.h"

void begin_event(buffer *out, const char *type) {
    buffer_format(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void end_event(buffer *out) {
    buffer_text(out, "}\n\n");
}

bool write_typed_events(buffer *out, openai_call *call, const typed_api *api) {
    const size_t start = out->length;
    reply_parts *parts = &call->choices[0].parts;
    if (call->stream_ended) return false;
    if (!call->stream_begun) api->begin_stream(out, call);
    call->stream_begun = true;
    for (; parts->first_unclosed < part_count(parts); parts->first_unclosed++) {
        const size_t index = parts->first_unclosed;
        reply_part *part = part_at(parts, index);
        if (!part->announced) api->open_part(out, call, index);
        if (part->sent < part->text.length) api->extend_part(out, call, index);
        mark_sent(parts, part);
        if (call->unfinished && index + 1 == part_count(parts)) break;
        api->close_part(out, call, index);
    }
    call->stream_ended = !call->unfinished;
    if (call->stream_ended) api->end_stream(out, call);
    return out->length > start;
}
