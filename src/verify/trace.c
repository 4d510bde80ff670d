/* Builds a trace from what the observer reports. */
#include "verify/trace.h"

#include <math.h>
#include <stdlib.h>

#include "verify/failure.h"
#include "verify/npz.h"

/* As in a response's logits_hash, so the hash of a single row is that row's own. */
static const uint64_t HASH_FACTOR = 0x9e3779b97f4a7c15;

typedef struct recorder {
    trace *traced;
    json_t *ops;
    json_t *latest; /* from an op's name to its last entry */
    bool keeps_values;
    bool hashes_bf16; /* another device of this profile may have only that rounding */
    buffer rounded;   /* one row */
    size_t value_bytes;
    bool failed;
} recorder;

float round_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    if (!isnan(value)) memcpy(&value, &bits, sizeof bits);
    return value;
}

static trace_array *array_at(const trace *traced, size_t index) {
    const bool exists = index < traced->arrays.length / sizeof(trace_array);
    return exists ? (trace_array *)traced->arrays.data + index : NULL;
}

trace_array *trace_values(const trace *traced, const json_t *output) {
    const json_t *place = json_object_get(traced->places, document_text(output, "array"));
    return place ? array_at(traced, (size_t)json_integer_value(place)) : NULL;
}

trace_array *trace_add_values(trace *traced, const json_t *output) {
    const trace_array array = {.name = document_text(output, "array")};
    const size_t index = traced->arrays.length / sizeof array;
    if (!traced->places) traced->places = json_object();
    if (json_object_set_new(traced->places, array.name, json_integer((json_int_t)index)) != 0) {
        return NULL;
    }
    buffer_append(&traced->arrays, &array, sizeof array);
    return array_at(traced, index);
}

void trace_free(trace *traced) {
    for (size_t i = 0; array_at(traced, i); i++) buffer_free(&array_at(traced, i)->values);
    buffer_free(&traced->arrays);
    json_decref(traced->places);
    json_decref(traced->document);
    *traced = (trace){0};
}

/* ---- Entries ---- */

static void set(recorder *self, json_t *object, const char *key, json_t *value) {
    self->failed |= json_object_set_new(object, key, value) != 0;
}

static void append(recorder *self, json_t *object, const char *key, json_t *value) {
    self->failed |= json_array_append_new(json_object_get(object, key), value) != 0;
}

/* Names are unique: "NAME:1" is a second output, and "NAME@128" an op's later entry. */
static void add_array(recorder *self, json_t *output, const keel_op *op, size_t index,
                      bool is_later) {
    buffer name = {0};
    buffer_text(&name, op->name);
    if (index) buffer_format(&name, ":%zu", index);
    if (is_later) buffer_format(&name, "@%d", op->rows->position);
    set(self, output, "array", name.failed ? NULL : json_string(name.data));
    buffer_free(&name);
    self->failed |= !trace_add_values(self->traced, output);
}

static json_t *new_output(recorder *self, const keel_op *op, size_t index, bool is_later) {
    const keel_op_output *seen = op->outputs[index];
    json_t *output = json_pack("{si ss? sn}", "width", seen->width, "type", seen->type, "hash");
    if (!seen->values) return output;
    set(self, output, "not_finite_at", json_null());
    set(self, output, "row_hashes", json_array());
    if (self->hashes_bf16) set(self, output, "bf16_row_hashes", json_array());
    if (self->keeps_values) add_array(self, output, op, index, is_later);
    return output;
}

static json_t *new_entry(recorder *self, const keel_op *op, bool is_later) {
    json_t *shape = op->weight ? json_pack("[ii]", op->weight_rows, op->weight_columns) : NULL;
    json_t *entry =
        json_pack("{ss ss ss ss sb sb so ss? ss? so? so so si si s[] s[]}", "name", op->name,
                  "kind", op->kind, "kernel", op->kernel, "device", op->device, "head", op->head,
                  "unfused", op->unfused, "weight", document_string(op->weight), "stored_type",
                  op->stored_type, "computed_type", op->computed_type, "weight_shape", shape,
                  "norm", document_string(op->norm), "bias", document_string(op->bias),
                  "first_position", op->rows->position, "rows", 0, "input_widths", "outputs");
    for (size_t i = 0; i < op->input_count; i++) {
        append(self, entry, "input_widths", json_integer(op->input_widths[i]));
    }
    for (size_t i = 0; i < op->output_count; i++) {
        append(self, entry, "outputs", new_output(self, op, i, is_later));
    }
    return entry;
}

/* Whether these rows follow the entry's, and ran in the same way. */
static bool continues(const json_t *entry, const keel_op *op) {
    bool alike = strcmp(document_text(entry, "kernel"), op->kernel) == 0 &&
                 json_is_true(json_object_get(entry, "head")) == op->head &&
                 json_is_true(json_object_get(entry, "unfused")) == op->unfused;
    for (size_t i = 0; i < op->output_count; i++) {
        const json_t *output = json_array_get(json_object_get(entry, "outputs"), i);
        const char *type = op->outputs[i]->type;
        alike = alike && strcmp(document_text(output, "type"), type ? type : "") == 0;
    }
    return alike && document_integer(entry, "first_position") + document_integer(entry, "rows") ==
                        op->rows->position;
}

/* The entries of one op stay together, so that the list is in the order of the forward pass. */
static json_t *entry_for(recorder *self, const keel_op *op) {
    json_t *last = json_object_get(self->latest, op->name);
    if (last && continues(last, op)) return last;
    size_t place = json_array_size(self->ops);
    while (last && json_array_get(self->ops, place - 1) != last) place--;
    json_t *entry = new_entry(self, op, last != NULL);
    set(self, self->latest, op->name, json_incref(entry));
    self->failed |= json_array_insert_new(self->ops, place, entry) != 0;
    return self->failed ? NULL : entry;
}

/* ---- Rows ---- */

static uint64_t hash_as_bf16(recorder *self, const float *row, size_t width) {
    self->rounded.length = 0;
    buffer_append(&self->rounded, row, width * sizeof *row);
    self->failed |= self->rounded.failed;
    if (self->failed) return 0;
    float *rounded = (float *)self->rounded.data;
    for (size_t i = 0; i < width; i++) rounded[i] = round_to_bf16(row[i]);
    return keel_hash_logits(rounded, width);
}

static bool is_finite(const float *row, size_t width) {
    bool finite = true;
    for (size_t i = 0; i < width; i++) finite &= isfinite(row[i]) != 0;
    return finite;
}

static void add_rows(recorder *self, json_t *output, const keel_op *op,
                     const keel_op_output *seen) {
    const size_t width = (size_t)seen->width;
    trace_array *array = trace_values(self->traced, output);
    uint64_t hash = strtoull(document_text(output, "hash"), NULL, 16);
    for (size_t i = 0; i < op->row_count; i++) {
        const float *row = seen->values + i * seen->stride;
        hash = hash * HASH_FACTOR + seen->hashes[i];
        append(self, output, "row_hashes", document_hash(seen->hashes[i]));
        if (self->hashes_bf16) {
            append(self, output, "bf16_row_hashes", document_hash(hash_as_bf16(self, row, width)));
        }
        if (!is_finite(row, width) && json_is_null(json_object_get(output, "not_finite_at"))) {
            set(self, output, "not_finite_at", json_integer(op->rows[i].position));
        }
        if (!array) continue;
        buffer_append(&array->values, row, width * sizeof *row);
        self->value_bytes += width * sizeof *row;
        self->failed |= array->values.failed || self->value_bytes > NPZ_MOST_BYTES;
    }
    set(self, output, "hash", document_hash(hash));
}

static void record_op(void *argument, const keel_op *op) {
    recorder *self = argument;
    json_t *entry = self->failed ? NULL : entry_for(self, op);
    if (!entry) return;
    set(self, entry, "rows",
        json_integer(document_integer(entry, "rows") + (json_int_t)op->row_count));
    for (size_t i = 0; i < op->output_count; i++) {
        json_t *output = json_array_get(json_object_get(entry, "outputs"), i);
        if (op->outputs[i]->values) add_rows(self, output, op, op->outputs[i]);
    }
}

/* ---- The pass ---- */

static void count_kernels(recorder *self) {
    json_t *document = self->traced->document, *entry, *tally;
    set(self, document, "kernels", json_array());
    size_t index, place;
    json_array_foreach(self->ops, index, entry) {
        json_t *kernel = json_object_get(entry, "kernel"), *found = NULL;
        json_t *device = json_object_get(entry, "device");
        json_array_foreach(json_object_get(document, "kernels"), place, tally) {
            const bool same = json_equal(json_object_get(tally, "kernel"), kernel) &&
                              json_equal(json_object_get(tally, "device"), device);
            if (same) found = tally;
        }
        if (found) {
            set(self, found, "ops", json_integer(document_integer(found, "ops") + 1));
        } else {
            append(self, document, "kernels",
                   json_pack("{sO sO si}", "kernel", kernel, "device", device, "ops", 1));
        }
    }
}

static void start_document(recorder *self, const keel_runtime_info *runtime,
                           const trace_request *request) {
    json_t *document = self->traced->document = document_new(TRACE_FORMAT);
    set(self, document, "producer", json_sprintf("keel %s", keel_version()));
    set(self, document, "device", json_string(runtime->device));
    set(self, document, "device_name", document_string(runtime->device_name));
    set(self, document, "numerics", json_string(runtime->numerics));
    set(self, document, "numerics_version", json_integer(runtime->numerics_version));
    set(self, document, "dequantized", json_boolean(runtime->dequantized));
    set(self, document, "token_ids", document_ids(request->tokens, request->count));
    set(self, document, "ops", json_array());
    self->ops = json_object_get(document, "ops");
    self->hashes_bf16 = strcmp(runtime->numerics, "portable") != 0;
}

/* A long prompt goes a step at a time, as the context would cut it, so that a failure ends it. */
static keel_status run_rows(const recorder *self, keel_context *context, const keel_row *rows,
                            const trace_request *request, keel_error *error) {
    const size_t step = (size_t)keel_context_get_info(context)->max_num_batched_tokens;
    for (size_t done = 0, count; done < request->count && !self->failed; done += count) {
        count = done < request->prompt_count ? request->prompt_count - done : 1;
        if (count > step) count = step;
        VERIFY_TRY(keel_context_forward(context, rows + done, count, error));
    }
    return keel_context_synchronize(context, error);
}

static keel_status observe(recorder *self, keel_context *context, const trace_request *request,
                           keel_error *error) {
    const keel_runtime_info *runtime = keel_context_get_info(context);
    if (request->count > (size_t)runtime->max_model_len) {
        return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                              "the prompt has %zu tokens, and the context holds %d", request->count,
                              runtime->max_model_len);
    }
    start_document(self, runtime, request);
    const keel_observer observer = {.size = sizeof observer,
                                    .on_op = record_op,
                                    .argument = self,
                                    .every_output = request->every_output};
    VERIFY_TRY(keel_context_observe(context, &observer, error));
    keel_row *rows = calloc(request->count, sizeof *rows);
    if (!rows) return VERIFY_FAIL_MEMORY(error);
    for (size_t i = 0; i < request->count; i++) {
        rows[i] = (keel_row){request->tokens[i], (int32_t)i, 0, i + 1 >= request->prompt_count};
    }
    const keel_status status = run_rows(self, context, rows, request, error);
    free(rows);
    return status;
}

keel_status trace_run(keel_model *model, const keel_options *options, const trace_request *request,
                      trace *traced, keel_error *error) {
    *traced = (trace){0};
    keel_context *context;
    VERIFY_TRY(keel_context_create(model, options, &context, error));
    recorder self = {
        .traced = traced, .latest = json_object(), .keeps_values = request->keeps_values};
    const keel_status status = observe(&self, context, request, error);
    keel_context_destroy(context);
    buffer_free(&self.rounded);
    json_decref(self.latest);
    VERIFY_TRY(status);
    if (self.value_bytes > NPZ_MOST_BYTES) {
        return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                              "the values take more than 2 GiB; trace a shorter prompt");
    }
    count_kernels(&self);
    return self.failed ? VERIFY_FAIL_MEMORY(error) : KEEL_OK;
}
