#include "text/grammar/tracker.h"

#include "text/grammar/compiled.h"
#include "text/grammar/reading.h"

enum { CURRENT, SETTLED, TRIED, BEFORE_JSON, RIVAL, JSON_AHEAD, EITHER_AHEAD };

/* A contest that JSON wins rules out a branch, and so does one whose string lacks a branch of the
 * JSON's. Any other could recur for every value, each time to the text's end. After this many the
 * string is taken at once, which is safe since it is allowed wherever the JSON is. */
enum { PATIENT_CONTESTS = 64 };

static void begin_work(kl_tracker *tracker) {
    if (kl_stacks_are_crowded(tracker->stacks))
        kl_stacks_keep_only(tracker->stacks, tracker->sets, KL_COUNT(tracker->sets));
    tracker->stacks->steps_left = KL_STEPS_PER_TOKEN;
}

bool kl_tracker_start(kl_tracker *tracker, const keel_grammar *grammar, const char *name) {
    if (!tracker->stacks) tracker->stacks = kl_stacks_create();
    if (!tracker->stacks) return false;
    const kl_node *root = NULL;
    for (const kl_named_schema *each = grammar->last_named; each; each = each->previous) {
        if (strcmp(each->name, name) == 0) root = each->root;
    }
    tracker->contests = 0;
    begin_work(tracker);
    tracker->sets[CURRENT] = tracker->sets[SETTLED] =
        root ? kl_start_reading(tracker->stacks, root) : KL_NO_STACKS;
    return true;
}

void kl_tracker_free(kl_tracker *tracker) {
    kl_stacks_destroy(tracker->stacks);
}

static bool read_from(kl_tracker *tracker, size_t which, kl_span text) {
    kl_set *set = &tracker->sets[which];
    for (size_t i = 0; i < text.length && *set; i++) {
        begin_work(tracker);
        *set = kl_read_byte(tracker->stacks, *set, (uint8_t)text.data[i]);
    }
    return *set != KL_NO_STACKS;
}

bool kl_tracker_read(kl_tracker *tracker, kl_span text) {
    return read_from(tracker, CURRENT, text);
}

static bool is_complete(const kl_tracker *tracker, size_t which) {
    return tracker->sets[which] && kl_set_is_complete(tracker->stacks, tracker->sets[which]);
}

bool kl_tracker_is_complete(const kl_tracker *tracker) {
    return is_complete(tracker, CURRENT);
}

void kl_tracker_settle(kl_tracker *tracker) {
    kl_set *sets = tracker->sets;
    sets[CURRENT] = sets[SETTLED] = sets[CURRENT] ? sets[CURRENT] : sets[SETTLED];
}

static bool is_in_bare_string(const kl_frame *frame) {
    return frame->node && frame->node->is_bare_string;
}

bool kl_tracker_allows_string(const kl_tracker *tracker) {
    KL_FOR_EACH_FRAME (frame, tracker->stacks, tracker->sets[CURRENT]) {
        if (is_in_bare_string(frame)) return true;
    }
    return false;
}

static bool try_reading(kl_tracker *tracker, size_t from, kl_span text, kl_reading how) {
    begin_work(tracker);
    KL_FOR_EACH_FRAME (frame, tracker->stacks, tracker->sets[from]) {
        if (is_in_bare_string(frame) == (how == KL_AS_STRING))
            kl_stacks_add(tracker->stacks, *frame);
    }
    tracker->sets[TRIED] = kl_stacks_close(tracker->stacks);
    return read_from(tracker, TRIED, text);
}

bool kl_tracker_allows_json(kl_tracker *tracker) {
    for (const char *first = "{[tfn-0123456789"; *first; first++) {
        if (try_reading(tracker, CURRENT, (kl_span){first, 1}, KL_AS_JSON)) return true;
    }
    return false;
}

static bool try_value(kl_tracker *tracker, size_t from, kl_span value, kl_span closing,
                      kl_reading how) {
    /* An empty string has no leaf of its own. */
    return value.length && try_reading(tracker, from, value, how) &&
           read_from(tracker, TRIED, closing);
}

bool kl_tracker_allows_as_string(kl_tracker *tracker, kl_span value, kl_span closing) {
    return try_value(tracker, CURRENT, value, closing, KL_AS_STRING);
}

bool kl_tracker_try_json(kl_tracker *tracker, kl_span value, kl_span closing) {
    if (!try_value(tracker, CURRENT, value, closing, KL_AS_JSON)) return false;
    tracker->sets[BEFORE_JSON] = tracker->sets[CURRENT];
    tracker->sets[CURRENT] = tracker->sets[TRIED];
    return true;
}

static kl_reading take_rival(kl_tracker *tracker) {
    tracker->sets[CURRENT] = tracker->sets[RIVAL];
    return KL_AS_STRING;
}

kl_reading kl_tracker_begin_contest(kl_tracker *tracker, kl_span value, kl_span closing) {
    if (!try_value(tracker, BEFORE_JSON, value, closing, KL_AS_STRING)) return KL_AS_JSON;
    kl_set *sets = tracker->sets;
    sets[RIVAL] = sets[TRIED];
    begin_work(tracker);
    kl_stacks_add_set(tracker->stacks, sets[CURRENT]);
    kl_stacks_add_set(tracker->stacks, sets[RIVAL]);
    sets[EITHER_AHEAD] = kl_stacks_close(tracker->stacks);
    sets[JSON_AHEAD] = sets[CURRENT];
    if (sets[EITHER_AHEAD] == sets[JSON_AHEAD]) return KL_AS_JSON;
    const bool gives_up =
        ++tracker->contests > PATIENT_CONTESTS && sets[EITHER_AHEAD] == sets[RIVAL];
    return gives_up ? take_rival(tracker) : KL_UNDECIDED;
}

kl_reading kl_tracker_look_ahead(kl_tracker *tracker, char byte) {
    const bool allows_json = read_from(tracker, JSON_AHEAD, (kl_span){&byte, 1});
    if (!read_from(tracker, EITHER_AHEAD, (kl_span){&byte, 1})) return KL_AS_JSON;
    if (!allows_json) return take_rival(tracker);
    return tracker->sets[EITHER_AHEAD] == tracker->sets[JSON_AHEAD] ? KL_AS_JSON : KL_UNDECIDED;
}

bool kl_tracker_may_end_ahead(const kl_tracker *tracker) {
    return is_complete(tracker, EITHER_AHEAD);
}

kl_reading kl_tracker_look_at_end(kl_tracker *tracker) {
    return is_complete(tracker, JSON_AHEAD) ? KL_AS_JSON : take_rival(tracker);
}
