/* Two probe records, sample by sample. */
#include <math.h>

#include "verify/failure.h"
#include "verify/probe_distance.h"

typedef struct comparison {
    probe_record a, b;
    finding *found;
    size_t paired, differing;
    probe_result result;
    float logprob_gap;
    json_t *first_difference;
} comparison;

typedef struct sample_name {
    char text[128];
} sample_name;

/* An engine's samples pair whichever way ran first; a server's have run in both orders. */
static sample_name name_of(const probe_record *record, size_t index) {
    const json_t *sample = json_array_get(record->samples, index);
    char order[48] = "";
    if (!record->logits)
        snprintf(order, sizeof order, " (%s first)", document_text(sample, "first"));
    sample_name name;
    snprintf(name.text, sizeof name.text, "%.32s%s, repeat %lld, prompt %lld",
             document_text(sample, "way"), order, document_integer(sample, "repeat"),
             document_integer(sample, "prompt"));
    return name;
}

static json_t *locate_in_logits(comparison *self, size_t a_sample, size_t b_sample, size_t token) {
    const size_t width = self->a.vocabulary;
    const float a = self->a.logits[a_sample * width + token];
    const float b = self->b.logits[b_sample * width + token];
    const json_int_t prompt = document_integer(json_array_get(self->a.samples, a_sample), "prompt");
    const json_t *prompts = json_object_get(self->a.document, "prompts");
    const json_int_t length = (json_int_t)json_array_size(json_array_get(prompts, (size_t)prompt));
    buffer_format(&self->found->text, ": lm_head at position %lld, element %zu: %.9g and %.9g",
                  length - 1, token, a, b);
    return json_pack("{ss sI sI so so}", "op", "lm_head", "position", length - 1, "element",
                     (json_int_t)token, "a", document_float(a), "b", document_float(b));
}

static json_t *locate_in_logprobs(comparison *self, size_t a_sample, size_t b_sample,
                                  size_t place) {
    json_t *a = json_object_get(json_array_get(self->a.samples, a_sample), "logprobs");
    json_t *b = json_object_get(json_array_get(self->b.samples, b_sample), "logprobs");
    json_t *location = json_pack("{sI sO? sO?}", "position", (json_int_t)place, "a",
                                 json_array_get(a, place), "b", json_array_get(b, place));
    buffer *text = &self->found->text;
    buffer_format(text, ": generated token %zu\n  ", place);
    document_print(text, json_object_get(location, "a"));
    buffer_text(text, "\n  ");
    document_print(text, json_object_get(location, "b"));
    return location;
}

static keel_status note_first(comparison *self, size_t a_sample, size_t b_sample,
                              probe_distance distance, keel_error *error) {
    buffer *text = &self->found->text;
    buffer_format(text, "First difference: %s", name_of(&self->a, a_sample).text);
    if (distance.equal) {
        buffer_text(text, ": both have invalid values");
        self->first_difference = json_object();
    } else {
        self->first_difference = (self->a.logits ? locate_in_logits : locate_in_logprobs)(
            self, a_sample, b_sample, distance.first);
    }
    if (distance.mismatch) buffer_format(text, "\n  %s", distance.mismatch);
    buffer_text(text, "\n");
    const json_t *sample = json_array_get(self->a.samples, a_sample);
    json_t *place = json_pack(
        "{ss ss sI sI so}", "way", document_text(sample, "way"), "first",
        document_text(sample, "first"), "repeat", document_integer(sample, "repeat"), "prompt",
        document_integer(sample, "prompt"), "logprob_gap", document_float(distance.logprob_gap));
    if (json_object_update_new(self->first_difference, place) == 0) return KEEL_OK;
    return VERIFY_FAIL_MEMORY(error);
}

static keel_status compare_samples(comparison *self, json_t *index, keel_error *error) {
    for (size_t i = 0; i < json_array_size(self->b.samples); i++) {
        const sample_name name = name_of(&self->b, i);
        if (json_object_set_new_nocheck(index, name.text, json_integer((json_int_t)i)) != 0) {
            return VERIFY_FAIL_MEMORY(error);
        }
    }
    for (size_t i = 0; i < json_array_size(self->a.samples); i++) {
        const json_t *match = json_object_get(index, name_of(&self->a, i).text);
        if (!match) continue;
        const size_t j = (size_t)json_integer_value(match);
        const probe_distance distance = probe_measure(&self->a, i, &self->b, j, PROBE_DRIFT_LIMIT);
        self->paired++;
        if (distance.result == PROBE_IDENTICAL) continue;
        if (!self->differing++) VERIFY_TRY(note_first(self, i, j, distance, error));
        if (distance.result > self->result) self->result = distance.result;
        if (isnan(distance.logprob_gap) || distance.logprob_gap > self->logprob_gap) {
            self->logprob_gap = distance.logprob_gap;
        }
    }
    return self->paired ? KEEL_OK : VERIFY_FAIL(error, "the records have no sample in common");
}

static keel_status check_alike(const comparison *self, keel_error *error) {
    if (!self->a.logits != !self->b.logits) {
        return VERIFY_FAIL(error, "one record has an engine's logits and the other a server's "
                                  "logprobs, which cannot be compared");
    }
    if (self->a.vocabulary != self->b.vocabulary) {
        return VERIFY_FAIL(error, "the records have vocabularies of %zu and %zu tokens",
                           self->a.vocabulary, self->b.vocabulary);
    }
    const json_t *prompts = json_object_get(self->a.document, "prompts");
    if (json_equal(prompts, json_object_get(self->b.document, "prompts"))) return KEEL_OK;
    return VERIFY_FAIL(error,
                       "the records have different prompts; use the same flags and tokenizer");
}

static keel_status conclude(comparison *self, keel_error *error) {
    finding *found = self->found;
    const char *result = probe_result_name(self->result);
    const char *a = document_text(self->a.document, "verdict");
    const char *b = document_text(self->b.document, "verdict");
    found->passed = !self->differing;
    buffer_format(&found->text, "%s: %zu of %zu paired samples differ", result, self->differing,
                  self->paired);
    if (self->logprob_gap > 0)
        buffer_format(&found->text, ", by up to %.3g nats", self->logprob_gap);
    buffer_format(&found->text, "\nThe probes' own verdicts were %s and %s.\n", a, b);
    found->json = json_pack("{ss sI sI so sO? s[ss]}", "result", result, "paired",
                            (json_int_t)self->paired, "differing", (json_int_t)self->differing,
                            "logprob_gap", document_float(self->logprob_gap), "first_difference",
                            self->first_difference, "verdicts", a, b);
    return found->json ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

keel_status probe_compare(const char *a, const char *b, finding *found, keel_error *error) {
    *found = (finding){0};
    comparison self = {.found = found};
    json_t *index = json_object();
    keel_status status = probe_record_read(a, &self.a, error);
    if (status == KEEL_OK) status = probe_record_read(b, &self.b, error);
    if (status == KEEL_OK) status = check_alike(&self, error);
    if (status == KEEL_OK) status = compare_samples(&self, index, error);
    if (status == KEEL_OK) status = conclude(&self, error);
    json_decref(index);
    json_decref(self.first_difference);
    probe_record_free(&self.a);
    probe_record_free(&self.b);
    return status;
}
