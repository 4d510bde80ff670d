#include "engine/step_loop.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"

/* The prompt rows in a step whose whole logits may come to the host. A row is 600 kB at Qwen's
 * vocabulary, so a full step of them would take gigabytes. */
enum { RATIONED_ROWS = 32 };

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

keel_status kl_step_loop_init(kl_step_loop *loop, kl_backend *backend, const kl_plan *plan,
                              bool caches_prefixes, keel_error *error) {
    const keel_runtime_info *info = &backend->info;
    const int32_t vocabulary = kl_plan_vocabulary(plan);
    const size_t rows = (size_t)info->max_num_batched_tokens, seats = (size_t)info->max_num_seqs;
    *loop = (kl_step_loop){
        .backend = backend,
        .vocabulary = vocabulary,
        .tokens = calloc(rows, sizeof *loop->tokens),
        .segments = calloc(seats, sizeof *loop->segments),
        .readouts = calloc(rows, sizeof *loop->readouts),
        .samples = calloc(rows, sizeof *loop->samples),
        .logits = malloc((seats + RATIONED_ROWS) * (size_t)vocabulary * sizeof *loop->logits),
    };
    STAILQ_INIT(&loop->news);
    if (!loop->tokens || !loop->segments || !loop->readouts || !loop->samples || !loop->logits) {
        return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                       "out of memory for a step's results; lower --max-num-seqs");
    }
    const kl_scheduler_limits limits = {
        .max_sequences = info->max_num_seqs,
        .max_rows = info->max_num_batched_tokens,
        .max_rationed_rows = RATIONED_ROWS,
        .page_size = info->block_size,
        .page_count = info->num_blocks,
        .caches_prefixes = caches_prefixes && !info->num_state_slots,
        .costly_depth = costly_depth(plan),
        .state_count = info->num_state_slots,
    };
    return kl_scheduler_init(&loop->scheduler, &limits, error);
}

void kl_step_loop_free(kl_step_loop *loop) {
    kl_scheduler_free(&loop->scheduler);
    free(loop->tokens);
    free(loop->segments);
    free(loop->readouts);
    free(loop->samples);
    free(loop->logits);
}

keel_engine_stats kl_step_loop_stats(const kl_step_loop *loop) {
    const kl_scheduler *scheduler = &loop->scheduler;
    return (keel_engine_stats){
        .running = scheduler->running_count,
        .waiting = scheduler->waiting_count,
        .used_blocks = scheduler->pool.held_count,
        .cached_blocks = scheduler->pool.idle_count,
        .steps = loop->steps,
        .prompt_tokens = loop->prompt_tokens,
        .cached_tokens = loop->cached_tokens,
        .generated_tokens = loop->generated_tokens,
        .preemptions = scheduler->preemptions,
        .failed_steps = loop->failed_steps,
    };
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

/* ---- Preparing a step ---- */

/* A request's cache hit is that of its first chunk. What its choices take from each other, or get
 * back after a preemption, does not count. */
static void note_start(kl_step_loop *loop, keel_request *request, int32_t cached_tokens) {
    request->started = true;
    request->cached_tokens = cached_tokens;
    loop->prompt_tokens += request->options.prompt_count;
    loop->cached_tokens += (uint64_t)cached_tokens;
}

static void add_row(kl_step_loop *loop, const kl_choice *choice, int32_t position) {
    kl_step *step = &loop->step;
    kl_readout readout = {.row = step->row_count, .sample = &loop->samples[step->readout_count]};
    loop->tokens[step->row_count++] = choice->sequence.tokens[position];
    if (!kl_choice_wants_row(choice, position, &readout)) return;
    if (kl_request_copies_logits(choice->request)) {
        readout.logits = loop->logits + (size_t)loop->logits_rows_used++ * (size_t)loop->vocabulary;
    }
    loop->readouts[step->readout_count++] = readout;
}

static void add_segment(kl_step_loop *loop, const kl_chunk *chunk) {
    const kl_sequence *sequence = chunk->sequence;
    const kl_choice *choice = kl_choice_of(chunk->sequence);
    if (!choice->request->started) note_start(loop, choice->request, sequence->computed);
    loop->segments[loop->step.segment_count++] = (kl_segment){
        .first_row = loop->step.row_count,
        .row_count = chunk->row_count,
        .first_position = sequence->computed,
        .pages = sequence->pages,
        .state_source = sequence->state,
        .state_destination = sequence->state,
    };
    for (int32_t i = 0; i < chunk->row_count; i++) add_row(loop, choice, sequence->computed + i);
}

void kl_step_loop_prepare(kl_step_loop *loop) {
    kl_scheduler *scheduler = &loop->scheduler;
    kl_scheduler_plan(scheduler);
    loop->step =
        (kl_step){.tokens = loop->tokens, .segments = loop->segments, .readouts = loop->readouts};
    loop->logits_rows_used = 0;
    for (int32_t i = 0; i < scheduler->chunk_count; i++) add_segment(loop, &scheduler->chunks[i]);
}

/* ---- Running it ---- */

static void deliver_chunk(kl_step_loop *loop, const kl_chunk *chunk, const kl_readout *readouts,
                          int32_t readout_count) {
    kl_sequence *sequence = chunk->sequence;
    kl_choice *choice = kl_choice_of(sequence);
    if (choice->finished) return; /* another choice has just failed the request */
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
    loop->generated_tokens += (uint64_t)(sequence->length - length_before);
    kl_scheduler_commit(&loop->scheduler, chunk);
    /* Only a request that generates nothing is computed to its very end. */
    if (sequence->computed == sequence->max_length) ending.reason = KEEL_FINISH_LENGTH;
    if (ending.reason != KEEL_FINISH_NONE) end_choice(loop, choice, ending);
}

static void deliver_step(kl_step_loop *loop) {
    const kl_step *step = &loop->step;
    int32_t end = 0;
    for (int32_t i = 0; i < step->segment_count; i++) {
        const int32_t first = end;
        const int32_t end_row = step->segments[i].first_row + step->segments[i].row_count;
        while (end < step->readout_count && step->readouts[end].row < end_row) end++;
        deliver_chunk(loop, &loop->scheduler.chunks[i], step->readouts + first, end - first);
    }
}

static void fail_step(kl_step_loop *loop, const keel_error *error) {
    for (int32_t i = 0; i < loop->scheduler.chunk_count; i++) {
        keel_request *request = kl_choice_of(loop->scheduler.chunks[i].sequence)->request;
        request->error = *error;
        end_request(loop, request, KEEL_FINISH_ERROR);
    }
}

void kl_step_loop_run(kl_step_loop *loop) {
    kl_backend *backend = loop->backend;
    /* A CPU does the whole step inside `submit`, which the readers should not have to wait for. */
    if (!loop->step.row_count || strcmp(backend->info.device, "cpu") == 0) announce_news(loop);
    if (!loop->step.row_count) return;
    keel_error error;
    keel_status status = backend->methods->submit(backend, &loop->step, &error);
    announce_news(loop);
    if (status == KEEL_OK) status = backend->methods->wait(backend, &error);
    loop->steps++;
    loop->failed_steps = status == KEEL_OK ? 0 : loop->failed_steps + 1;
    if (status == KEEL_OK) {
        deliver_step(loop);
    } else {
        fail_step(loop, &error);
    }
}
