/* A pattern becomes a nondeterministic automaton, and then a deterministic one.
 *
 * The first is built from the end of the pattern backwards, so all that follows a look-ahead is
 * there when it is reached, and can be intersected with what the look-ahead asks. */
#include "text/grammar/regex.h"

#include "text/grammar/regex_syntax.h"
#include "text/utf8.h"

/* The first two states of every automaton: the text ends, or goes on with anything. */
enum { NOTHING_MORE, ANYTHING };

typedef enum state_kind { READ, SPLIT, AT_START, PAST_START, AT_END } state_kind;

typedef struct nfa_state {
    state_kind kind;
    kl_dfa_state reads; /* an edge goes to `next` plus its target */
    int32_t next, other;
    uint32_t visits[2]; /* the last closure that came by, before and after a `$` */
} nfa_state;

typedef struct nfa {
    kl_compiler *compiler;
    kl_buffer states, pending;
    uint32_t closure;
    bool in_loop;
} nfa;

static const kl_edge EVERY_CHARACTER = {0, KL_LAST_CHARACTER, 0};

static nfa_state *state_at(const nfa *self, int32_t index) {
    return (nfa_state *)self->states.data + index;
}

static int32_t state_count(const nfa *self) {
    return (int32_t)(self->states.length / sizeof(nfa_state));
}

static int32_t add_state(nfa *self, nfa_state state) {
    const int32_t index = state_count(self);
    if (index == 10 * KL_MAX_PATTERN_STATES) {
        kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                  "too costly: the pattern needs more than %d states", KL_MAX_PATTERN_STATES);
    }
    return kl_append(self->compiler, &self->states, &state, sizeof state) ? index : NOTHING_MORE;
}

static int32_t add_split(nfa *self, int32_t next, int32_t other) {
    return add_state(self, (nfa_state){.kind = SPLIT, .next = next, .other = other});
}

/* ---- Determinizing. A state is the sorted READ states that the text so far may lead to. ---- */

typedef struct visit {
    int32_t state, ended;
} visit;

static void plan_visit(nfa *self, int32_t state, int32_t ended) {
    uint32_t *last = &state_at(self, state)->visits[ended];
    if (*last == self->closure) return;
    *last = self->closure;
    kl_append(self->compiler, &self->pending, &(visit){state, ended}, sizeof(visit));
}

static int ascending(const void *first, const void *second) {
    return *(const int32_t *)first - *(const int32_t *)second;
}

/* Lists the READ states that the planned visits lead to without reading. */
static void close_over(nfa *self, bool at_start, kl_buffer *set) {
    while (self->pending.length && !kl_failed(self->compiler)) {
        self->pending.length -= sizeof(visit);
        visit at;
        memcpy(&at, self->pending.data + self->pending.length, sizeof at);
        const nfa_state *state = state_at(self, at.state);
        if (state->kind == READ) {
            if (!at.ended) kl_append(self->compiler, set, &at.state, sizeof at.state);
            if (at.ended && state->reads.accepts) plan_visit(self, NOTHING_MORE, false);
        } else if (state->kind != (at_start ? PAST_START : AT_START)) {
            plan_visit(self, state->next, at.ended || state->kind == AT_END);
            if (state->kind == SPLIT) plan_visit(self, state->other, at.ended);
        }
    }
    if (state_at(self, ANYTHING)->visits[false] == self->closure) {
        set->length = 0;
        kl_append(self->compiler, set, &(int32_t){ANYTHING}, sizeof(int32_t));
    }
    if (set->length) qsort(set->data, set->length / sizeof(int32_t), sizeof(int32_t), ascending);
    kl_spend(self->compiler, set->length);
    self->closure++;
}

static bool subset_accepts(void *context, kl_span set) {
    const int32_t *members = (const int32_t *)set.data;
    for (size_t i = 0; i < set.length / sizeof *members; i++) {
        if (state_at(context, members[i])->reads.accepts) return true;
    }
    return false;
}

static int32_t subset_step(void *context, kl_span set, int32_t character, kl_buffer *next) {
    nfa *self = context;
    const int32_t *members = (const int32_t *)set.data;
    int32_t last = KL_LAST_CHARACTER;
    kl_spend(self->compiler, set.length / sizeof *members);
    for (size_t i = 0; i < set.length / sizeof *members; i++) {
        const nfa_state *state = state_at(self, members[i]);
        const int32_t target = kl_dfa_follow(&state->reads, character, &last);
        if (target >= 0) plan_visit(self, state->next + target, false);
    }
    close_over(self, false, next);
    return last;
}

static const kl_dfa *determinize(nfa *self, int32_t entry, bool at_start) {
    if (kl_failed(self->compiler)) return NULL;
    kl_buffer start = {0};
    plan_visit(self, entry, false);
    close_over(self, at_start, &start);
    const kl_machine machine = {subset_accepts, subset_step, self, KL_MAX_PATTERN_STATES};
    const kl_span set = {start.data ? start.data : "", start.length};
    const kl_dfa *dfa = kl_dfa_explore(self->compiler, &machine, set);
    free(start.data);
    return dfa;
}

/* ---- Building. Each function gives the state from which its part leads to `next`. ---- */

static int32_t build(nfa *self, const kl_regex *regex, int32_t next);

/* Whether it accepts, and its two edges, one on each side of the surrogates, lead back to it. */
static bool accepts_anything(const kl_dfa *dfa, int32_t index) {
    const kl_edge loops[] = {{0, KL_FIRST_SURROGATE - 1, index},
                             {KL_LAST_SURROGATE + 1, KL_LAST_CHARACTER, index}};
    const kl_dfa_state *state = &dfa->states[index];
    return state->accepts && state->edge_count == 2 &&
           memcmp(state->edges, loops, sizeof loops) == 0;
}

/* The look-ahead and the rest of the pattern together, for one kind of position. */
static int32_t join_ahead(nfa *self, bool negated, int32_t ahead, int32_t next, bool at_start) {
    const kl_dfa *rest = determinize(self, next, at_start);
    const kl_dfa *asked = determinize(self, ahead, at_start);
    const kl_dfa *both = negated ? kl_dfa_subtract(self->compiler, rest, asked)
                                 : kl_dfa_intersect(self->compiler, rest, asked);
    const int32_t first = state_count(self);
    for (int32_t i = 0; both && i < both->count; i++) {
        if (accepts_anything(both, i)) {
            add_split(self, ANYTHING, ANYTHING);
        } else {
            add_state(self, (nfa_state){.kind = READ, .reads = both->states[i], .next = first});
        }
    }
    return add_state(self, (nfa_state){.kind = at_start ? AT_START : PAST_START, .next = first});
}

static int32_t build_ahead(nfa *self, const kl_regex *regex, int32_t next) {
    if (self->in_loop) {
        kl_refuse(self->compiler, KEEL_UNSUPPORTED,
                  "a look-ahead inside an endless repetition cannot be enforced");
    }
    const bool negated = regex->kind == KL_REGEX_NOT_AHEAD;
    const int32_t ahead = build(self, regex->last_child, ANYTHING);
    const int32_t at_start = join_ahead(self, negated, ahead, next, true);
    return add_split(self, at_start, join_ahead(self, negated, ahead, next, false));
}

static int32_t build_loop(nfa *self, const kl_regex *item, int32_t next) {
    const bool in_loop = self->in_loop;
    const int32_t loop = add_split(self, next, next);
    self->in_loop = true;
    const int32_t body = build(self, item, loop);
    self->in_loop = in_loop;
    if (!kl_failed(self->compiler)) state_at(self, loop)->other = body;
    return loop;
}

static int32_t build_repeat(nfa *self, const kl_regex *regex, int32_t next) {
    const kl_regex *item = regex->last_child;
    int32_t entry = regex->most < 0 ? build_loop(self, item, next) : next;
    for (int32_t i = regex->least; i < regex->most && !kl_failed(self->compiler); i++)
        entry = add_split(self, build(self, item, entry), next);
    for (int32_t i = 0; i < regex->least && !kl_failed(self->compiler); i++)
        entry = build(self, item, entry);
    return entry;
}

static int32_t build(nfa *self, const kl_regex *regex, int32_t next) {
    if (!kl_spend(self->compiler, 1)) return next;
    const kl_regex *child = regex->last_child;
    switch (regex->kind) {
    case KL_REGEX_CHARACTER:
        return add_state(self, (nfa_state){.kind = READ, .reads = regex->characters, .next = next});
    case KL_REGEX_START: return add_state(self, (nfa_state){.kind = AT_START, .next = next});
    case KL_REGEX_END: return add_state(self, (nfa_state){.kind = AT_END, .next = next});
    case KL_REGEX_REPEAT: return build_repeat(self, regex, next);
    case KL_REGEX_SEQUENCE:
        for (; child; child = child->previous_sibling) next = build(self, child, next);
        return next;
    case KL_REGEX_CHOICE: {
        int32_t entry = build(self, child, next);
        while ((child = child->previous_sibling))
            entry = add_split(self, build(self, child, next), entry);
        return entry;
    }
    default: return build_ahead(self, regex, next);
    }
}

static const kl_dfa *compile(kl_compiler *compiler, kl_span pattern, bool searches) {
    const kl_regex *regex = kl_regex_parse(compiler, pattern);
    if (!regex) return NULL;
    const kl_regex any = {.kind = KL_REGEX_CHARACTER, .characters = {&EVERY_CHARACTER, 1, false}};
    nfa self = {.compiler = compiler, .closure = 1};
    add_state(&self, (nfa_state){.kind = READ, .reads = {&EVERY_CHARACTER, 0, true}});
    add_state(&self,
              (nfa_state){.kind = READ, .reads = {&EVERY_CHARACTER, 1, true}, .next = ANYTHING});
    int32_t entry = build(&self, regex, searches ? ANYTHING : NOTHING_MORE);
    if (searches) entry = build_loop(&self, &any, entry);
    const kl_dfa *dfa = determinize(&self, entry, true);
    free(self.states.data);
    free(self.pending.data);
    return dfa;
}

static const kl_dfa *compile_once(kl_compiler *compiler, kl_span pattern, bool searches) {
    kl_buffer key = {0};
    const kl_dfa *dfa = NULL;
    kl_append(compiler, &key, &searches, sizeof searches);
    if (kl_append(compiler, &key, pattern.data, pattern.length)) {
        dfa = kl_table_find(compiler->patterns, (kl_span){key.data, key.length});
        if (!dfa) {
            dfa = compile(compiler, pattern, searches);
            kl_table_add(compiler, compiler->patterns, (kl_span){key.data, key.length}, dfa);
        }
    }
    free(key.data);
    return dfa;
}

const kl_dfa *kl_regex_whole(kl_compiler *compiler, kl_span pattern) {
    return compile_once(compiler, pattern, false);
}

const kl_dfa *kl_regex_search(kl_compiler *compiler, kl_span pattern) {
    return compile_once(compiler, pattern, true);
}

const kl_dfa *kl_texts_before(kl_compiler *compiler, kl_span marker, size_t begun) {
    kl_buffer pattern = {0};
    kl_append(compiler, &pattern, "(^|", strlen("(^|"));
    for (size_t i = 0; i < marker.length; i++) {
        if (i == begun) kl_append(compiler, &pattern, ")", 1);
        if (marker.data[i] && strchr("\\^$.|?*+()[]{}", marker.data[i]))
            kl_append(compiler, &pattern, "\\", 1);
        kl_append(compiler, &pattern, &marker.data[i], 1);
    }
    const kl_dfa *holding = kl_regex_search(compiler, (kl_span){pattern.data, pattern.length});
    free(pattern.data);
    const kl_dfa *dfa =
        kl_dfa_subtract(compiler, kl_regex_search(compiler, kl_c_span("")), holding);
    /* Equal markers get one automaton, so that its products with others are found again too. */
    const uintptr_t identity = (uintptr_t)dfa;
    const kl_span key = {(const char *)&identity, sizeof identity};
    const kl_dfa *known = kl_table_find(compiler->products, key);
    if (known || !dfa || !kl_spend(compiler, (size_t)dfa->count * marker.length)) return known;
    /* A text such as "a" before the marker "aa" would complete it early. */
    kl_utf8_previous(marker.data, &marker.length);
    kl_dfa *before = kl_keep(compiler, dfa, sizeof *dfa + (size_t)dfa->count * sizeof *dfa->states);
    for (int32_t i = 0; before && i < dfa->count; i++)
        before->states[i].accepts = dfa->states[kl_dfa_run(dfa, i, marker)].accepts;
    kl_table_add(compiler, compiler->products, key, before);
    return before;
}
