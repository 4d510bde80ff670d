/* In a buffer, each keel_event is followed by its top tokens, its logits, its text and a NUL. */
#include "engine/event_queue.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

enum {
    RESERVED_TOKENS = 32, /* for each choice: how far the reader may lag before a buffer grows */
    USUAL_TEXT_LENGTH = 15
};

/* Offsets from the start of an event. */
typedef struct layout {
    size_t top, logits, text, end;
} layout;

static layout layout_of(const kl_event_queue *queue, const keel_event *event) {
    layout at = {.top = sizeof *event};
    at.logits = at.top + (size_t)event->top_count * sizeof *event->top;
    at.text = at.logits + (event->logits ? queue->logits_bytes : 0);
    at.end = KL_ROUND_UP(at.text + event->text_length + 1, alignof(keel_event));
    return at;
}

keel_status kl_event_queue_init(kl_event_queue *queue, const keel_request_options *options,
                                int32_t vocabulary, keel_error *error) {
    *queue = (kl_event_queue){
        .logits_bytes = (size_t)vocabulary * sizeof(float),
        .finishes = calloc((size_t)options->n, sizeof *queue->finishes),
        .choice_count = options->n,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_news = PTHREAD_COND_INITIALIZER,
        .notify_lock = PTHREAD_MUTEX_INITIALIZER,
        .notify = options->notify,
        .notify_argument = options->notify_argument,
    };
    const keel_event usual = {.text_length = USUAL_TEXT_LENGTH, .top_count = options->top_logprobs};
    const size_t events = (size_t)(options->n * KL_MIN(options->max_tokens, RESERVED_TOKENS)) +
                          (options->prompt_logprobs ? options->prompt_count : 0) +
                          options->resume_token_count;
    const size_t bytes = events * layout_of(queue, &usual).end;
    const bool reserved = queue->finishes && kl_buffer_reserve(&queue->written, bytes) &&
                          kl_buffer_reserve(&queue->taken, bytes);
    return reserved ? KEEL_OK : KL_FAIL_MEMORY(error);
}

void kl_event_queue_free(kl_event_queue *queue) {
    pthread_mutex_destroy(&queue->lock);
    pthread_cond_destroy(&queue->has_news);
    pthread_mutex_destroy(&queue->notify_lock);
    free(queue->finishes);
    free(queue->written.data);
    free(queue->taken.data);
}

bool kl_event_queue_push(kl_event_queue *queue, const keel_event *event) {
    const layout at = layout_of(queue, event);
    pthread_mutex_lock(&queue->lock);
    const bool fits = kl_buffer_reserve(&queue->written, at.end);
    if (fits) {
        char *record = queue->written.data + queue->written.length;
        memcpy(record, event, sizeof *event);
        if (event->top_count) memcpy(record + at.top, event->top, at.logits - at.top);
        if (event->logits) memcpy(record + at.logits, event->logits, queue->logits_bytes);
        memcpy(record + at.text, event->text, event->text_length);
        record[at.text + event->text_length] = '\0';
        queue->written.length += at.end;
    }
    pthread_mutex_unlock(&queue->lock);
    return fits;
}

void kl_event_queue_push_finish(kl_event_queue *queue, const keel_event *event) {
    queue->finishes[queue->finishes_written++] = *event;
}

/* Call with the lock held. */
static bool has_untaken_events(const kl_event_queue *queue) {
    return queue->written.length || queue->finishes_taken < queue->finishes_announced;
}

void kl_event_queue_announce(kl_event_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->finishes_announced = queue->finishes_written;
    const bool wakes = !queue->reader_told && has_untaken_events(queue);
    if (wakes) queue->reader_told = true;
    pthread_mutex_unlock(&queue->lock);
    if (!wakes) return;
    pthread_cond_signal(&queue->has_news);
    pthread_mutex_lock(&queue->notify_lock);
    if (queue->notify) queue->notify(queue->notify_argument);
    pthread_mutex_unlock(&queue->notify_lock);
}

static void take_events(kl_event_queue *queue, bool blocks) {
    pthread_mutex_lock(&queue->lock);
    while (blocks && !has_untaken_events(queue) && queue->finishes_taken < queue->choice_count) {
        pthread_cond_wait(&queue->has_news, &queue->lock);
    }
    const kl_buffer spent = queue->taken;
    queue->taken = queue->written;
    queue->written = spent;
    queue->written.length = queue->bytes_read = 0;
    queue->finishes_taken = queue->finishes_announced;
    queue->reader_told = false;
    pthread_mutex_unlock(&queue->lock);
}

static const keel_event *read_taken_event(kl_event_queue *queue) {
    if (queue->bytes_read == queue->taken.length) {
        const bool has_finish = queue->finishes_read < queue->finishes_taken;
        return has_finish ? &queue->finishes[queue->finishes_read++] : NULL;
    }
    char *record = queue->taken.data + queue->bytes_read;
    keel_event *event = (keel_event *)record;
    const layout at = layout_of(queue, event);
    event->top = event->top_count ? (const keel_token_logprob *)(record + at.top) : NULL;
    if (event->logits) event->logits = (const float *)(record + at.logits);
    event->text = record + at.text;
    queue->bytes_read += at.end;
    return event;
}

const keel_event *kl_event_queue_next(kl_event_queue *queue, bool blocks) {
    const keel_event *event = read_taken_event(queue);
    if (event) return event;
    take_events(queue, blocks);
    return read_taken_event(queue);
}

bool kl_event_queue_is_complete(kl_event_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    const bool complete = queue->finishes_announced == queue->choice_count;
    pthread_mutex_unlock(&queue->lock);
    return complete;
}

void kl_event_queue_silence(kl_event_queue *queue) {
    pthread_mutex_lock(&queue->notify_lock);
    queue->notify = NULL;
    pthread_mutex_unlock(&queue->notify_lock);
}
