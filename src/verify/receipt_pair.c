/* A baseline's receipt beside a candidate's. */
#include "verify/failure.h"
#include "verify/receipt.h"

typedef struct pairing {
    const json_t *baseline, *candidate;
    finding *found;
    json_t *cases;
    bool refused_ratio;
    int failed; /* for want of memory */
} pairing;

static bool is_completed(const json_t *document) {
    return json_is_true(json_object_get(json_object_get(document, "outcome"), "completed"));
}

static json_t *describe_run(pairing *pair, const char *title, const char *path,
                            const json_t *document) {
    json_t *outcome = json_object_get(document, "outcome");
    json_t *labels = json_object_get(document, "labels");
    buffer *text = &pair->found->text;
    buffer_format(text, "%-11s%s: %s", title, path,
                  is_completed(document) ? document_text(outcome, "verdict") : "broke off");
    for (size_t i = 0; i < json_array_size(labels); i++) {
        const char *label = json_string_value(json_array_get(labels, i));
        if (label) buffer_format(text, " [%s]", label);
    }
    buffer_text(text, "\n");
    pair->found->passed &= is_completed(document);
    return json_pack("{so sO sO?}", "path", document_string(path), "outcome", outcome, "labels",
                     labels);
}

/* What differs about the two runs themselves, any of which may explain their results. */
static json_t *list_differences(pairing *pair) {
    static const char *const keys[] = {"source", "model",       "comparator", "devices",
                                       "system", "environment", "diagnostic"};
    json_t *differences = json_array();
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        const json_t *before = json_object_get(pair->baseline, keys[i]);
        const json_t *after = json_object_get(pair->candidate, keys[i]);
        if (json_object_get(before, "sha256")) { /* its pin is not part of the comparator */
            before = json_object_get(before, "sha256");
            after = json_object_get(after, "sha256");
        }
        if (json_equal(before, after)) continue;
        buffer_format(&pair->found->text, "%s%s",
                      json_array_size(differences) ? ", " : "The runs differ in: ", keys[i]);
        pair->failed |= json_array_append_new(differences, json_string(keys[i]));
    }
    buffer_text(&pair->found->text, json_array_size(differences) ? "\n\n" : "\n");
    return differences;
}

/* ---- Cases ---- */

static const char *failure_of(const json_t *entry) {
    return json_string_value(json_object_get(entry, "failure"));
}

/* Says whether the candidate is `worse`. Either case may be NULL. */
static const char *judge(const json_t *before, const json_t *after, bool *worse) {
    const char *was = failure_of(before), *now = failure_of(after);
    const bool same = was && now && strcmp(was, now) == 0;
    *worse = !after || (now && !same);
    if (!after) return "baseline only";
    if (!before) return "candidate only";
    if (!now) return was ? "fixed" : "pass";
    return same ? "same failure" : "new failure";
}

static json_t *divide_speeds(pairing *pair, const json_t *before, const json_t *after) {
    json_t *ratios = json_object(), *speed;
    const char *figure;
    if (failure_of(before) || failure_of(after)) return ratios;
    json_object_foreach(json_object_get(after, "speeds"), figure, speed) {
        const json_t *base = json_object_get(json_object_get(before, "speeds"), figure);
        if (!json_is_number(speed) || json_number_value(base) <= 0) continue;
        if (json_array_size(json_object_get(pair->baseline, "diagnostic"))) {
            pair->refused_ratio = true;
            continue;
        }
        const float ratio = (float)(json_number_value(speed) / json_number_value(base));
        pair->failed |= json_object_set_new(ratios, figure, document_float(ratio));
        buffer_format(&pair->found->text, "%16s  %s: %.1f over %.1f is %.3f\n", "", figure,
                      json_number_value(speed), json_number_value(base), ratio);
    }
    return ratios;
}

static void pair_case(pairing *pair, const json_t *before, const json_t *after) {
    bool worse;
    const char *name = document_text(before ? before : after, "name");
    const char *result = judge(before, after, &worse);
    const char *was = failure_of(before), *now = failure_of(after);
    buffer *text = &pair->found->text;
    pair->found->passed &= !worse;
    buffer_format(text, "%-16s%s", result, name);
    if (now) buffer_format(text, ": %s", now);
    if (was && (!now || worse)) buffer_format(text, " (was: %s)", was);
    buffer_text(text, "\n");
    json_t *entry = json_pack("{ss ss ss? ss? so}", "name", name, "result", result, "baseline", was,
                              "candidate", now, "speed_ratios", divide_speeds(pair, before, after));
    pair->failed |= json_array_append_new(pair->cases, entry);
}

/* Maps each name to the candidate's cases that have it, in order. */
static json_t *index_cases(pairing *pair) {
    const json_t *cases = json_object_get(pair->candidate, "cases");
    json_t *index = json_object();
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const char *name = document_text(json_array_get(cases, i), "name");
        if (!json_object_get(index, name)) json_object_set_new(index, name, json_array());
        pair->failed |= json_array_append(json_object_get(index, name), json_array_get(cases, i));
    }
    return index;
}

static void pair_cases(pairing *pair) {
    const json_t *cases = json_object_get(pair->baseline, "cases");
    json_t *unpaired = index_cases(pair), *namesakes;
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *before = json_array_get(cases, i);
        namesakes = json_object_get(unpaired, document_text(before, "name"));
        pair_case(pair, before, json_array_get(namesakes, 0));
        json_array_remove(namesakes, 0);
    }
    const char *name;
    json_object_foreach(unpaired, name, namesakes) {
        for (size_t i = 0; i < json_array_size(namesakes); i++) {
            pair_case(pair, NULL, json_array_get(namesakes, i));
        }
    }
    json_decref(unpaired);
}

static json_t *verdict_as_case(const json_t *document) {
    const json_t *outcome = json_object_get(document, "outcome");
    const bool failed = document_integer(outcome, "exit_status");
    return json_pack("{ss ss?}", "name", "verdict", "failure",
                     failed ? document_text(outcome, "verdict") : NULL);
}

/* A gate can fail while all its cases pass, as with the oracle of another model. */
static void pair_gate_verdicts(pairing *pair) {
    if (!is_completed(pair->baseline) || !is_completed(pair->candidate)) return;
    json_t *before = verdict_as_case(pair->baseline), *after = verdict_as_case(pair->candidate);
    pair->failed |= !before || !after;
    pair_case(pair, before, after);
    json_decref(before);
    json_decref(after);
}

static json_t *explain_refusal(pairing *pair) {
    if (!pair->refused_ratio) return json_null();
    json_t *reasons = json_object_get(pair->baseline, "diagnostic");
    buffer *text = &pair->found->text;
    pair->found->passed = false;
    buffer_text(text, "\nSpeed ratios are refused: the baseline is a diagnostic run, ");
    document_print(text, reasons);
    buffer_text(text, ". Measure it with its fast paths on.\n");
    return json_incref(reasons);
}

static keel_status pair_documents(pairing *pair, const char *baseline, const char *candidate,
                                  keel_error *error) {
    const char *command = document_text(pair->baseline, "command");
    const char *other = document_text(pair->candidate, "command");
    if (strcmp(command, other) != 0) {
        return VERIFY_FAIL(error, "%s is from keel %s and %s from keel %s, so they share no cases",
                           baseline, command, candidate, other);
    }
    json_t *result = pair->found->json = json_object();
    pair->found->passed = true;
    pair->cases = json_array();
    int failed = json_object_set_new(result, "baseline",
                                     describe_run(pair, "baseline", baseline, pair->baseline));
    failed |= json_object_set_new(result, "candidate",
                                  describe_run(pair, "candidate", candidate, pair->candidate));
    failed |= json_object_set_new(result, "differences", list_differences(pair));
    pair_cases(pair);
    if (strncmp(command, "gate ", strlen("gate ")) == 0) pair_gate_verdicts(pair);
    failed |= json_object_set_new(result, "cases", pair->cases);
    failed |= json_object_set_new(result, "ratios_refused", explain_refusal(pair));
    return failed || pair->failed ? VERIFY_FAIL_MEMORY(error) : KEEL_OK;
}

keel_status receipt_pair(const char *baseline, const char *candidate, finding *found,
                         keel_error *error) {
    *found = (finding){0};
    json_t *before, *after = NULL;
    keel_status status = receipt_read(baseline, &before, error);
    if (status == KEEL_OK) status = receipt_read(candidate, &after, error);
    pairing pair = {.baseline = before, .candidate = after, .found = found};
    if (status == KEEL_OK) status = pair_documents(&pair, baseline, candidate, error);
    json_decref(before);
    json_decref(after);
    return status;
}
