#include "verify/probe_distance.h"

#include <math.h>
#include <string.h>

/* A model that is unsure gives all tokens much the same logprob, however wrong its logits are.
 * Those count as corrupt once their changes reach this share of their spread. */
static const double RELATIVE_LIMIT = 0.25;

/* A server's rounding may leave its listed tokens less than their share, or more than all. */
static const double LEAST_REMAINDER = 0.01;

const char *probe_result_name(probe_result result) {
    static const char *const names[] = {"identical", "drift", "corruption"};
    return names[result];
}

/* ---- Whole rows of logits ---- */

static const float *row_of(const probe_record *record, size_t sample) {
    return record->logits + sample * record->vocabulary;
}

static bool is_valid_row(const float *logits, size_t count) {
    bool varies = false;
    for (size_t i = 0; i < count; i++) {
        if (!(logits[i] < INFINITY)) return false;
        varies |= logits[i] != logits[0];
    }
    return varies;
}

int32_t probe_best_token(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++) best = logits[i] > logits[best] ? i : best;
    return (int32_t)best;
}

typedef struct row_summary {
    double log_sum;  /* a logprob is a logit less this */
    float threshold; /* the least of the PROBE_TOP largest logits */
} row_summary;

static row_summary summarize(const float *logits, size_t count) {
    float top[PROBE_TOP];
    for (size_t k = 0; k < PROBE_TOP; k++) top[k] = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        size_t k = PROBE_TOP;
        for (; k && logits[i] > top[k - 1]; k--) {
            if (k < PROBE_TOP) top[k] = top[k - 1];
        }
        if (k < PROBE_TOP) top[k] = logits[i];
    }
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += exp((double)logits[i] - top[0]);
    return (row_summary){top[0] + log(sum), top[PROBE_TOP - 1]};
}

/* Of the values so far, by Welford's method. */
typedef struct spread {
    double count, mean, squares;
} spread;

static void add_to_spread(spread *values, double value) {
    const double step = value - values->mean;
    values->mean += step / ++values->count;
    values->squares += step * (value - values->mean);
}

static void measure_valid_rows(const float *a, const float *b, size_t count,
                               probe_distance *distance) {
    const row_summary of_a = summarize(a, count), of_b = summarize(b, count);
    spread logits = {0}, changes = {0};
    double gap = 0;
    for (size_t i = 0; i < count; i++) {
        if (isinf(a[i]) && isinf(b[i])) continue; /* a token that the model rules out */
        const double change = (b[i] - of_b.log_sum) - (a[i] - of_a.log_sum);
        if (a[i] >= of_a.threshold || b[i] >= of_b.threshold) gap = fmax(gap, fabs(change));
        add_to_spread(&logits, a[i]);
        add_to_spread(&changes, change);
    }
    distance->logprob_gap = (float)gap;
    distance->relative_rms =
        changes.squares != 0 ? (float)sqrt(changes.squares / logits.squares) : 0;
}

static bool have_same_bits(float a, float b) {
    return isnan(a) ? isnan(b) : a == b && signbit(a) == signbit(b);
}

static probe_distance measure_rows(const float *a, const float *b, size_t count) {
    probe_distance distance = {0};
    while (distance.first < count && have_same_bits(a[distance.first], b[distance.first])) {
        distance.first++;
    }
    distance.equal = distance.first == count;
    if (!is_valid_row(a, count) || !is_valid_row(b, count)) {
        distance.logprob_gap = distance.relative_rms = NAN;
    } else if (!distance.equal) {
        measure_valid_rows(a, b, count, &distance);
    }
    return distance;
}

/* ---- A server's logprobs: [{"token": text, "top": {text: logprob}}] ---- */

static const json_t *logprobs_of(const json_t *sample) {
    return json_object_get(sample, "logprobs");
}

static json_t *top_of(const json_t *place) {
    return json_object_get(place, "top");
}

static bool are_valid_logprobs(const json_t *places) {
    for (size_t i = 0; i < json_array_size(places); i++) {
        const char *token;
        json_t *top = top_of(json_array_get(places, i)), *logprob;
        if (!json_object_size(top)) return false;
        json_object_foreach(top, token, logprob) {
            if (!json_is_number(logprob)) return false;
        }
    }
    return json_array_size(places);
}

/* A token that `other` does not list is no likelier there than any that it does, nor than all that
 * they leave over. */
static double one_sided_gap(json_t *top, json_t *other) {
    const char *token;
    json_t *logprob;
    double least = INFINITY, remainder = 1, gap = 0;
    json_object_foreach(other, token, logprob) {
        least = fmin(least, json_number_value(logprob));
        remainder -= exp(json_number_value(logprob));
    }
    least = fmin(least, log(fmax(remainder, LEAST_REMAINDER)));
    json_object_foreach(top, token, logprob) {
        const json_t *listed = json_object_get(other, token);
        const double change =
            json_number_value(logprob) - (listed ? json_number_value(listed) : least);
        gap = fmax(gap, listed ? fabs(change) : change);
    }
    return gap;
}

static double chosen_logprob(const json_t *place) {
    return json_number_value(json_object_get(top_of(place), document_text(place, "token")));
}

static double place_gap(const json_t *a, const json_t *b) {
    const double listed =
        fmax(one_sided_gap(top_of(a), top_of(b)), one_sided_gap(top_of(b), top_of(a)));
    return fmax(listed, fabs(chosen_logprob(a) - chosen_logprob(b)));
}

/* Lists of one token are too short to tell. */
static bool are_unrelated(json_t *top, json_t *other) {
    const char *token;
    json_t *logprob;
    json_object_foreach(top, token, logprob) {
        if (json_object_get(other, token)) return false;
    }
    return json_object_size(top) > 1 && json_object_size(other) > 1;
}

/* How far the chosen token lies above the next likeliest or, with none listed, above all the rest.
 */
static double lead_of(const json_t *place) {
    const char *token;
    json_t *logprob;
    double runner_up = -INFINITY;
    json_object_foreach(top_of(place), token, logprob) {
        if (strcmp(token, document_text(place, "token")) != 0)
            runner_up = fmax(runner_up, json_number_value(logprob));
    }
    if (isinf(runner_up)) runner_up = log(fmax(1 - exp(chosen_logprob(place)), LEAST_REMAINDER));
    return chosen_logprob(place) - runner_up;
}

/* A server may not list the end token that stopped a reply. To win there, that had to overcome the
 * lead of the longer reply's token. */
static void measure_early_end(const json_t *shorter, const json_t *longer,
                              probe_distance *distance) {
    const json_t *next = json_array_get(logprobs_of(longer), json_array_size(logprobs_of(shorter)));
    const char *reason = document_text(shorter, "finish_reason");
    if (reason[0] && strcmp(reason, "stop") != 0) {
        distance->mismatch = "one reply is cut short";
    }
    distance->logprob_gap = fmaxf(distance->logprob_gap, (float)lead_of(next));
}

/* For replies whose tokens are the same as far as both go. */
static void compare_ends(const json_t *a, const json_t *b, probe_distance *distance) {
    const size_t of_a = json_array_size(logprobs_of(a)), of_b = json_array_size(logprobs_of(b));
    const json_t *text = json_object_get(a, "text"), *other = json_object_get(b, "text");
    if (of_a != of_b) {
        measure_early_end(of_a < of_b ? a : b, of_a < of_b ? b : a, distance);
    } else if (json_is_string(text) && json_is_string(other) && !json_equal(text, other)) {
        distance->mismatch = "the same tokens have another text";
        distance->equal = false;
    }
}

/* Once two replies choose different tokens, what follows cannot be compared. */
static probe_distance measure_replies(const json_t *a_sample, const json_t *b_sample) {
    const json_t *a = logprobs_of(a_sample), *b = logprobs_of(b_sample);
    probe_distance distance = {.equal = json_equal(a, b), .relative_rms = NAN};
    while (json_equal(json_array_get(a, distance.first), json_array_get(b, distance.first))) {
        distance.first++;
    }
    bool parted = false;
    for (size_t i = distance.first; !parted && i < json_array_size(a) && i < json_array_size(b);
         i++) {
        const json_t *of_a = json_array_get(a, i), *of_b = json_array_get(b, i);
        distance.logprob_gap = fmaxf(distance.logprob_gap, (float)place_gap(of_a, of_b));
        distance.unrelated |= are_unrelated(top_of(of_a), top_of(of_b));
        parted = strcmp(document_text(of_a, "token"), document_text(of_b, "token")) != 0;
    }
    if (!parted) compare_ends(a_sample, b_sample, &distance);
    if (!are_valid_logprobs(a) || !are_valid_logprobs(b)) distance.logprob_gap = NAN;
    return distance;
}

/* ---- Either ---- */

bool probe_is_valid(const probe_record *record, size_t sample) {
    return record->logits
               ? is_valid_row(row_of(record, sample), record->vocabulary)
               : are_valid_logprobs(logprobs_of(json_array_get(record->samples, sample)));
}

probe_distance probe_measure(const probe_record *a, size_t a_sample, const probe_record *b,
                             size_t b_sample, float drift_limit) {
    probe_distance distance =
        a->logits ? measure_rows(row_of(a, a_sample), row_of(b, b_sample), a->vocabulary)
                  : measure_replies(json_array_get(a->samples, a_sample),
                                    json_array_get(b->samples, b_sample));
    const bool is_rounding = distance.logprob_gap <= drift_limit &&
                             (a->logits ? distance.relative_rms <= RELATIVE_LIMIT
                                        : !distance.unrelated && !distance.mismatch);
    distance.result = !is_rounding     ? PROBE_CORRUPTION
                      : distance.equal ? PROBE_IDENTICAL
                                       : PROBE_DRIFT;
    return distance;
}
