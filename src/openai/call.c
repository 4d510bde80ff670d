/* The life of a call: from its body to the engine and back. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "openai/reply.h"

static bool prepare_reply(openai_call *call, openai_error *error) {
    static const char *const id_prefixes[] = {[OPENAI_COMPLETIONS] = "cmpl-",
                                              [OPENAI_CHAT] = "chatcmpl-",
                                              [OPENAI_EMBEDDINGS] = "embd-",
                                              [OPENAI_RESPONSES] = "resp_",
                                              [OPENAI_MESSAGES] = "msg_"};
    const request *parsed = &call->request;
    uint64_t random[2];
    if (getentropy(random, sizeof random) != 0) {
        return openai_fail(error, OPENAI_ENGINE_FAILURE, NULL, "the system gave no random bytes");
    }
    snprintf(call->id, sizeof call->id, "%s%016" PRIx64 "%016" PRIx64, id_prefixes[call->route],
             random[0], random[1]);
    call->created = time(NULL);

    size_t n = (size_t)parsed->options.n, count = parsed->prompt_count * n;
    call->prompts = calloc(parsed->prompt_count, sizeof *call->prompts);
    call->choices = calloc(count, sizeof *call->choices);
    if (!call->prompts || !call->choices) return fail_for_memory(error);
    call->choice_count = call->unfinished = count;
    for (size_t i = 0; i < parsed->prompt_count; i++) call->prompts[i].source = &parsed->prompts[i];
    for (size_t i = 0; i < count; i++) call->choices[i].prompt = &call->prompts[i / n];
    return true;
}

/* Names the field at fault as the call's own API does. */
static void rename_param(const openai_call *call, openai_error *error) {
    translation_explain(&call->translation, error);
    if (call->route == OPENAI_EMBEDDINGS && strcmp(error->param, "embedding_size") == 0)
        snprintf(error->param, sizeof error->param, "dimensions");
}

static bool read_body(openai_call *call, json_t *body, openai_error *error) {
    if (call->route != OPENAI_RESPONSES && call->route != OPENAI_MESSAGES)
        return request_read(&call->request, call->service, call->route, body, error);
    translation *translated = &call->translation;
    const bool valid =
        translate(translated, call->route, body, error) &&
        request_read(&call->request, call->service, OPENAI_CHAT, translated->chat, error);
    json_decref(translated->chat);
    translated->chat = translated->messages = NULL;
    return valid;
}

openai_call *openai_call_read(const openai_service *service, openai_route route, json_t *body,
                              openai_error *error) {
    openai_call *call = calloc(1, sizeof *call);
    if (!call) {
        fail_for_memory(error);
        return NULL;
    }
    call->service = service;
    call->route = route;
    if (read_body(call, body, error) && prepare_reply(call, error)) return call;
    rename_param(call, error);
    openai_call_destroy(call);
    return NULL;
}

bool openai_call_may_compile_slowly(const openai_call *call) {
    return call->request.shape.tools || call->request.shape.answer;
}

bool openai_call_compile(openai_call *call, openai_error *error) {
    if (compile_reply_shape(&call->request, call->service->model, error)) return true;
    rename_param(call, error);
    return false;
}

openai_call *openai_call_create(const openai_service *service, openai_route route, json_t *body,
                                openai_error *error) {
    openai_call *call = openai_call_read(service, route, body, error);
    if (!call || openai_call_compile(call, error)) return call;
    openai_call_destroy(call);
    return NULL;
}

static void release_requests(openai_call *call) {
    for (size_t i = 0; call->prompts && i < call->request.prompt_count; i++) {
        keel_request_release(call->prompts[i].running);
        call->prompts[i].running = NULL;
    }
}

void openai_call_destroy(openai_call *call) {
    if (!call) return;
    release_requests(call);
    for (size_t i = 0; i < call->choice_count; i++) {
        buffer_free(&call->choices[i].text);
        parts_free(&call->choices[i].parts);
        buffer_free(&call->choices[i].embedding);
        buffer_free(&call->choices[i].ids);
        buffer_free(&call->choices[i].scores);
    }
    for (size_t i = 0; call->prompts && i < call->request.prompt_count; i++) {
        buffer_free(&call->prompts[i].scores);
    }
    free(call->choices);
    free(call->prompts);
    request_free(&call->request);
    translation_free(&call->translation);
    free(call);
}

bool openai_call_wants_stream(const openai_call *call) {
    return call->request.stream;
}

void openai_call_decline_stream(openai_call *call) {
    call->request.stream = false;
}

size_t openai_call_choice_count(const openai_call *call) {
    return call->choice_count;
}

const char *openai_call_warning(const openai_call *call) {
    return call->translation.warning.data;
}

const char *openai_call_id(const openai_call *call) {
    return call->id;
}

/* Restates the engine's refusal of prompt number `index` in the request's own terms. */
static void explain_refusal(const openai_call *call, size_t index, const keel_error *cause,
                            openai_error *error) {
    const request *parsed = &call->request;
    if (strcmp(cause->field, "prompt") != 0) {
        fail_from_library(error, cause, cause->field);
        return;
    }
    fail_from_library(error, cause, prompt_field(parsed));
    size_t context = (size_t)keel_engine_get_info(call->service->engine)->max_model_len;
    if (id_count(&parsed->prompts[index].ids) > context) error->code = OPENAI_CONTEXT_EXCEEDED;
    if (parsed->prompt_count > 1) {
        snprintf(error->message, sizeof error->message, "prompt[%zu]: %s", index, cause->message);
    }
}

bool openai_call_submit(openai_call *call, void (*notify)(void *argument), void *argument,
                        openai_error *error) {
    keel_request_options options = call->request.options;
    options.notify = notify;
    options.notify_argument = argument;
    options.score_resumed = options.logits_hash || (options.logprobs && !call->request.stream);
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        reply_prompt *prompt = &call->prompts[i];
        options.prompt = ids_in(&prompt->source->ids);
        options.prompt_count = id_count(&prompt->source->ids);
        options.marks = prompt->source->marks;
        options.mark_count = prompt->source->mark_count;
        options.seed = prompt->source->seed;
        keel_error cause;
        if (keel_engine_submit(call->service->engine, &options, &prompt->running, &cause)) {
            explain_refusal(call, i, &cause, error);
            rename_param(call, error);
            release_requests(call);
            return false;
        }
    }
    return true;
}

void openai_call_observe(openai_call *call, openai_observer *observer, void *argument) {
    call->observer = observer;
    call->observer_argument = argument;
}

bool openai_call_pump(openai_call *call) {
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        keel_request *running = call->prompts[i].running;
        for (const keel_event *event; running && !call->failed;) {
            if (!(event = keel_request_poll(running))) break;
            size_t choice = i * (size_t)call->request.options.n + (size_t)event->choice;
            if (call->observer) call->observer(call->observer_argument, choice, event);
            call->failed = !reply_record(call, i, event);
        }
    }
    bool ended = call->failed || !call->unfinished;
    if (ended) release_requests(call);
    return ended;
}

const openai_error *openai_call_error(const openai_call *call) {
    return call->failed ? &call->error : NULL;
}

openai_usage openai_call_usage(const openai_call *call) {
    openai_usage usage = {0};
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        usage.prompt_tokens += id_count(&call->prompts[i].source->ids);
        usage.cached_tokens += (size_t)call->prompts[i].cached_tokens;
    }
    for (size_t i = 0; i < call->choice_count; i++) {
        usage.completion_tokens += call->choices[i].token_count;
    }
    return usage;
}
