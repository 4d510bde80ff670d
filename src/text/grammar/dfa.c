#include "text/grammar/dfa.h"

#include "text/utf8.h"

enum { STEPS_PER_TRANSITION = 6 };

const kl_edge *kl_edge_from(const kl_dfa_state *state, int32_t character) {
    int32_t low = 0, high = state->edge_count;
    while (low < high) {
        const int32_t middle = (low + high) / 2;
        if (state->edges[middle].last < character) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return state->edges + low;
}

int32_t kl_dfa_follow(const kl_dfa_state *state, int32_t character, int32_t *last) {
    const kl_edge *edge = kl_edge_from(state, character);
    if (edge == state->edges + state->edge_count) return -1;
    const bool inside = edge->first <= character;
    *last = KL_MIN(*last, inside ? edge->last : edge->first - 1);
    return inside ? edge->target : -1;
}

int32_t kl_dfa_run(const kl_dfa *dfa, int32_t state, kl_span text) {
    for (size_t offset = 0; offset < text.length && state >= 0;) {
        int32_t last = KL_LAST_CHARACTER;
        state = kl_dfa_follow(&dfa->states[state], kl_utf8_next(text.data, &offset), &last);
    }
    return state;
}

bool kl_dfa_matches(const kl_dfa *dfa, kl_span text) {
    const int32_t state = kl_dfa_run(dfa, 0, text);
    return state >= 0 && dfa->states[state].accepts;
}

/* ---- Exploring ---- */

typedef struct explorer {
    kl_compiler *compiler;
    const kl_machine *machine;
    json_t *numbers; /* from the machine's states to ours */
    kl_buffer found; /* the machine's states in that order, each after its int32_t length */
    kl_buffer states, edges, current, next;
} explorer;

static int32_t number_of(explorer *self, kl_span state) {
    const json_t *known = json_object_getn(self->numbers, state.data, state.length);
    if (known) return (int32_t)json_integer_value(known);
    const int32_t number = (int32_t)json_object_size(self->numbers), length = (int32_t)state.length;
    if (number && number == self->machine->most_states) {
        kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                  "too costly: the pattern needs more than %d states", number);
    }
    if (json_object_setn_new_nocheck(self->numbers, state.data, state.length, json_integer(number)))
        kl_out_of_memory(self->compiler);
    kl_spend(self->compiler, 4 * (size_t)STEPS_PER_TRANSITION);
    kl_append(self->compiler, &self->found, &length, sizeof length);
    kl_append(self->compiler, &self->found, state.data, state.length);
    return number;
}

static void add_edge(explorer *self, kl_edge edge) {
    if (self->edges.length) {
        kl_edge *previous = (kl_edge *)(self->edges.data + self->edges.length) - 1;
        if (previous->target == edge.target && previous->last + 1 == edge.first) {
            previous->last = edge.last;
            return;
        }
    }
    kl_append(self->compiler, &self->edges, &edge, sizeof edge);
}

static void tabulate(explorer *self, kl_span state) {
    const kl_machine *machine = self->machine;
    self->edges.length = 0;
    for (int32_t first = 0; first <= KL_LAST_CHARACTER;) {
        if (!kl_spend(self->compiler, STEPS_PER_TRANSITION)) return;
        self->next.length = 0;
        int32_t last = machine->step(machine->context, state, first, &self->next);
        if (first < KL_FIRST_SURROGATE) last = KL_MIN(last, KL_FIRST_SURROGATE - 1);
        const kl_span next = {self->next.data, self->next.length};
        if (next.length) add_edge(self, (kl_edge){first, last, number_of(self, next)});
        first = last + 1 == KL_FIRST_SURROGATE ? KL_LAST_SURROGATE + 1 : last + 1;
    }
    const kl_dfa_state row = {kl_keep(self->compiler, self->edges.data, self->edges.length),
                              (int32_t)(self->edges.length / sizeof(kl_edge)),
                              machine->accepts(machine->context, state)};
    kl_append(self->compiler, &self->states, &row, sizeof row);
}

const kl_dfa *kl_dfa_explore(kl_compiler *compiler, const kl_machine *machine, kl_span start) {
    if (kl_failed(compiler)) return NULL;
    explorer self = {.compiler = compiler, .machine = machine, .numbers = json_object()};
    number_of(&self, start);
    for (size_t offset = 0; offset < self.found.length && !kl_failed(compiler);) {
        int32_t length;
        memcpy(&length, self.found.data + offset, sizeof length);
        offset += sizeof length;
        self.current.length = 0; /* a copy, since `found` may move */
        if (kl_append(compiler, &self.current, self.found.data + offset, (size_t)length))
            tabulate(&self, (kl_span){self.current.data, self.current.length});
        offset += (size_t)length;
    }
    kl_dfa *dfa = kl_allocate(compiler, 1, sizeof *dfa + self.states.length);
    if (dfa && self.states.data) {
        dfa->count = (int32_t)(self.states.length / sizeof *dfa->states);
        memcpy(dfa->states, self.states.data, self.states.length);
    }
    json_decref(self.numbers);
    free(self.found.data);
    free(self.states.data);
    free(self.edges.data);
    free(self.current.data);
    free(self.next.data);
    return dfa;
}

/* ---- Two automata in step. A state is one of each; the second is -1 once it has none. ---- */

typedef struct product {
    kl_compiler *compiler;
    const kl_dfa *kept, *other;
    bool subtracts;
} product;

static bool product_accepts(void *context, kl_span state) {
    const product *self = context;
    const int32_t *pair = (const int32_t *)state.data;
    const bool in_other = pair[1] >= 0 && self->other->states[pair[1]].accepts;
    return self->kept->states[pair[0]].accepts && in_other != self->subtracts;
}

static int32_t product_step(void *context, kl_span state, int32_t character, kl_buffer *next) {
    const product *self = context;
    const int32_t *pair = (const int32_t *)state.data;
    int32_t last = KL_LAST_CHARACTER;
    int32_t after[2] = {kl_dfa_follow(&self->kept->states[pair[0]], character, &last), -1};
    if (after[0] < 0) return last;
    if (pair[1] >= 0) after[1] = kl_dfa_follow(&self->other->states[pair[1]], character, &last);
    if (after[1] >= 0 || self->subtracts) kl_append(self->compiler, next, after, sizeof after);
    return last;
}

static const kl_dfa *explore_product(product self) {
    const uintptr_t operands[] = {(uintptr_t)self.kept, (uintptr_t)self.other, self.subtracts};
    const kl_span key = {(const char *)operands, sizeof operands};
    const kl_dfa *dfa = kl_table_find(self.compiler->products, key);
    if (dfa) return dfa;
    const kl_machine machine = {product_accepts, product_step, &self, 0};
    const int32_t start[2] = {0, 0};
    dfa = kl_dfa_explore(self.compiler, &machine, (kl_span){(const char *)start, sizeof start});
    kl_table_add(self.compiler, self.compiler->products, key, dfa);
    return dfa;
}

const kl_dfa *kl_dfa_intersect(kl_compiler *compiler, const kl_dfa *kept, const kl_dfa *other) {
    return explore_product((product){compiler, kept, other, false});
}

const kl_dfa *kl_dfa_subtract(kl_compiler *compiler, const kl_dfa *kept, const kl_dfa *other) {
    return explore_product((product){compiler, kept, other, true});
}

/* ---- Sorted texts. A state is those that start with what has been read. ---- */

typedef struct text_list {
    kl_compiler *compiler;
    const kl_span *texts;
} text_list;

typedef struct text_range {
    uint32_t first, end, offset;
} text_range;

static bool texts_accept(void *context, kl_span state) {
    const text_list *self = context;
    const text_range *range = (const text_range *)state.data;
    return range->first < range->end && self->texts[range->first].length == range->offset;
}

/* The first text of the range that goes on with `character` or a later one. */
static uint32_t text_from(const text_list *self, text_range range, int32_t character) {
    while (range.first < range.end) {
        const uint32_t middle = (range.first + range.end) / 2;
        const kl_span text = self->texts[middle];
        size_t offset = range.offset;
        if (offset == text.length || kl_utf8_next(text.data, &offset) < character) {
            range.first = middle + 1;
        } else {
            range.end = middle;
        }
    }
    return range.first;
}

static int32_t texts_step(void *context, kl_span state, int32_t character, kl_buffer *next) {
    const text_list *self = context;
    const text_range range = *(const text_range *)state.data;
    const uint32_t first = text_from(self, range, character);
    if (first == range.end) return KL_LAST_CHARACTER;
    size_t offset = range.offset;
    const int32_t found = kl_utf8_next(self->texts[first].data, &offset);
    if (found > character) return found - 1;
    const text_range after = {first, text_from(self, range, character + 1), (uint32_t)offset};
    kl_append(self->compiler, next, &after, sizeof after);
    return character;
}

int kl_compare_spans(const void *first, const void *second) {
    const kl_span *a = first, *b = second;
    const int order = memcmp(a->data, b->data, KL_MIN(a->length, b->length));
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

const kl_dfa *kl_dfa_of_texts(kl_compiler *compiler, kl_span *texts, size_t count) {
    if (!kl_spend(compiler, 16 * count)) return NULL;
    if (count) qsort(texts, count, sizeof *texts, kl_compare_spans);
    text_list self = {compiler, texts};
    const kl_machine machine = {texts_accept, texts_step, &self, 0};
    const text_range all = {0, (uint32_t)count, 0};
    return kl_dfa_explore(compiler, &machine, (kl_span){(const char *)&all, sizeof all});
}
