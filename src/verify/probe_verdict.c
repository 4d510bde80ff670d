#include "verify/probe_verdict.h"

#include <math.h>
#include <string.h>

#include "verify/probe_plan.h"

enum { ORDERS = 2 };

typedef struct way_summary {
    const json_t *example; /* its first sample */
    probe_result result;
    float logprob_gap;
    bool varies; /* from one repeat to another */
} way_summary;

typedef struct judgement {
    probe_record *record;
    probe_standard standard;
    int32_t prompt_count;
    size_t references[PROBE_MOST_PROMPTS];
    way_summary summaries[ORDERS * PROBE_WAYS]; /* of each way in each order, as they ran */
    size_t summary_count;
    probe_result cases[PROBE_WAYS][PROBE_MOST_PROMPTS], ways[PROBE_WAYS], verdict;
    bool ran[PROBE_WAYS], corruption_varies, mixed_up;
} judgement;

static probe_way way_of(const json_t *sample) {
    probe_way way = PROBE_ALONE;
    while (strcmp(probe_way_name(way), document_text(sample, "way")) != 0) way++;
    return way;
}

static void worsen(probe_result *result, probe_result other) {
    if (other > *result) *result = other;
}

static probe_distance measure(const judgement *self, size_t a, size_t b) {
    return probe_measure(self->record, a, self->record, b, self->standard.drift_limit);
}

/* ---- Samples ---- */

/* Going backwards, an earlier sample takes the place of a later one unless it is invalid. */
static void choose_references(judgement *self) {
    bool chosen[PROBE_MOST_PROMPTS] = {0};
    for (size_t i = json_array_size(self->record->samples); i--;) {
        const json_t *sample = json_array_get(self->record->samples, i);
        const json_int_t prompt = document_integer(sample, "prompt");
        if (way_of(sample) != PROBE_ALONE) continue;
        if (!chosen[prompt] || probe_is_valid(self->record, i)) self->references[prompt] = i;
        chosen[prompt] = true;
    }
}

/* The prompt whose result a corrupt sample holds instead of its own, or null. */
static json_t *find_resemblance(judgement *self, size_t index) {
    for (int32_t prompt = 0; prompt < self->prompt_count; prompt++) {
        if (measure(self, self->references[prompt], index).result == PROBE_CORRUPTION) continue;
        self->mixed_up = true;
        return json_integer(prompt);
    }
    return json_null();
}

static way_summary *summary_for(judgement *self, const json_t *sample) {
    for (size_t i = 0; i < self->summary_count; i++) {
        const json_t *example = self->summaries[i].example;
        if (way_of(example) == way_of(sample) &&
            strcmp(document_text(example, "first"), document_text(sample, "first")) == 0) {
            return &self->summaries[i];
        }
    }
    self->summaries[self->summary_count].example = sample;
    return &self->summaries[self->summary_count++];
}

static void judge_sample(judgement *self, size_t index, size_t in_first_repeat) {
    probe_record *record = self->record;
    json_t *sample = json_array_get(record->samples, index);
    const json_int_t prompt = document_integer(sample, "prompt");
    const probe_way way = way_of(sample);
    const probe_distance distance = measure(self, self->references[prompt], index);
    probe_record_set(record, sample, "reference",
                     json_integer((json_int_t)self->references[prompt]));
    probe_record_set(record, sample, "result", json_string(probe_result_name(distance.result)));
    probe_record_set(record, sample, "logprob_gap", document_float(distance.logprob_gap));
    probe_record_set(record, sample, "relative_rms", document_float(distance.relative_rms));
    if (distance.mismatch)
        probe_record_set(record, sample, "mismatch", json_string(distance.mismatch));
    if (distance.result == PROBE_CORRUPTION) {
        probe_record_set(record, sample, "resembles", find_resemblance(self, index));
    }

    const probe_distance repeated = measure(self, in_first_repeat, index);
    way_summary *summary = summary_for(self, sample);
    summary->varies |= !repeated.equal;
    if (isnan(distance.logprob_gap) || distance.logprob_gap > summary->logprob_gap) {
        summary->logprob_gap = distance.logprob_gap;
    }
    self->corruption_varies |= !repeated.equal && repeated.result == PROBE_CORRUPTION;
    self->ran[way] = true;
    worsen(&summary->result, distance.result);
    worsen(&self->cases[way][prompt], distance.result);
    worsen(&self->ways[way], distance.result);
    worsen(&self->verdict, distance.result);
}

/* ---- What the pattern implies ---- */

static const char *explain_corruption(const judgement *self) {
    const bool combined = self->ways[PROBE_COMBINED] == PROBE_CORRUPTION;
    const bool microbatched = self->ways[PROBE_MICROBATCHED] == PROBE_CORRUPTION;
    if (self->ways[PROBE_ALONE] == PROBE_CORRUPTION) {
        return "Even a prompt alone gives an invalid or unstable result, so batching need not be "
               "the cause. Suspect the weights, a kernel, or memory that is read before it is "
               "written. Try another device.";
    }
    if (combined && microbatched) {
        return "Both batches are corrupt, so synchronizing does not help. Suspect a batched "
               "kernel, "
               "the attention mask, or the positions and sequence ids in the cache.";
    }
    if (combined) {
        return "Only the unsynchronized batch is corrupt. The same rows are sound when each "
               "microbatch is waited for, so suspect an input buffer that is reused too early. "
               "The fault lies below sampling.";
    }
    if (microbatched) {
        return "Only the microbatches are corrupt. Suspect what one call leaves for the next: the "
               "KV cache, its positions, or a recurrent state.";
    }
    if (self->ways[PROBE_CONCURRENT] == PROBE_CORRUPTION) {
        return "Requests are sound alone and corrupt together. Suspect the server's batching, or "
               "an input buffer that is reused too early; a probe of the engine itself tells them "
               "apart.";
    }
    return "Only cached prompts are corrupt. Suspect the prefix cache: a wrong hit, or a page that "
           "was overwritten.";
}

static const char *explain_drift(const judgement *self) {
    if (self->ways[PROBE_ALONE] == PROBE_DRIFT) {
        return "A prompt alone does not repeat exactly, though its changes are as small as "
               "rounding's. Suspect sums in no fixed order, or a cache or other requests that the "
               "probe does not control.";
    }
    if (self->ran[PROBE_CACHED] && self->ways[PROBE_CONCURRENT] == PROBE_IDENTICAL) {
        return "A cache hit changes the results as little as rounding does: the rest of the prompt "
               "runs in another shape. A near-tie can still flip a token.";
    }
    return "Batching changes the results as little as rounding does: the kernels or the order of "
           "their sums depend on the batch. A near-tie can still flip a token.";
}

static json_t *imply(const judgement *self) {
    if (self->verdict == PROBE_IDENTICAL) {
        return json_string("Nothing changed in these runs. A race may need more repeats or longer "
                           "prompts to show.");
    }
    const bool is_keel = strcmp(document_text(self->record->document, "engine"), "keel") == 0;
    return json_sprintf(
        "%s%s%s%s", self->verdict == PROBE_DRIFT ? explain_drift(self) : explain_corruption(self),
        self->mixed_up ? " One prompt got another's result." : "",
        self->corruption_varies ? " The damage varies between repeats, as a race's does." : "",
        is_keel ? " Keel promises the same bits every time, so this is a fault." : "");
}

/* ---- The verdict ---- */

static json_t *list_summaries(const judgement *self) {
    json_t *list = json_array();
    const bool repeated = document_integer(self->record->document, "repeats") > 1;
    for (size_t i = 0; i < self->summary_count; i++) {
        const way_summary *summary = &self->summaries[i];
        json_t *entry = json_pack("{ss ss ss so so}", "way", document_text(summary->example, "way"),
                                  "first", document_text(summary->example, "first"), "result",
                                  probe_result_name(summary->result), "repeatable",
                                  repeated ? json_boolean(!summary->varies) : json_null(),
                                  "logprob_gap", document_float(summary->logprob_gap));
        self->record->lacked_memory |= json_array_append_new(list, entry) != 0;
    }
    return list;
}

static bool fails(const judgement *self, probe_result result) {
    return result >= (self->standard.exact ? PROBE_DRIFT : PROBE_CORRUPTION);
}

/* A case's name has a hash of all the prompts, so that probes of other prompts do not pair. */
static void add_cases(const judgement *self, receipt *kept) {
    buffer prompts = {0};
    sha256 hash;
    document_print(&prompts, json_object_get(self->record->document, "prompts"));
    self->record->lacked_memory |=
        prompts.failed || sha256_of_bytes(prompts.data, prompts.length, &hash, NULL) != KEEL_OK;
    buffer_free(&prompts);
    for (probe_way way = 0; way < PROBE_WAYS && !self->record->lacked_memory; way++) {
        for (int32_t prompt = 0; self->ran[way] && prompt < self->prompt_count; prompt++) {
            char name[64];
            snprintf(name, sizeof name, "%s, prompt %d of set %.6s", probe_way_name(way), prompt,
                     hash.text);
            const probe_result result = self->cases[way][prompt];
            receipt_add_case(kept, name, fails(self, result) ? probe_result_name(result) : NULL);
        }
    }
}

bool probe_judge(probe_record *record, probe_standard standard, receipt *kept) {
    if (record->lacked_memory) return false;
    json_t *document = record->document;
    judgement self = {
        .record = record,
        .standard = standard,
        .prompt_count = (int32_t)json_array_size(json_object_get(document, "prompts")),
    };
    const size_t count = json_array_size(record->samples);
    const size_t per_repeat = count / (size_t)document_integer(document, "repeats");
    choose_references(&self);
    for (size_t i = 0; i < count; i++) judge_sample(&self, i, i % per_repeat);
    probe_record_set(record, document, "verdict", json_string(probe_result_name(self.verdict)));
    probe_record_set(record, document, "drift_limit", document_float(standard.drift_limit));
    probe_record_set(record, document, "exact", json_boolean(standard.exact));
    probe_record_set(record, document, "ways", list_summaries(&self));
    probe_record_set(record, document, "implication", imply(&self));
    add_cases(&self, kept);
    return !fails(&self, self.verdict);
}
