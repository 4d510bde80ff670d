#include "verify/case_run.h"

#include "openai/request.h"
#include "verify/failure.h"

enum { TOP_LOGPROBS = 5, JOBS_AT_ONCE = 256 };

/* A job that the engine has. */
typedef struct submission {
    request parsed;
    keel_request *running; /* NULL if it was refused */
} submission;

openai_service case_service(keel_model *model, keel_engine *engine) {
    openai_service service = {.model = model, .engine = engine, .defaults = OPENAI_NO_DEFAULTS};
    service.defaults.temperature = 0;
    service.defaults.seed.given = true;
    return service;
}

static keel_status parse(request *parsed, const openai_service *service, json_t *body,
                         keel_error *error) {
    const openai_route route = given_field(body, "messages") ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    openai_error cause;
    if (request_parse(parsed, service, route, body, &cause)) return KEEL_OK;
    return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT, "%s", cause.message);
}

/* ---- From requests to cases ---- */

static json_t *body_for_prompt(json_t *body, size_t index, size_t prompt_count) {
    static const char *const LISTS[] = {"prompt", "seed"};
    json_t *own = json_copy(body);
    for (size_t i = 0; own && prompt_count > 1 && i < sizeof LISTS / sizeof *LISTS; i++) {
        json_t *element = json_array_get(json_object_get(body, LISTS[i]), index);
        if (element) json_object_set(own, LISTS[i], element);
    }
    return own;
}

static keel_status add_cases(anchor *cases, const request *parsed, json_t *body,
                             keel_error *error) {
    if (!parsed->options.max_tokens) {
        return VERIFY_FAIL(error, "max_tokens is 0, and an anchor holds generated tokens");
    }
    const size_t n = (size_t)parsed->options.n;
    for (size_t i = 0; i < parsed->prompt_count * n; i++) {
        const buffer *ids = &parsed->prompts[i / n].ids;
        anchor_case *added;
        VERIFY_TRY(anchor_add_case(cases, &added, error));
        buffer_append(&added->prompt, ids->data, ids->length);
        added->request = body_for_prompt(body, i / n, parsed->prompt_count);
        added->choice = (int32_t)(i % n);
        if (added->prompt.failed || !added->request) return VERIFY_FAIL_MEMORY(error);
    }
    return KEEL_OK;
}

keel_status case_add_request(anchor *cases, const openai_service *service, json_t *body,
                             keel_error *error) {
    request parsed = {0};
    keel_status status = parse(&parsed, service, body, error);
    if (status == KEEL_OK) status = add_cases(cases, &parsed, body, error);
    request_free(&parsed);
    return status;
}

/* ---- Running ---- */

void case_run_fail(case_run *run, const keel_error *error) {
    run->status = error->status;
    buffer_text(&run->message, error->message);
}

void case_run_free(case_run *run) {
    buffer_free(&run->tokens);
    buffer_free(&run->message);
}

/* Another engine's tokens are taken to be greedy, whatever the model's own settings. */
static keel_status choose_sampling(const openai_service *service, const case_job *job,
                                   request *parsed, keel_error *error) {
    keel_request_options *options = &parsed->options;
    if (job->source->request && !job->forced) {
        VERIFY_TRY(parse(parsed, service, job->source->request, error));
        options->seed = parsed->prompts[0].seed;
        options->n = job->source->choice + 1;
        return KEEL_OK;
    }
    *options = openai_default_options(service->model, &service->defaults);
    options->repetition_penalty = 1;
    options->ignore_eos = true;
    return KEEL_OK;
}

/* The prompt is the case's own, since a template may put today's date in a chat. */
static keel_status submit(const openai_service *service, const case_job *job, submission *sent,
                          keel_error *error) {
    VERIFY_TRY(choose_sampling(service, job, &sent->parsed, error));
    buffer prompt = {0};
    buffer_append(&prompt, job->source->prompt.data, job->source->prompt.length);
    for (size_t i = 0; job->forced && i < token_count(&job->source->tokens); i++) {
        buffer_append(&prompt, &token_at(&job->source->tokens, i)->token, sizeof(int32_t));
    }
    keel_request_options options = sent->parsed.options;
    options.prompt = ids_in(&prompt);
    options.prompt_count = id_count(&prompt);
    if (job->length || job->forced) options.max_tokens = (int32_t)job->length;
    options.logprobs = options.logits_hash = true;
    options.top_logprobs = TOP_LOGPROBS;
    options.prompt_logprobs = job->forced;
    const keel_status status =
        prompt.failed ? VERIFY_FAIL_MEMORY(error)
                      : keel_engine_submit(service->engine, &options, &sent->running, error);
    buffer_free(&prompt);
    return status;
}

static void collect(const case_job *job, keel_request *running) {
    const int32_t choice = job->forced ? 0 : job->source->choice;
    for (const keel_event *event; (event = keel_request_wait(running));) {
        if (event->choice != choice) continue;
        if (event->kind == KEEL_EVENT_FINISH) {
            if (event->finish_reason == KEEL_FINISH_ERROR) case_run_fail(job->run, event->error);
        } else if ((size_t)event->position >= id_count(&job->source->prompt)) {
            scored_token scored = {.token = event->token,
                                   .logprob = event->logprob,
                                   .logits_hash = event->logits_hash,
                                   .top_count = event->top_count};
            memcpy(scored.top, event->top, (size_t)event->top_count * sizeof *event->top);
            buffer_append(&job->run->tokens, &scored, sizeof scored);
        }
    }
    if (job->run->tokens.failed) job->run->status = KEEL_OUT_OF_MEMORY;
}

void case_run_all(const openai_service *service, const case_job *jobs, size_t count) {
    submission window[JOBS_AT_ONCE];
    for (size_t sent = 0, done = 0; done < count; done++) {
        for (; sent < count && sent - done < JOBS_AT_ONCE; sent++) {
            submission *next = &window[sent % JOBS_AT_ONCE];
            *next = (submission){0};
            keel_error error;
            if (submit(service, &jobs[sent], next, &error) != KEEL_OK)
                case_run_fail(jobs[sent].run, &error);
        }
        submission *oldest = &window[done % JOBS_AT_ONCE];
        if (oldest->running) collect(&jobs[done], oldest->running);
        keel_request_release(oldest->running);
        request_free(&oldest->parsed);
    }
}
