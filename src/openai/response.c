/* Writes responses and chunks. A whole response is what the chunks would be if each choice had
 * only one, so the two cannot disagree. */
#include <inttypes.h>

#include "openai/typed_events.h"

static void write_ids(buffer *out, const char *name, const buffer *ids) {
    buffer_key(out, name);
    buffer_text(out, "[");
    buffer_ids(out, ids_in(ids), id_count(ids));
    buffer_text(out, "]");
}

static void write_seed(buffer *out, const request_prompt *prompt) {
    if (prompt->negative_seed) {
        buffer_format(out, "%" PRId64, (int64_t)prompt->seed);
    } else {
        buffer_format(out, "%" PRIu64, prompt->seed);
    }
}

static void write_seeds(buffer *out, const request *parsed) {
    buffer_key(out, "seed");
    if (parsed->one_seed) {
        write_seed(out, &parsed->prompts[0]);
        return;
    }
    buffer_text(out, "[");
    for (size_t i = 0; i < parsed->prompt_count; i++) {
        buffer_comma(out);
        write_seed(out, &parsed->prompts[i]);
    }
    buffer_text(out, "]");
}

void openai_write_fingerprint(buffer *out, const openai_service *service) {
    const keel_runtime_info *runtime = keel_engine_get_info(service->engine);
    buffer_format(out, ",\"system_fingerprint\":\"keel-%s-v%d-%016" PRIx64 "%s\"",
                  runtime->numerics, runtime->numerics_version, service->model_digest,
                  runtime->dequantized ? "-expanded" : "");
}

void write_provenance(buffer *out, const openai_call *call, bool seeds) {
    buffer_member(out, "model", call->service->model_name);
    openai_write_fingerprint(out, call->service);
    if (seeds) write_seeds(out, &call->request);
    if (openai_call_warning(call)) buffer_member(out, "warning", openai_call_warning(call));
}

/* Opens a response or a chunk. The first also says how to replay the call. */
static void write_head(buffer *out, const openai_call *call, bool chunk, bool first) {
    const request *parsed = &call->request;
    const char *chat_object = chunk ? "chat.completion.chunk" : "chat.completion";
    buffer_text(out, "{");
    buffer_member(out, "id", call->id);
    buffer_member(out, "object", parsed->route == OPENAI_CHAT ? chat_object : "text_completion");
    buffer_format(out, ",\"created\":%" PRId64, call->created);
    write_provenance(out, call, first);
    if (first && parsed->return_token_ids && parsed->route == OPENAI_CHAT) {
        write_ids(out, "prompt_token_ids", &parsed->prompts[0].ids);
    }
}

static void write_usage(buffer *out, const openai_call *call) {
    openai_usage usage = openai_call_usage(call);
    buffer_format(out,
                  ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,"
                  "\"total_tokens\":%zu,\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
                  usage.prompt_tokens, usage.completion_tokens,
                  usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens);
}

static void write_text(buffer *out, const request *parsed, const reply_choice *choice, bool chunk) {
    if (parsed->route == OPENAI_CHAT) {
        write_chat_message(out, choice, chunk);
        return;
    }
    buffer_key(out, "text");
    buffer_string(out, choice->text.data, choice->text.length);
}

static void write_ending(buffer *out, const request *parsed, const reply_choice *choice) {
    if (choice->finish_reason == KEEL_FINISH_NONE) {
        buffer_member(out, "finish_reason", NULL);
        return;
    }
    bool stopped = choice->finish_reason == KEEL_FINISH_STOP;
    buffer_member(out, "finish_reason",
                  !stopped                             ? "length"
                  : parts_end_in_calls(&choice->parts) ? "tool_calls"
                                                       : "stop");
    if (choice->stop_token >= 0) {
        buffer_format(out, ",\"stop_reason\":%d", choice->stop_token);
    } else {
        buffer_member(out, "stop_reason", choice->stop_string);
    }
    if (parsed->options.logits_hash) {
        buffer_format(out, ",\"logits_hash\":\"%016" PRIx64 "\"", choice->logits_hash);
    }
}

static void write_choice(buffer *out, const openai_call *call, size_t index, bool chunk) {
    const request *parsed = &call->request;
    const reply_choice *choice = &call->choices[index];
    const buffer nothing = {0};
    buffer_comma(out);
    buffer_format(out, "{\"index\":%zu",
                  parsed->choice_index < 0 ? index : (size_t)parsed->choice_index);
    write_text(out, parsed, choice, chunk);
    buffer_key(out, "logprobs");
    write_logprobs(out, parsed, choice->opened ? &nothing : &choice->prompt->scores,
                   &choice->scores);
    write_ending(out, parsed, choice);
    if (parsed->return_token_ids) {
        if (parsed->route == OPENAI_COMPLETIONS && !choice->opened) {
            write_ids(out, "prompt_token_ids", &choice->prompt->source->ids);
        }
        write_ids(out, "token_ids", &choice->ids);
    }
    buffer_text(out, "}");
}

/* NULL for the other routes. */
static const typed_api *typed_api_of(const openai_call *call) {
    return call->route == OPENAI_RESPONSES  ? &responses_api
           : call->route == OPENAI_MESSAGES ? &messages_api
                                            : NULL;
}

static void write_completion(buffer *out, const openai_call *call) {
    write_head(out, call, false, true);
    buffer_text(out, ",\"choices\":[");
    for (size_t i = 0; i < call->choice_count; i++) write_choice(out, call, i, false);
    buffer_text(out, "]");
    write_usage(out, call);
    buffer_text(out, "}");
}

void openai_call_response(const openai_call *call, buffer *out) {
    if (typed_api_of(call)) {
        typed_api_of(call)->write_whole(out, call);
    } else if (call->route == OPENAI_EMBEDDINGS) {
        write_embeddings(out, call);
    } else {
        write_completion(out, call);
    }
}

/* ---- Streams ---- */

static bool has_news(const reply_choice *choice) {
    if (!choice->heard || choice->closed) return false;
    return !choice->opened || choice->text.length || choice->parts.unsent_bytes ||
           choice->ids.length || choice->scores.length || choice->finish_reason != KEEL_FINISH_NONE;
}

static void write_choice_chunk(buffer *out, openai_call *call, size_t index) {
    write_head(out, call, true, !call->stream_begun);
    buffer_text(out, ",\"choices\":[");
    write_choice(out, call, index, true);
    buffer_text(out, "]");
    if (call->request.continuous_usage_stats) {
        write_usage(out, call);
    } else if (call->request.include_usage) {
        buffer_member(out, "usage", NULL);
    }
    buffer_text(out, "}");

    reply_mark_sent(&call->choices[index]);
    call->stream_begun = true;
}

bool openai_call_next_chunk(openai_call *call, buffer *out) {
    if (call->stream_ended) return false;
    if (call->failed) {
        openai_write_error(out, &call->error);
        call->stream_ended = true;
        return true;
    }
    for (size_t i = 0; i < call->choice_count; i++) {
        size_t index = call->next_to_stream++ % call->choice_count;
        if (!has_news(&call->choices[index])) continue;
        write_choice_chunk(out, call, index);
        return true;
    }
    if (call->unfinished) return false;
    call->stream_ended = true;
    if (!call->request.include_usage) return false;
    write_head(out, call, true, false);
    buffer_text(out, ",\"choices\":[]");
    write_usage(out, call);
    buffer_text(out, "}");
    return true;
}

bool openai_call_next_events(openai_call *call, buffer *out) {
    if (typed_api_of(call)) return write_typed_events(out, call, typed_api_of(call));
    const size_t start = out->length;
    buffer_text(out, "data: ");
    if (openai_call_next_chunk(call, out)) {
        buffer_text(out, "\n\n");
        return true;
    }
    out->length = start;
    if (!call->stream_ended || call->said_done) return false;
    buffer_text(out, "data: [DONE]\n\n");
    return call->said_done = true;
}

void openai_call_error_events(const openai_call *call, const openai_error *error, buffer *out) {
    if (call->route == OPENAI_MESSAGES) {
        buffer_text(out, "event: error\ndata: ");
        openai_write_messages_error(out, error);
        buffer_text(out, "\n\n");
    } else if (call->route == OPENAI_RESPONSES) {
        write_responses_failure(out, call, error);
    } else {
        buffer_text(out, "data: ");
        openai_write_error(out, error);
        buffer_text(out, "\n\ndata: [DONE]\n\n");
    }
}

/* ---- Sizes ---- */

size_t openai_call_unwritten_bytes(const openai_call *call) {
    enum { CHUNK_BYTES = 400, LOGPROB_BYTES = 80, ID_BYTES = 7, FLOAT_GROWTH = 4 };
    const request *parsed = &call->request;
    size_t bytes = 0, scores = 0, ids = 0;
    for (size_t i = 0; i < call->choice_count; i++) {
        const reply_choice *choice = &call->choices[i];
        if (!has_news(choice)) continue;
        bytes += CHUNK_BYTES + choice->text.length + choice->parts.unsent_bytes +
                 choice->embedding.length * FLOAT_GROWTH;
        scores += choice->scores.length + (choice->opened ? 0 : choice->prompt->scores.length);
        ids += id_count(&choice->ids);
        if (parsed->return_token_ids && !choice->opened) {
            ids += id_count(&choice->prompt->source->ids);
        }
    }
    size_t logprobs = scores / sizeof(scored_token) * ((size_t)parsed->options.top_logprobs + 1);
    return bytes + logprobs * LOGPROB_BYTES + ids * ID_BYTES;
}

size_t openai_call_held_bytes(const openai_call *call) {
    size_t bytes = 0;
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        const reply_prompt *prompt = &call->prompts[i];
        bytes += prompt->scores.length + prompt->source->ids.length + prompt->source->text.length;
    }
    for (size_t i = 0; i < call->choice_count; i++) {
        const reply_choice *choice = &call->choices[i];
        bytes += choice->text.length + choice->parts.unsent_bytes + choice->ids.length +
                 choice->scores.length;
    }
    return bytes;
}
