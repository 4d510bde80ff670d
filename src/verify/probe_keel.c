/* The probe's engine over Keel's own row-level API. */
#include "verify/failure.h"
#include "verify/probe_rows.h"

typedef struct keel_rows {
    probe_engine engine;
    keel_model *model;
    const keel_tokenizer *tokenizer;
    keel_options options;
    probe_record *record;
    receipt *kept;
    keel_context *context;
} keel_rows;

static keel_rows *own(probe_engine *engine) {
    return (keel_rows *)engine;
}

static keel_status tokenize(probe_engine *engine, const char *text, int32_t *tokens,
                            int32_t capacity, int32_t *count, keel_error *error) {
    int32_t *all;
    size_t found;
    VERIFY_TRY(keel_tokenizer_encode(own(engine)->tokenizer, text, strlen(text),
                                     KEEL_ENCODE_ADD_SPECIAL, &all, &found, error));
    *count = (int32_t)found;
    for (int32_t i = 0; i < *count && i < capacity; i++) tokens[i] = all[i];
    keel_free(all);
    return KEEL_OK;
}

static void count_op(void *argument, const keel_op *op) {
    const probe_counter *counter = argument;
    counter->count(counter->argument, op->kernel);
}

static keel_status start(probe_engine *engine, const probe_shape *shape, probe_counter *counter,
                         keel_error *error) {
    keel_rows *self = own(engine);
    const int32_t context_length = keel_model_get_info(self->model)->context_length;
    if (shape->longest > context_length) {
        return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                              "a prompt has %d tokens, and the model's context is %d",
                              shape->longest, context_length);
    }
    if (!self->options.max_num_seqs) self->options.max_num_seqs = shape->sequences;
    if (!self->options.max_model_len) self->options.max_model_len = shape->longest;
    VERIFY_TRY(keel_context_create(self->model, &self->options, &self->context, error));
    const keel_runtime_info *runtime = keel_context_get_info(self->context);
    snprintf(engine->device, sizeof engine->device, "%s (%s), numerics %s v%d", runtime->device,
             runtime->device_name, runtime->numerics, runtime->numerics_version);
    if (runtime->notice) {
        probe_record_set(self->record, self->record->document, "notice",
                         document_string(runtime->notice));
    }
    receipt_add_runtime(self->kept, runtime, &self->options);
    if (!counter) return KEEL_OK;
    const keel_observer observer = {
        .size = sizeof observer, .on_op = count_op, .argument = counter};
    const keel_status status = keel_context_observe(self->context, &observer, error);
    return status == KEEL_UNSUPPORTED ? KEEL_OK : status; /* the receipt then has no counts */
}

static keel_status forward(probe_engine *engine, const keel_row *rows, size_t count,
                           keel_error *error) {
    return keel_context_forward(own(engine)->context, rows, count, error);
}

static keel_status synchronize(probe_engine *engine, keel_error *error) {
    return keel_context_synchronize(own(engine)->context, error);
}

static keel_status get_logits(probe_engine *engine, size_t row, const float **logits,
                              keel_error *error) {
    return keel_context_get_logits(own(engine)->context, row, logits, error);
}

static void stop(probe_engine *engine) {
    keel_context_destroy(own(engine)->context);
    own(engine)->context = NULL;
}

keel_status probe_keel(keel_model *model, const keel_options *options,
                       const probe_settings *settings, probe_record *record, receipt *kept,
                       keel_error *error) {
    keel_rows self = {.model = model, .options = *options, .record = record, .kept = kept};
    VERIFY_TRY(keel_model_get_tokenizer(model, &self.tokenizer, error));
    self.engine = (probe_engine){.name = "keel",
                                 .vocabulary = keel_model_get_info(model)->vocabulary_size,
                                 .tokenize = self.tokenizer ? tokenize : NULL,
                                 .start = start,
                                 .forward = forward,
                                 .synchronize = synchronize,
                                 .logits = get_logits,
                                 .stop = stop};
    probe_record_set(record, record->document, "graphs", json_boolean(!options->enforce_eager));
    return probe_rows(&self.engine, settings, record, kept, error);
}
