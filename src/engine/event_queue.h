/* Carries one request's events from the engine's thread to its reader.
 *
 * The engine appends to one buffer while the reader walks the other, and the reader swaps them, so
 * they grow only if it falls behind. Finish events have places of their own and cannot fail. */
#ifndef KEEL_ENGINE_EVENT_QUEUE_H
#define KEEL_ENGINE_EVENT_QUEUE_H

#include <pthread.h>

#include "base/buffer.h"
#include "keel.h"

typedef struct kl_event_queue {
    size_t logits_bytes;  /* of an event that has logits */
    keel_event *finishes; /* [choice_count], in the order in which they came */
    int32_t choice_count;
    int32_t finishes_written; /* the engine's own */

    pthread_mutex_t lock; /* guards this group */
    pthread_cond_t has_news;
    kl_buffer written;
    int32_t finishes_announced, finishes_taken;
    bool reader_told; /* it has been woken, and has not yet come for the events */

    /* A lock of its own, so that the callback may take a lock that the reader holds as it polls. */
    pthread_mutex_t notify_lock;
    void (*notify)(void *argument);
    void *notify_argument;

    kl_buffer taken; /* this group is the reader's own */
    size_t bytes_read;
    int32_t finishes_read;
} kl_event_queue;

/* `options` have been checked. Call kl_event_queue_free even if this fails. */
keel_status kl_event_queue_init(kl_event_queue *queue, const keel_request_options *options,
                                int32_t vocabulary, keel_error *error);
void kl_event_queue_free(kl_event_queue *queue);

/* Copies a token's event with its text, top tokens and logits. False if out of memory. */
bool kl_event_queue_push(kl_event_queue *queue, const keel_event *event);

/* What the event points to must live as long as the queue. The reader sees it once announced. */
void kl_event_queue_push_finish(kl_event_queue *queue, const keel_event *event);

/* Wakes the reader, unless it has yet to act on the last call. */
void kl_event_queue_announce(kl_event_queue *queue);

/* As keel_request_wait if `blocks`, and else as keel_request_poll. */
const keel_event *kl_event_queue_next(kl_event_queue *queue, bool blocks);

/* Whether every choice's finish has been announced. For any thread. */
bool kl_event_queue_is_complete(kl_event_queue *queue);

/* Once this returns, the callback is not running and will not be called again. */
void kl_event_queue_silence(kl_event_queue *queue);

#endif
