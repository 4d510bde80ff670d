#include "engine/step_loop.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"

/* The prompt rows in a step whose whole logits may come to the host. A row is 600 kB at Qwen's
 * vocabulary, so a full step of them would take gigabytes. */
enum { RATIONED_ROWS = 32 };

/* A step waits for masks for a part of the time that the last one took, and then goes without the
 * choices that lack theirs. With no step to run, the loop looks at its mail at this interval. */
enum { STEP_PARTS_PER_MASK_WAIT = 4, IDLE_MASK_WAIT_NANOSECONDS = KL_SECOND / 1000 };

/* Where a row's attention takes as long as its matmuls. A product of attention is counted as four,
 * since those kernels run that much further from the peak. */
static int32_t costly_depth(const kl_plan *plan) {
    enum { SHALLOWEST = 512 };
    const kl_attention_shape *shape = &plan->attention;
    const double per_key = 4.0 * 2 * shape->layers * shape->heads * shape->head_size;
    double products = 0;
    for (const kl_op *op = plan->ops; op < kl_plan_head(plan); op++) {
        if (op->kind == KL_OP_MATMUL) products += (double)op->weight->rows * op->weight->columns;
    }
    return (int32_t)KL_MIN(KL_MAX(products / per_key, SHALLOWEST), KL_MAX_POSITIONS);
}

static keel_status init_flight(kl_flight *flight, const kl_step_loop *loop, keel_error *error) {
    const keel_runtime_info *info = &loop->backend->info;
    const size_t rows = (size_t)info->max_num_batched_tokens, seats = (size_t)info->max_num_seqs;
    *flight = (kl_flight){
        .tokens = calloc(rows, sizeof *flight->tokens),
        .segments = calloc(seats, sizeof *flight->segments),
        .readouts = calloc(rows, sizeof *flight->readouts),
        .samples = calloc(rows, sizeof *flight->samples),
        .logits = malloc((seats + RATIONED_ROWS) * (size_t)loop->vocabulary * sizeof(float)),
        .hidden = malloc(seats * (size_t)loop->hidden_size * sizeof(float)),
    };
    if (flight->tokens && flight->segments && flight->readouts && flight->samples &&
        flight->logits && flight->hidden) {
        return KEEL_OK;
    }
    return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                   "out of memory for a step's results; lower --max-num-seqs");
}

static void free_flight(kl_flight *flight) {
    free(flight->tokens);
    free(flight->segments);
    free(flight->readouts);
    free(flight->samples);
    free(flight->logits);
    free(flight->hidden);
}

keel_status kl_step_loop_init(kl_step_loop *loop, kl_backend *backend, const kl_plan *plan,
                              kl_mask_workers *mask_workers, bool caches_prefixes,
                              keel_error *error) {
    const keel_runtime_info *info = &backend->info;
    *loop = (kl_step_loop){.backend = backend,
                           .vocabulary = kl_plan_vocabulary(plan),
                           .hidden_size = kl_plan_head(plan)->weight->columns,
                           .mask_workers = mask_workers};
    STAILQ_INIT(&loop->news);
    for (size_t i = 0; i < KL_COUNT(loop->flights); i++)
        KL_TRY(init_flight(&loop->flights[i], loop, error));
    const kl_scheduler_limits limits = {
        .max_sequences = info->max_num_seqs,
        .max_rows = info->max_num_batched_tokens,
        .max_rationed_rows = RATIONED_ROWS,
        .page_size = info->block_size,
        .page_count = info->num_blocks,
        .caches_prefixes = caches_prefixes,
        .costly_depth = costly_depth(plan),
        .state_count = info->num_state_slots,
    };
    return kl_scheduler_init(&loop->scheduler, &limits, error);
}

void kl_step_loop_free(kl_step_loop *loop) {
    kl_scheduler_free(&loop->scheduler);
    for (size_t i = 0; i < KL_COUNT(loop->flights); i++) free_flight(&loop->flights[i]);
}

keel_engine_stats kl_step_loop_stats(const kl_step_loop *loop) {
    const kl_scheduler *scheduler = &loop->scheduler;
    keel_engine_stats stats = loop->counts;
    stats.running = scheduler->running_count;
    stats.waiting = scheduler->waiting_count;
    stats.used_blocks = scheduler->pool.held_count;
    stats.cached_blocks = scheduler->pool.idle_count;
    stats.preemptions = scheduler->preemptions;
    stats.used_state_slots = scheduler->states.slots.held_count;
    stats.cached_state_slots = scheduler->states.slots.idle_count;
    return stats;
}

/* ---- Requests coming and going ---- */

void kl_step_loop_add(kl_step_loop *loop, keel_request *request) {
    for (int32_t i = 0; i < request->options.n; i++) {
        kl_scheduler_add(&loop->scheduler, &request->choices[i].sequence);
    }
}

static void note_news(kl_step_loop *loop, keel_request *request) {
    if (request->has_news) return;
    request->has_news = true;
    STAILQ_INSERT_TAIL(&loop->news, request, news_link);
}

static void announce_news(kl_step_loop *loop) {
    while (!STAILQ_EMPTY(&loop->news)) {
        keel_request *request = STAILQ_FIRST(&loop->news);
        STAILQ_REMOVE_HEAD(&loop->news, news_link);
        request->has_news = false;
        kl_event_queue_announce(&request->events);
        if (!request->unfinished_count) kl_request_drop(request);
    }
}

static void end_choice(kl_step_loop *loop, kl_choice *choice, kl_ending ending) {
    kl_scheduler_remove(&loop->scheduler, &choice->sequence, ending.reason == KEEL_FINISH_ERROR);
    kl_choice_finish(choice, ending);
    note_news(loop, choice->request);
}

static void end_request(kl_step_loop *loop, keel_request *request, keel_finish_reason reason) {
    for (int32_t i = 0; i < request->options.n; i++) {
        kl_choice *choice = &request->choices[i];
        if (!choice->finished) end_choice(loop, choice, (kl_ending){.reason = reason});
    }
}

void kl_step_loop_cancel(kl_step_loop *loop, keel_request *request) {
    end_request(loop, request, KEEL_FINISH_CANCELLED);
}

/* ---- Masks ---- */

static void ask_for_mask(kl_step_loop *loop, kl_choice *choice) {
    choice->sequence.paused = true;
    kl_request_retain(choice->request);
    loop->masks_awaited++;
    kl_mask_workers_post(loop->mask_workers, &choice->mask_job);
}

static void take_masks(kl_step_loop *loop) {
    kl_mask_workers_wait(loop->mask_workers, loop->masks_due);
    for (const kl_mask_job *job; (job = kl_mask_workers_take(loop->mask_workers));) {
        kl_choice *choice = job->owner;
        keel_request *request = choice->request;
        choice->sequence.paused = false;
        if (job->error.status != KEEL_OK && !choice->finished) {
            request->error = job->error;
            end_request(loop, request, KEEL_FINISH_ERROR);
        }
        loop->masks_awaited--;
        kl_request_drop(request);
    }
}

/* ---- Preparing a step ---- */

/* A request's cache hit is that of its first chunk. What its choices take from each other, or get
 * back after a preemption, does not count, and nor do resumed tokens. */
static void note_start(kl_step_loop *loop, keel_request *request, int32_t cached_tokens) {
    request->started = true;
    request->cached_tokens = KL_MIN(cached_tokens, (int32_t)request->options.prompt_count);
    loop->counts.prompt_tokens += request->options.prompt_count;
    loop->counts.cached_tokens += (uint64_t)request->cached_tokens;
}

static void add_row(kl_step_loop *loop, kl_choice *choice, int32_t position) {
    kl_flight *flight = loop->prepared;
    kl_step *step = &flight->step;
    const kl_sequence *sequence = &choice->sequence;
    kl_readout readout = {.row = step->row_count, .sample = &flight->samples[step->readout_count]};
    flight->tokens[step->row_count++] = position < sequence->length
                                            ? sequence->tokens[position]
                                            : kl_carried_token(choice->last_readout);
    if (!kl_choice_wants_row(choice, position, &readout)) return;
    if (choice->request->options.embedding) {
        readout.sample = NULL;
        readout.hidden =
            flight->hidden + (size_t)(step->segment_count - 1) * (size_t)loop->hidden_size;
    } else if (kl_request_copies_logits(choice->request)) {
        readout.logits =
            flight->logits + (size_t)flight->logits_rows_used++ * (size_t)loop->vocabulary;
    }
    flight->needs_host |= kl_choice_needs_host(choice);
    choice->last_readout = step->readout_count++;
    flight->readouts[choice->last_readout] = readout;
}

static void add_segment(kl_step_loop *loop, const kl_chunk *chunk) {
    kl_flight *flight = loop->prepared;
    kl_choice *choice = kl_choice_of(chunk->sequence);
    if (!choice->request->started) note_start(loop, choice->request, chunk->first_position);
    flight->segments[flight->step.segment_count++] = (kl_segment){
        .first_row = flight->step.row_count,
        .row_count = chunk->row_count,
        .first_position = chunk->first_position,
        .pages = chunk->sequence->pages,
        .state_source = chunk->state_source,
        .state_destination = chunk->state_destination,
    };
    for (int32_t i = 0; i < chunk->row_count; i++) add_row(loop, choice, chunk->first_position + i);
}

/* All wait for one that needs the host, whose speed would halve if it sat out such steps. */
static bool can_plan_ahead_of(const kl_step_loop *loop, const kl_flight *flight) {
    const int32_t readouts = flight->step.readout_count;
    return !flight->needs_host && readouts > 0 && readouts <= loop->backend->carried_readouts &&
           kl_scheduler_can_plan_ahead(&loop->scheduler);
}

void kl_step_loop_prepare(kl_step_loop *loop) {
    kl_scheduler *scheduler = &loop->scheduler;
    kl_flight *flight = &loop->flights[loop->in_flight == &loop->flights[0]];
    loop->prepared = flight;
    flight->step = (kl_step){
        .tokens = flight->tokens, .segments = flight->segments, .readouts = flight->readouts};
    flight->needs_host = false;
    flight->logits_rows_used = 0;
    if (loop->masks_awaited) take_masks(loop);
    if (loop->in_flight && !can_plan_ahead_of(loop, loop->in_flight)) return;
    kl_scheduler_plan(scheduler);
    flight->chunks = scheduler->chunks;
    for (int32_t i = 0; i < scheduler->chunk_count; i++) add_segment(loop, &scheduler->chunks[i]);
}

/* ---- Running it ---- */

static void deliver_chunk(kl_step_loop *loop, kl_chunk *chunk, const kl_readout *readouts,
                          int32_t readout_count) {
    kl_sequence *sequence = chunk->sequence;
    if (!sequence) return; /* it has ended since the step was planned */
    kl_choice *choice = kl_choice_of(sequence);
    if (readout_count) note_news(loop, choice->request);
    const int32_t length_before = sequence->length;
    kl_ending ending = {0};
    for (int32_t i = 0; i < readout_count; i++) {
        ending = kl_choice_take_readout(choice, &readouts[i]);
        if (ending.reason == KEEL_FINISH_ERROR) {
            end_request(loop, choice->request, KEEL_FINISH_ERROR);
            return;
        }
    }
    loop->counts.generated_tokens += (uint64_t)(sequence->length - length_before);
    kl_scheduler_commit(&loop->scheduler, chunk);
    /* Only a request that generates nothing is computed to its very end. */
    if (sequence->computed == sequence->max_length) ending = choice->foregone_ending;
    if (ending.reason != KEEL_FINISH_NONE) {
        end_choice(loop, choice, ending);
    } else if (choice->constraint.matcher && sequence->length > length_before) {
        ask_for_mask(loop, choice);
    }
}

static void deliver_step(kl_step_loop *loop, const kl_flight *flight) {
    const kl_step *step = &flight->step;
    int32_t end = 0;
    for (int32_t i = 0; i < step->segment_count; i++) {
        const int32_t first = end;
        const int32_t end_row = step->segments[i].first_row + step->segments[i].row_count;
        while (end < step->readout_count && step->readouts[end].row < end_row) end++;
        deliver_chunk(loop, &flight->chunks[i], step->readouts + first, end - first);
    }
    loop->counts.steps++;
    loop->counts.failed_steps = 0;
}

static void fail_step(kl_step_loop *loop, const kl_flight *flight, const keel_error *error) {
    if (!flight) return;
    for (int32_t i = 0; i < flight->step.segment_count; i++) {
        if (!flight->chunks[i].sequence) continue;
        keel_request *request = kl_choice_of(flight->chunks[i].sequence)->request;
        request->error = *error;
        end_request(loop, request, KEEL_FINISH_ERROR);
    }
    loop->counts.steps++;
    loop->counts.failed_steps++;
}

/* `earlier` was submitted in the last turn and `later` in this one. One of them may be NULL. */
static keel_status end_oldest_step(kl_step_loop *loop, kl_flight *earlier, kl_flight *later,
                                   keel_error *error) {
    kl_backend *backend = loop->backend;
    if (earlier && later) {
        KL_TRY(backend->methods->wait_for_earlier(backend, error));
        deliver_step(loop, earlier);
        loop->counts.overlapped_steps++;
        loop->in_flight = later;
    } else if (later && can_plan_ahead_of(loop, later)) {
        loop->in_flight = later;
    } else {
        KL_TRY(backend->methods->wait(backend, error));
        deliver_step(loop, earlier ? earlier : later);
    }
    return KEEL_OK;
}

bool kl_step_loop_run(kl_step_loop *loop) {
    kl_backend *backend = loop->backend;
    kl_flight *earlier = loop->in_flight;
    kl_flight *later = loop->prepared->step.row_count ? loop->prepared : NULL;
    /* A CPU does the whole step inside `submit`, which the readers should not have to wait for. */
    if (strcmp(backend->info.device, "cpu") == 0) announce_news(loop);
    const int64_t start = kl_nanoseconds();
    keel_error error;
    keel_status status = later ? backend->methods->submit(backend, &later->step, &error) : KEEL_OK;
    announce_news(loop);
    if (!earlier && !later) {
        loop->masks_due = start + IDLE_MASK_WAIT_NANOSECONDS;
        return loop->masks_awaited > 0;
    }
    const int32_t old_masks = loop->masks_awaited;
    loop->in_flight = NULL;
    if (status == KEEL_OK) status = end_oldest_step(loop, earlier, later, &error);
    if (status != KEEL_OK) {
        if (earlier) backend->methods->wait(backend, NULL); /* so that no result comes late */
        fail_step(loop, earlier, &error);
        fail_step(loop, later, &error);
    }
    if (loop->masks_awaited > old_masks) {
        const int64_t end = kl_nanoseconds();
        loop->masks_due = end + (end - start) / STEP_PARTS_PER_MASK_WAIT;
    }
    return true;
}
