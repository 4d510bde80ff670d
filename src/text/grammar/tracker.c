#include "text/grammar/tracker.h"

#include "text/grammar/compiled.h"
#include "text/grammar/reading.h"

enum { CURRENT, SETTLED, TRIED, RIVAL, CURRENT_AHEAD, RIVAL_AHEAD };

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

typedef enum reading { AS_JSON, AS_STRING } reading;

static bool try_reading(kl_tracker *tracker, kl_span text, reading how) {
    begin_work(tracker);
    KL_FOR_EACH_FRAME (frame, tracker->stacks, tracker->sets[CURRENT]) {
        if (is_in_bare_string(frame) == (how == AS_STRING)) kl_stacks_add(tracker->stacks, *frame);
    }
    tracker->sets[TRIED] = kl_stacks_close(tracker->stacks);
    return read_from(tracker, TRIED, text);
}

bool kl_tracker_allows_json(kl_tracker *tracker) {
    for (const char *first = "{[tfn-0123456789"; *first; first++) {
        if (try_reading(tracker, (kl_span){first, 1}, AS_JSON)) return true;
    }
    return false;
}

bool kl_tracker_allows_as_string(kl_tracker *tracker, kl_span value, kl_span closing) {
    return try_reading(tracker, value, AS_STRING) && read_from(tracker, TRIED, closing);
}

bool kl_tracker_try_json(kl_tracker *tracker, kl_span value, kl_span closing) {
    /* An empty string has no leaf of its own. */
    if (!value.length || !try_reading(tracker, value, AS_JSON) ||
        !read_from(tracker, TRIED, closing))
        return false;
    tracker->sets[CURRENT] = tracker->sets[TRIED];
    return true;
}

void kl_tracker_keep_rival(kl_tracker *tracker, kl_span value, kl_span closing) {
    const bool is_string = value.length && kl_tracker_allows_as_string(tracker, value, closing);
    tracker->sets[RIVAL] = is_string ? tracker->sets[TRIED] : KL_NO_STACKS;
}

/* The outcome is that of the last place where either reading lets the text end. */
static bool is_contested(kl_tracker *tracker) {
    if (is_complete(tracker, CURRENT_AHEAD)) {
        tracker->rival_leads = false;
    } else if (is_complete(tracker, RIVAL_AHEAD)) {
        tracker->rival_leads = true;
    }
    return tracker->sets[RIVAL_AHEAD] || (tracker->rival_leads && tracker->sets[CURRENT_AHEAD]);
}

bool kl_tracker_begin_contest(kl_tracker *tracker) {
    tracker->sets[CURRENT_AHEAD] = tracker->sets[CURRENT];
    tracker->sets[RIVAL_AHEAD] = tracker->sets[RIVAL];
    tracker->rival_leads = false;
    return tracker->sets[RIVAL] != tracker->sets[CURRENT] && is_contested(tracker);
}

bool kl_tracker_look_ahead(kl_tracker *tracker, kl_span text) {
    for (const char *byte = text.data; byte < text.data + text.length; byte++) {
        read_from(tracker, CURRENT_AHEAD, (kl_span){byte, 1});
        read_from(tracker, RIVAL_AHEAD, (kl_span){byte, 1});
        if (!is_contested(tracker)) return false;
    }
    return true;
}

bool kl_tracker_end_contest(kl_tracker *tracker) {
    if (tracker->rival_leads) tracker->sets[CURRENT] = tracker->sets[RIVAL];
    return tracker->rival_leads;
}
