/* A submitted request: what each of its choices asks of a step, and the events that come of it. */
#ifndef KEEL_ENGINE_REQUEST_H
#define KEEL_ENGINE_REQUEST_H

#include "engine/edit_list.h"
#include "engine/event_queue.h"
#include "engine/mask_workers.h"
#include "engine/request_options.h"
#include "engine/scheduler.h"
#include "ops/step.h"
#include "text/text_stream.h"

/* Why a choice ends. */
typedef struct kl_ending {
    keel_finish_reason reason; /* KEEL_FINISH_NONE if it goes on */
    const char *stop_string;
    const int32_t *stop_token; /* an entry of stop_token_ids, or NULL */
} kl_ending;

typedef struct kl_choice {
    kl_sequence sequence; /* first, so that a chunk's sequence leads back here */
    keel_request *request;
    int32_t index;
    kl_edit_list edits;
    kl_constraint constraint;
    kl_mask_job mask_job;
    kl_text_stream *text;
    int32_t last_readout; /* its place among those of the step that was prepared last */
    bool finished;
    kl_ending foregone_ending; /* if it has no token to draw */
    /* What was held back at the finish: part of a stop string, a cut character and a NUL. */
    char last_text[KEEL_MAX_STRING_BYTES + 16];
} kl_choice;

struct keel_request {
    atomic_int owners; /* the caller, the step loop, and a pending cancellation */
    kl_event_queue events;

    /* Fixed at submission. The pointers in `options` are stale: use the copies below. */
    const kl_request_setting *setting;
    keel_request_options options;
    char *stops[KEEL_MAX_STOP_STRINGS];
    int32_t *stop_tokens;
    kl_salt *salt;
    int32_t marks[KEEL_MAX_MARKS + 1]; /* the caller's, and the prompt's last token */
    kl_sampling drawing;               /* what is the same for every drawn token */

    /* The engine's, under its lock. */
    keel_engine *engine;
    bool cancel_sent;
    STAILQ_ENTRY(keel_request) submitted_link, cancelled_link;

    /* The step loop's. */
    bool started, has_news;
    int32_t cached_tokens, unfinished_count;
    STAILQ_ENTRY(keel_request) news_link;
    keel_error error;
    float *embedding;    /* [options.embedding_size], or NULL */
    kl_choice choices[]; /* [options.n] */
};

STAILQ_HEAD(kl_request_list, keel_request);

/* Checks the options and takes all the memory that the request needs to run. It has one owner. */
keel_status kl_request_create(const kl_request_setting *setting, const keel_request_options *given,
                              keel_request **request, keel_error *error);
void kl_request_retain(keel_request *request);
void kl_request_drop(keel_request *request);

static inline kl_choice *kl_choice_of(kl_sequence *sequence) {
    return (kl_choice *)sequence;
}

/* Whether its events need whole rows of logits on the host. */
static inline bool kl_request_copies_logits(const keel_request *request) {
    return request->options.logits || request->options.logits_hash;
}

/* Whether the host must see a drawn token before it can say how to draw the next. */
static inline bool kl_choice_needs_host(const kl_choice *choice) {
    return choice->edits.counts_output || choice->constraint.matcher;
}

/* Fills in the sampling, edits and mask for the row at `position`. False if it needs no readout. */
bool kl_choice_wants_row(const kl_choice *choice, int32_t position, kl_readout *readout);

/* Turns the choice's next readout into an event, and appends the token if it was drawn. If this
 * gives KEEL_FINISH_ERROR, the request's `error` says why. After a token that is not the last, a
 * constrained choice needs a new mask. */
kl_ending kl_choice_take_readout(kl_choice *choice, const kl_readout *readout);

/* Sends the choice's last event. */
void kl_choice_finish(kl_choice *choice, kl_ending ending);

#endif
