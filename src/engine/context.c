/* The row-level API: the caller's batches, cut into steps and grouped by sequence. */
#include <stdlib.h>

#include "backends/backend.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "base/options.h"
#include "base/sizes.h"
#include "engine/page_pool.h"
#include "engine/start_up.h"
#include "models/model.h"

#define REFUSE(field, ...) KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, field, __VA_ARGS__)

typedef struct sequence_state {
    int32_t length, page_count;
    int32_t *pages;      /* room for max_model_len positions */
    int32_t *tokens;     /* [max_model_len], kept only by a model with recurrent layers */
    int32_t pending;     /* its rows in the batch being checked; zero between calls */
    kl_segment *segment; /* its rows in the step being built; NULL between steps */
} sequence_state;

struct keel_context {
    kl_backend *backend;
    const kl_plan *plan;
    kl_observer *observer; /* or NULL */
    int32_t vocabulary;
    bool lacks_head;
    kl_page_pool pool;
    sequence_state *sequences; /* [max_num_seqs] */
    int32_t *page_tables;      /* what their `pages` point into */
    int32_t *histories;        /* and their `tokens` */

    int32_t *tokens;      /* [max_num_batched_tokens] */
    kl_segment *segments; /* [max_num_seqs] */
    kl_readout *readouts; /* [max_num_batched_tokens] */

    size_t batch_size;  /* of the last batch */
    float **row_logits; /* [row_capacity]: where each of its rows' logits go, or NULL */
    float *logits;      /* [logits_capacity][vocabulary] */
    size_t row_capacity, logits_capacity;
};

static keel_status keep_histories(keel_context *context, keel_error *error) {
    const keel_runtime_info *info = &context->backend->info;
    const size_t seats = (size_t)info->max_num_seqs, length = (size_t)info->max_model_len;
    context->histories = calloc(seats * length, sizeof *context->histories);
    if (!context->histories) return KL_FAIL_MEMORY(error);
    for (size_t i = 0; i < seats; i++)
        context->sequences[i].tokens = context->histories + i * length;
    return KEEL_OK;
}

static keel_status load(keel_context *context, keel_model *model, const keel_options *given,
                        keel_error *error) {
    keel_options options = {0};
    if (given) KL_TRY(kl_copy_options(&options, sizeof options, given, error));
    options.size = sizeof options;
    options.disable_prefix_caching = true; /* so no state slot is set aside for snapshots */
    const keel_model_info *model_info = keel_model_get_info(model);
    context->vocabulary = model_info->vocabulary_size;
    context->lacks_head = model_info->lacks_head;
    context->plan = kl_model_plan(model);
    KL_TRY(kl_start_backend(model, &options, &context->backend, error));
    const keel_runtime_info *info = &context->backend->info;
    const size_t rows = (size_t)info->max_num_batched_tokens, seats = (size_t)info->max_num_seqs;
    const size_t table_size = (size_t)KL_CEIL_DIV(info->max_model_len, info->block_size);
    context->sequences = calloc(seats, sizeof *context->sequences);
    context->page_tables = calloc(seats * table_size, sizeof *context->page_tables);
    context->tokens = calloc(rows, sizeof *context->tokens);
    context->segments = calloc(seats, sizeof *context->segments);
    context->readouts = calloc(rows, sizeof *context->readouts);
    if (!context->sequences || !context->page_tables || !context->tokens || !context->segments ||
        !context->readouts) {
        return KL_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < seats; i++) {
        context->sequences[i].pages = context->page_tables + i * table_size;
    }
    if (info->num_state_slots) KL_TRY(keep_histories(context, error));
    return kl_page_pool_init(&context->pool, info->num_blocks, error);
}

keel_status keel_context_create(keel_model *model, const keel_options *options,
                                keel_context **context, keel_error *error) {
    *context = calloc(1, sizeof **context);
    if (!*context) return KL_FAIL_MEMORY(error);
    const fenv_t host_mode = kl_enter_default_float_mode();
    const keel_status status = load(*context, model, options, error);
    kl_restore_float_mode(&host_mode);
    if (status != KEEL_OK) {
        keel_context_destroy(*context);
        *context = NULL;
    }
    return status;
}

void keel_context_destroy(keel_context *context) {
    if (!context) return;
    if (context->backend) {
        keel_context_synchronize(context, NULL);
        kl_backend_destroy(context->backend);
    }
    kl_observer_destroy(context->observer);
    kl_page_pool_free(&context->pool);
    free(context->sequences);
    free(context->page_tables);
    free(context->histories);
    free(context->tokens);
    free(context->segments);
    free(context->readouts);
    free(context->row_logits);
    free(context->logits);
    free(context);
}

const keel_runtime_info *keel_context_get_info(const keel_context *context) {
    return &context->backend->info;
}

keel_status keel_context_synchronize(keel_context *context, keel_error *error) {
    const keel_status status = context->backend->methods->wait(context->backend, error);
    if (status != KEEL_OK) context->batch_size = 0; /* its logits never came */
    return status;
}

/* Takes or gives back pages to fit. */
static void set_length(keel_context *context, sequence_state *sequence, int32_t length) {
    const int32_t page_count = KL_CEIL_DIV(length, context->backend->info.block_size);
    while (sequence->page_count < page_count) {
        sequence->pages[sequence->page_count++] = kl_page_pool_take(&context->pool);
    }
    while (sequence->page_count > page_count) {
        kl_page_pool_release(&context->pool, sequence->pages[--sequence->page_count], false);
    }
    sequence->length = length;
}

/* ---- Checking a batch ---- */

static keel_status check_sequence(const keel_context *context, int32_t sequence,
                                  keel_error *error) {
    const int32_t count = context->backend->info.max_num_seqs;
    if (sequence >= 0 && sequence < count) return KEEL_OK;
    return REFUSE("sequence", "the sequence must be from 0 to %d (see max_num_seqs), not %d",
                  count - 1, sequence);
}

static keel_status check_row(const keel_context *context, const keel_row *row, keel_error *error) {
    KL_TRY(check_sequence(context, row->sequence, error));
    const sequence_state *sequence = &context->sequences[row->sequence];
    const int32_t next = sequence->length + sequence->pending;
    if (row->token < 0 || row->token >= context->vocabulary) {
        return REFUSE("token", "the token must be from 0 to %d, not %d", context->vocabulary - 1,
                      row->token);
    }
    if (row->wants_logits != 0 && row->wants_logits != 1) {
        return REFUSE("wants_logits", "wants_logits must be 0 or 1, not %d", row->wants_logits);
    }
    if (row->wants_logits && context->lacks_head) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "wants_logits",
                             "this model has no head, so it gives no logits");
    }
    if (row->position != next) {
        return REFUSE("position", "the next position of sequence %d is %d, not %d", row->sequence,
                      next, row->position);
    }
    if (next == context->backend->info.max_model_len) {
        return REFUSE("position", "sequence %d is full at %d tokens (see max_model_len)",
                      row->sequence, next);
    }
    return KEEL_OK;
}

static keel_status check_batch(keel_context *context, const keel_row *rows, size_t count,
                               keel_error *error) {
    if (count && !rows) return REFUSE("rows", "rows is NULL but the count is %zu", count);
    keel_status status = KEEL_OK;
    size_t passed = 0, new_pages = 0;
    for (; passed < count; passed++) {
        status = check_row(context, &rows[passed], error);
        if (status != KEEL_OK) break;
        context->sequences[rows[passed].sequence].pending++;
        new_pages += rows[passed].position % context->backend->info.block_size == 0;
    }
    for (size_t i = 0; i < passed; i++) context->sequences[rows[i].sequence].pending = 0;
    if (status != KEEL_OK) {
        kl_prefix_error(error, "row %zu", passed);
        return status;
    }
    const int32_t available = kl_page_pool_available(&context->pool);
    if (new_pages <= (size_t)available) return KEEL_OK;
    return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "num_blocks",
                         "the batch needs %zu more KV pages but %d are free; truncate a sequence "
                         "or raise num_blocks",
                         new_pages, available);
}

/* ---- Running a batch ---- */

/* Gives each row that wants logits a place for them. A failure leaves the last batch's alone. */
static keel_status place_logits(keel_context *context, const keel_row *rows, size_t count,
                                keel_error *error) {
    const size_t width = (size_t)context->vocabulary;
    size_t wanted = 0;
    for (size_t i = 0; i < count; i++) wanted += rows[i].wants_logits != 0;
    if (count > context->row_capacity) {
        float **row_logits = reallocarray(context->row_logits, count, sizeof *row_logits);
        if (!row_logits) return KL_FAIL_MEMORY(error);
        context->row_logits = row_logits;
        context->row_capacity = count;
    }
    if (wanted > context->logits_capacity) {
        KL_TRY(keel_context_synchronize(context, error)); /* steps may still write the old rows */
        float *logits = calloc(wanted, width * sizeof *logits);
        if (!logits) {
            return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "wants_logits",
                                 "out of memory for %zu rows of logits", wanted);
        }
        free(context->logits);
        context->logits = logits;
        context->logits_capacity = wanted;
    }
    for (size_t i = 0, used = 0; i < count; i++) {
        context->row_logits[i] = rows[i].wants_logits ? context->logits + used++ * width : NULL;
    }
    context->batch_size = count;
    return KEEL_OK;
}

/* A segment with no rows yet. Each sequence has the state slot of its own number. */
static kl_segment segment_at(const keel_context *context, int32_t sequence, int32_t position) {
    return (kl_segment){.first_position = position,
                        .pages = context->sequences[sequence].pages,
                        .state_source = sequence,
                        .state_destination = sequence};
}

/* Makes a segment for each sequence among the rows, and gives their number. */
static int32_t group_rows(keel_context *context, const keel_row *rows, int32_t count) {
    int32_t segment_count = 0;
    for (int32_t i = 0; i < count; i++) {
        sequence_state *sequence = &context->sequences[rows[i].sequence];
        if (!sequence->segment) {
            sequence->segment = &context->segments[segment_count++];
            *sequence->segment = segment_at(context, rows[i].sequence, rows[i].position);
        }
        if (sequence->tokens) sequence->tokens[rows[i].position] = rows[i].token;
        sequence->segment->row_count++;
        set_length(context, sequence, rows[i].position + 1);
    }
    for (int32_t i = 1; i < segment_count; i++) {
        const kl_segment *before = &context->segments[i - 1];
        context->segments[i].first_row = before->first_row + before->row_count;
    }
    return segment_count;
}

static keel_status submit_step(keel_context *context, const keel_row *rows,
                               float *const *row_logits, int32_t count, keel_error *error) {
    kl_step step = {
        .row_count = count,
        .segment_count = group_rows(context, rows, count),
        .tokens = context->tokens,
        .segments = context->segments,
        .readouts = context->readouts,
    };
    for (int32_t i = 0; i < count; i++) {
        const kl_segment *segment = context->sequences[rows[i].sequence].segment;
        const int32_t row = segment->first_row + rows[i].position - segment->first_position;
        context->tokens[row] = rows[i].token;
        if (context->observer) context->observer->step_rows[row] = rows[i];
        context->readouts[row] = (kl_readout){.row = row, .logits = row_logits[i]};
    }
    for (int32_t i = 0; i < count; i++) {
        context->sequences[rows[i].sequence].segment = NULL;
        if (context->readouts[i].logits) {
            context->readouts[step.readout_count++] = context->readouts[i];
        }
    }
    return context->backend->methods->submit(context->backend, &step, error);
}

static keel_status submit_batch(keel_context *context, const keel_row *rows, size_t count,
                                keel_error *error) {
    const size_t step_size = (size_t)context->backend->info.max_num_batched_tokens;
    for (size_t first = 0; first < count; first += step_size) {
        const int32_t row_count = (int32_t)KL_MIN(step_size, count - first);
        KL_TRY(submit_step(context, rows + first, context->row_logits + first, row_count, error));
    }
    return KEEL_OK;
}

static void take_back_batch(keel_context *context, const keel_row *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sequence_state *sequence = &context->sequences[rows[i].sequence];
        set_length(context, sequence, KL_MIN(sequence->length, rows[i].position));
    }
    context->batch_size = 0;
}

keel_status keel_context_forward(keel_context *context, const keel_row *rows, size_t count,
                                 keel_error *error) {
    KL_TRY(check_batch(context, rows, count, error));
    KL_TRY(place_logits(context, rows, count, error));
    const keel_status status = submit_batch(context, rows, count, error);
    if (status != KEEL_OK) take_back_batch(context, rows, count);
    return status;
}

keel_status keel_context_get_logits(keel_context *context, size_t row, const float **logits,
                                    keel_error *error) {
    *logits = NULL;
    if (row >= context->batch_size) {
        return REFUSE("row", "there is no row %zu: the last batch had %zu", row,
                      context->batch_size);
    }
    if (!context->row_logits[row]) return REFUSE("row", "row %zu did not set wants_logits", row);
    KL_TRY(keel_context_synchronize(context, error));
    *logits = context->row_logits[row];
    return KEEL_OK;
}

static keel_status recompute_state(keel_context *context, int32_t sequence, keel_error *error) {
    const sequence_state *state = &context->sequences[sequence];
    const int32_t step_size = context->backend->info.max_num_batched_tokens;
    for (int32_t position = 0; position < state->length; position += step_size) {
        kl_segment segment = segment_at(context, sequence, position);
        segment.row_count = KL_MIN(step_size, state->length - position);
        const kl_step step = {.row_count = segment.row_count,
                              .segment_count = 1,
                              .tokens = state->tokens + position,
                              .segments = &segment,
                              .readouts = context->readouts};
        KL_TRY(context->backend->methods->submit(context->backend, &step, error));
    }
    return KEEL_OK;
}

keel_status keel_context_truncate(keel_context *context, int32_t sequence, int32_t length,
                                  keel_error *error) {
    KL_TRY(check_sequence(context, sequence, error));
    sequence_state *state = &context->sequences[sequence];
    if (length < 0 || length > state->length) {
        return REFUSE("length", "sequence %d holds %d tokens and cannot be cut to %d", sequence,
                      state->length, length);
    }
    if (length == state->length) return KEEL_OK;
    set_length(context, state, length);
    return state->tokens ? recompute_state(context, sequence, error) : KEEL_OK;
}

keel_status keel_context_observe(keel_context *context, const keel_observer *observer,
                                 keel_error *error) {
    kl_backend *backend = context->backend;
    if (!backend->methods->observe) {
        return KL_FAIL(error, KEEL_UNSUPPORTED, "the %s cannot be observed",
                       backend->info.device_name);
    }
    KL_TRY(keel_context_synchronize(context, error));
    kl_observer *next = NULL;
    if (observer) KL_TRY(kl_observer_create(observer, context->plan, &backend->info, &next, error));
    const keel_status status = backend->methods->observe(backend, next, error);
    kl_observer_destroy(status == KEEL_OK ? context->observer : next);
    if (status == KEEL_OK) context->observer = next;
    return status;
}
