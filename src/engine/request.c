#include "engine/request.h"

#include <assert.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "engine/embedding.h"
#include "models/model.h"
#include "ops/reference.h"
#include "text/reply/format.h"

_Static_assert((int)KEEL_MAX_TOP_LOGPROBS == (int)KL_MAX_TOP_TOKENS, "a sample holds the top list");

/* ---- A choice's tokens ---- */

static const int32_t *find_token(const int32_t *tokens, size_t count, int32_t token) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] == token) return &tokens[i];
    }
    return NULL;
}

static bool is_eos(const kl_request_setting *setting, int32_t token) {
    const keel_model_info *info = keel_model_get_info(setting->model);
    return token == setting->tokenizer_eos ||
           find_token(info->eos_tokens, info->eos_token_count, token);
}

static keel_event token_event(const kl_choice *choice, keel_event_kind kind, int32_t token,
                              int32_t position) {
    return (keel_event){
        .kind = kind,
        .choice = choice->index,
        .text = "",
        .token = token,
        .position = position,
        .stop_token = -1,
        .cached_tokens = choice->request->cached_tokens,
    };
}

/* Gives the event its text, of which a token that stops the choice has none. */
static kl_ending spell_token(kl_choice *choice, keel_event *event) {
    const keel_request *request = choice->request;
    const int32_t *stop_token =
        find_token(request->stop_tokens, request->options.stop_token_count, event->token);
    if (stop_token || (!request->options.ignore_eos && is_eos(request->setting, event->token))) {
        return (kl_ending){.reason = KEEL_FINISH_STOP, .stop_token = stop_token};
    }
    const kl_text_piece piece = kl_text_stream_push(choice->text, event->token);
    event->text = piece.text;
    event->text_length = piece.length;
    return (kl_ending){.reason = piece.stop ? KEEL_FINISH_STOP : KEEL_FINISH_NONE,
                       .stop_string = piece.stop};
}

static kl_ending append_token(kl_choice *choice, keel_event *event) {
    kl_sequence *sequence = &choice->sequence;
    keel_matcher *matcher = choice->constraint.matcher;
    if (matcher && keel_matcher_accept(matcher, event->token, &choice->request->error) != KEEL_OK) {
        return (kl_ending){.reason = KEEL_FINISH_ERROR};
    }
    sequence->tokens[sequence->length++] = event->token;
    kl_edit_list_add_output(&choice->edits, event->token);
    const kl_ending ending = spell_token(choice, event);
    if (ending.reason != KEEL_FINISH_NONE) return ending;
    if (kl_constraint_is_exhausted(&choice->constraint))
        return (kl_ending){.reason = KEEL_FINISH_STOP};
    const bool is_full = sequence->length == sequence->max_length;
    return (kl_ending){.reason = is_full ? KEEL_FINISH_LENGTH : KEEL_FINISH_NONE};
}

/* ---- Creating and freeing ---- */

static void free_request(keel_request *request) {
    for (int32_t i = 0; i < request->options.n; i++) {
        kl_choice *choice = &request->choices[i];
        free(choice->sequence.tokens);
        free(choice->sequence.pages);
        kl_edit_list_free(&choice->edits);
        kl_constraint_free(&choice->constraint);
        kl_text_stream_destroy(choice->text);
    }
    for (size_t i = 0; i < request->options.stop_count; i++) free(request->stops[i]);
    free(request->stop_tokens);
    free(request->embedding);
    kl_salt_release(request->salt);
    kl_event_queue_free(&request->events);
    free(request);
}

void kl_request_retain(keel_request *request) {
    atomic_fetch_add(&request->owners, 1);
}

void kl_request_drop(keel_request *request) {
    if (atomic_fetch_sub(&request->owners, 1) == 1) free_request(request);
}

static kl_sampling drawing_of(const keel_request_options *options, int32_t vocabulary) {
    return (kl_sampling){
        .token = KL_DRAW_TOKEN,
        .wants_logprobs = options->logprobs,
        .top_count = options->logprobs ? options->top_logprobs : 0,
        .repetition_penalty = options->repetition_penalty,
        .frequency_penalty = options->frequency_penalty,
        .presence_penalty = options->presence_penalty,
        .scale = kl_temperature_scale(options->temperature),
        .top_k = options->top_k < vocabulary ? options->top_k : 0,
        .top_p = kl_top_p_fraction(options->top_p),
        .min_mass = kl_min_p_mass(options->min_p),
    };
}

static keel_status copy_stops_and_salt(keel_request *request, keel_error *error) {
    const keel_request_options *options = &request->options;
    for (size_t i = 0; i < options->stop_count; i++) {
        request->stops[i] = strdup(options->stop[i]);
        if (!request->stops[i]) return KL_FAIL_MEMORY(error);
    }
    if (options->stop_token_count) {
        const size_t bytes = options->stop_token_count * sizeof *request->stop_tokens;
        request->stop_tokens = malloc(bytes);
        if (!request->stop_tokens) return KL_FAIL_MEMORY(error);
        memcpy(request->stop_tokens, options->stop_token_ids, bytes);
    }
    if (options->cache_salt) {
        request->salt = kl_salt_create(options->cache_salt);
        if (!request->salt) return KL_FAIL_MEMORY(error);
    }
    return KEEL_OK;
}

/* The last token is always computed, so a snapshot after it would serve no equal prompt. Texts
 * to embed seldom repeat, and are spared the step. */
static void copy_marks(keel_request *request) {
    const keel_request_options *options = &request->options;
    const int32_t last = (int32_t)options->prompt_count - 1;
    for (size_t i = 0; i < options->mark_count; i++)
        request->marks[i] = KL_MIN(options->marks[i], last);
    request->marks[options->mark_count] = last;
}

/* The first choice scores the prompt for all of them. */
static keel_status init_sequence(kl_choice *choice, keel_error *error) {
    const keel_request *request = choice->request;
    const keel_request_options *options = &request->options;
    const int32_t length = (int32_t)options->prompt_count;
    const int32_t max_length =
        length + (kl_constraint_is_exhausted(&choice->constraint) ? 0 : options->max_tokens);
    const int32_t max_pages = KL_CEIL_DIV(max_length, request->setting->page_size);
    kl_sequence *sequence = &choice->sequence;
    *sequence = (kl_sequence){
        .tokens = malloc((size_t)max_length * sizeof *sequence->tokens),
        .pages = malloc((size_t)max_pages * sizeof *sequence->pages),
        .length = length,
        .max_length = max_length,
        .next_wanted = options->prompt_logprobs && choice->index == 0 ? 0 : length - 1,
        .rationed = kl_request_copies_logits(request),
        .salt = request->salt,
        .marks = request->marks,
        .mark_count = (int32_t)options->mark_count + !options->embedding,
    };
    if (!sequence->tokens || !sequence->pages) return KL_FAIL_MEMORY(error);
    memcpy(sequence->tokens, options->prompt, options->prompt_count * sizeof *options->prompt);
    return KEEL_OK;
}

static keel_status start_text(kl_choice *choice, keel_error *error) {
    const keel_request *request = choice->request;
    const keel_request_options *options = &request->options;
    kl_text_stream_destroy(choice->text);
    choice->text = NULL;
    const kl_text_stream_options text = {
        .tokenizer = request->setting->tokenizer,
        .prompt = choice->sequence.tokens,
        .prompt_count = options->prompt_count,
        .stops = (const char *const *)request->stops,
        .stop_count = options->stop_count,
        .keep_special_tokens = options->keep_special_tokens,
        .keep_markers = options->reply_format != NULL,
        .thinking = options->reply_format ? options->reply_format->thinking : KL_THINKING_NONE,
    };
    return kl_text_stream_create(&text, &choice->text, error);
}

static keel_status resume_token(kl_choice *choice, size_t index, keel_error *error) {
    keel_request *request = choice->request;
    kl_sequence *sequence = &choice->sequence;
    if (sequence->length == sequence->max_length) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "resume_token_ids",
                             "resume_token_ids has %zu tokens, but the choice ends after %zu",
                             request->options.resume_token_count, index);
    }
    keel_event event = token_event(choice, KEEL_EVENT_RESUMED,
                                   request->options.resume_token_ids[index], sequence->length);
    const kl_ending ending = append_token(choice, &event);
    if (ending.reason == KEEL_FINISH_ERROR) {
        return KL_FAIL_FIELD(error, request->error.status, "resume_token_ids",
                             "resume_token_ids[%zu]: %s", index, request->error.message);
    }
    if (ending.reason != KEEL_FINISH_NONE) {
        choice->foregone_ending = ending;
        sequence->max_length = sequence->length;
    }
    if (request->options.score_resumed) return KEEL_OK;
    sequence->next_wanted++;
    return kl_event_queue_push(&request->events, &event) ? KEEL_OK : KL_FAIL_MEMORY(error);
}

/* Takes the tokens as if they had been drawn, so that the scheduler sees a sequence that has been
 * preempted. Those that are to be scored get their events, and their text again, with their rows.
 */
static keel_status resume(kl_choice *choice, keel_error *error) {
    const keel_request_options *options = &choice->request->options;
    kl_constraint *constraint = &choice->constraint;
    for (size_t i = 0; i < options->resume_token_count; i++) KL_TRY(resume_token(choice, i, error));
    if (options->score_resumed) KL_TRY(start_text(choice, error));
    if (!constraint->matcher) return KEEL_OK;
    return keel_matcher_get_mask(constraint->matcher, &constraint->mask, error);
}

static keel_status init_choice(keel_request *request, int32_t index, keel_error *error) {
    const keel_request_options *options = &request->options;
    kl_choice *choice = &request->choices[index];
    choice->request = request;
    choice->index = index;
    choice->mask_job = (kl_mask_job){.constraint = &choice->constraint, .owner = choice};
    choice->foregone_ending.reason = KEEL_FINISH_LENGTH;
    KL_TRY(kl_constraint_init(&choice->constraint, request->setting, options, error));
    KL_TRY(init_sequence(choice, error));
    KL_TRY(kl_edit_list_init(&choice->edits, options, request->setting->vocabulary, error));
    KL_TRY(start_text(choice, error));
    return options->resume_token_count ? resume(choice, error) : KEEL_OK;
}

static keel_status init_request(keel_request *request, keel_error *error) {
    const keel_request_options *options = &request->options;
    const int32_t vocabulary = request->setting->vocabulary;
    request->drawing = drawing_of(options, vocabulary);
    request->unfinished_count = options->n;
    KL_TRY(kl_event_queue_init(&request->events, options, vocabulary, error));
    KL_TRY(copy_stops_and_salt(request, error));
    copy_marks(request);
    if (options->embedding) {
        request->embedding = calloc((size_t)options->embedding_size, sizeof *request->embedding);
        if (!request->embedding) return KL_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < options->n; i++) KL_TRY(init_choice(request, i, error));
    return KEEL_OK;
}

keel_status kl_request_create(const kl_request_setting *setting, const keel_request_options *given,
                              keel_request **request, keel_error *error) {
    keel_request_options options;
    KL_TRY(kl_read_request_options(setting, given, &options, error));
    keel_request *created = calloc(1, sizeof *created + (size_t)options.n * sizeof(kl_choice));
    if (!created) return KL_FAIL_MEMORY(error);
    atomic_init(&created->owners, 1);
    created->setting = setting;
    created->options = options;
    const keel_status status = init_request(created, error);
    if (status == KEEL_OK) {
        *request = created;
    } else {
        free_request(created);
    }
    return status;
}

/* ---- Rows in, events out ---- */

bool kl_choice_wants_row(const kl_choice *choice, int32_t position, kl_readout *readout) {
    const kl_sequence *sequence = &choice->sequence;
    const keel_request *request = choice->request;
    if (position < sequence->next_wanted) return false;
    if (position + 1 == sequence->max_length) return request->options.embedding;
    if (position + 1 < sequence->length) {
        readout->sampling = (kl_sampling){.token = sequence->tokens[position + 1],
                                          .wants_logprobs = 1,
                                          .top_count = request->options.top_logprobs};
    } else {
        readout->sampling = request->drawing;
        readout->sampling.random = kl_random_draw(
            request->options.seed, request->options.first_choice + choice->index, position + 1);
        readout->sampling.edit_count = choice->edits.count;
        readout->edits = choice->edits.edits;
        readout->mask = choice->constraint.mask;
    }
    return true;
}

/* `top` is where the event's top tokens go. */
static void describe_row(keel_event *event, keel_token_logprob *top, const keel_request *request,
                         const kl_readout *readout) {
    const kl_sample *sample = readout->sample;
    if (readout->sampling.wants_logprobs) event->logprob = kl_logprob(sample->logit, sample);
    event->top = top;
    event->top_count = readout->sampling.top_count;
    for (int32_t i = 0; i < event->top_count; i++) {
        top[i].token = kl_rank_token(sample->top[i]);
        top[i].logprob = kl_logprob(kl_rank_logit(sample->top[i]), sample);
    }
    if (request->options.logits) event->logits = readout->logits;
    if (request->options.logits_hash) {
        event->logits_hash =
            keel_hash_logits(readout->logits, (size_t)request->setting->vocabulary);
    }
}

static kl_ending take_embedding(keel_request *request, const float *hidden) {
    const kl_op *head = kl_plan_head(kl_model_plan(request->setting->model));
    if (kl_embed(request->embedding, request->options.embedding_size, hidden, head))
        return (kl_ending){0};
    kl_set_error(&request->error, KEEL_NOT_FINITE, "",
                 "the model gave a NaN or infinite embedding");
    return (kl_ending){.reason = KEEL_FINISH_ERROR};
}

kl_ending kl_choice_take_readout(kl_choice *choice, const kl_readout *readout) {
    keel_request *request = choice->request;
    if (readout->hidden) return take_embedding(request, readout->hidden);
    const int32_t position = ++choice->sequence.next_wanted;
    if (!readout->sample->finite) {
        kl_set_error(&request->error, KEEL_NOT_FINITE, "",
                     "the model gave NaN or infinite logits for the token at position %d",
                     position);
        return (kl_ending){.reason = KEEL_FINISH_ERROR};
    }
    const bool drawn = readout->sampling.token == KL_DRAW_TOKEN;
    const keel_event_kind kind = drawn ? KEEL_EVENT_TOKEN
                                 : (size_t)position < request->options.prompt_count
                                     ? KEEL_EVENT_PROMPT
                                     : KEEL_EVENT_RESUMED;
    keel_event event = token_event(choice, kind, readout->sample->token, position);
    if (kind == KEEL_EVENT_RESUMED) spell_token(choice, &event);
    keel_token_logprob top[KL_MAX_TOP_TOKENS];
    describe_row(&event, top, request, readout);
    const kl_ending ending = drawn ? append_token(choice, &event) : (kl_ending){0};
    if (kl_event_queue_push(&request->events, &event)) return ending;
    kl_set_error(&request->error, KEEL_OUT_OF_MEMORY, "", "out of memory for unread events");
    return (kl_ending){.reason = KEEL_FINISH_ERROR};
}

void kl_choice_finish(kl_choice *choice, kl_ending ending) {
    keel_request *request = choice->request;
    const kl_text_piece rest = kl_text_stream_finish(choice->text);
    assert(rest.length < sizeof choice->last_text);
    memcpy(choice->last_text, rest.text, rest.length);
    /* The U+FFFD that stands for a cut character can complete a stop string. */
    if (rest.stop && ending.reason == KEEL_FINISH_LENGTH) {
        ending = (kl_ending){.reason = KEEL_FINISH_STOP, .stop_string = rest.stop};
    }
    if (ending.reason == KEEL_FINISH_LENGTH && kl_constraint_is_finished(&choice->constraint)) {
        ending.reason = KEEL_FINISH_STOP; /* nothing was cut off */
    }
    const bool embeds = request->embedding && ending.reason == KEEL_FINISH_LENGTH;
    const keel_event event = {
        .kind = KEEL_EVENT_FINISH,
        .choice = choice->index,
        .text = choice->last_text,
        .text_length = rest.length,
        .token = -1,
        .position = choice->sequence.length,
        .finish_reason = ending.reason,
        .stop_string = ending.stop_string,
        .stop_token = ending.stop_token ? *ending.stop_token : -1,
        .cached_tokens = request->cached_tokens,
        .error = ending.reason == KEEL_FINISH_ERROR ? &request->error : NULL,
        .embedding = embeds ? request->embedding : NULL,
        .embedding_size = embeds ? request->options.embedding_size : 0,
    };
    kl_event_queue_push_finish(&request->events, &event);
    choice->finished = true;
    request->unfinished_count--;
}
