/* Strings and numbers. */
#include <math.h>

#include "text/grammar/formats.h"
#include "text/grammar/number.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_terms.h"

enum { DECIMAL_STEPS = 256 };

/* Intersects `*dfa`, which is NULL for any text, with what a keyword has just been made into. */
static void narrow(kl_schema *self, const kl_dfa **dfa, const kl_dfa *by, const kl_term *term,
                   const char *keyword) {
    if (by && *dfa) by = kl_dfa_intersect(self->compiler, *dfa, by);
    if (by) *dfa = by;
    kl_blame(self, term->schema, keyword);
}

static const kl_dfa *dfa_of_listed(kl_schema *self, kl_buffer *texts) {
    const kl_dfa *dfa =
        kl_dfa_of_texts(self->compiler, (kl_span *)texts->data, texts->length / sizeof(kl_span));
    free(texts->data);
    return dfa;
}

/* ---- Strings ---- */

static const kl_dfa *any_text(kl_schema *self) {
    return kl_regex_search(self->compiler, kl_c_span(""));
}

const kl_dfa *kl_string_dfa(kl_schema *self, const kl_terms *terms, const kl_buffer *constants) {
    kl_compiler *compiler = self->compiler;
    const kl_dfa *dfa = NULL;
    KL_FOR_EACH_TERM (term, terms) {
        const json_t *pattern = kl_keyword(term, "pattern");
        const char *format = json_string_value(kl_keyword(term, "format"));
        if (pattern)
            narrow(self, &dfa, kl_regex_search(compiler, kl_json_span(pattern)), term, "pattern");
        if (format) narrow(self, &dfa, kl_format_dfa(compiler, format), term, "format");
    }
    if (!constants) return dfa ? dfa : any_text(self);
    const json_t *const *values = (const json_t *const *)constants->data;
    kl_buffer texts = {0};
    for (size_t i = 0; i < constants->length / sizeof(json_t *); i++) {
        const kl_span text = kl_json_span(values[i]);
        if (text.data && kl_spend(compiler, text.length) && (!dfa || kl_dfa_matches(dfa, text)))
            kl_append(compiler, &texts, &text, sizeof text);
    }
    return dfa_of_listed(self, &texts);
}

const kl_node *kl_string_node(kl_schema *self, const kl_terms *terms, const kl_buffer *constants) {
    kl_compiler *compiler = self->compiler;
    const kl_dfa *dfa = kl_string_dfa(self, terms, constants);
    /* A model that is denied the character it wants should not be offered an escape instead. */
    kl_spelling spelling = dfa == any_text(self) ? KL_SPELL_JSON : KL_SPELL_PLAIN_JSON;
    if (terms->raw) {
        const kl_parameter_syntax *syntax = self->options->parameters;
        dfa = kl_dfa_intersect(compiler, dfa,
                               kl_texts_before(compiler, syntax->after, syntax->shared));
        spelling = KL_SPELL_RAW;
    }
    kl_node *node = kl_text_node(compiler, dfa, spelling, kl_largest_count(terms, "minLength"),
                                 kl_smallest_count(terms, "maxLength"));
    if (node) node->is_bare_string = terms->raw;
    return node;
}

/* ---- Numbers ---- */

/* A reader rounds a fraction to a double, so that must stay a whole double off an exclusive bound.
 */
static const kl_dfa *bounded(kl_schema *self, const kl_terms *terms, const json_t *bound, int side,
                             bool exclusive) {
    const bool whole = !(terms->types & KL_TYPE_FRACTION);
    const double inner = nextafter(json_number_value(bound), (double)side * INFINITY);
    const bool moves = exclusive && !whole && isfinite(inner);
    if (!kl_spend(self->compiler, DECIMAL_STEPS)) return NULL;
    const kl_decimal value = moves ? kl_decimal_of_double(inner) : kl_decimal_of_json(bound);
    return kl_numbers_within(self->compiler, (kl_bound){value, side, moves || !exclusive, whole});
}

/* In draft 4, the exclusive keyword is a boolean that changes the meaning of the other. */
static void narrow_to_side(kl_schema *self, const kl_dfa **dfa, const kl_terms *terms, int side) {
    const char *name = side > 0 ? "minimum" : "maximum";
    const char *exclusive_name = side > 0 ? "exclusiveMinimum" : "exclusiveMaximum";
    KL_FOR_EACH_TERM (term, terms) {
        const json_t *bound = kl_keyword(term, name), *exclusive = kl_keyword(term, exclusive_name);
        if (bound)
            narrow(self, dfa, bounded(self, terms, bound, side, json_is_true(exclusive)), term,
                   name);
        if (json_is_number(exclusive))
            narrow(self, dfa, bounded(self, terms, exclusive, side, true), term, exclusive_name);
    }
}

static const kl_dfa *number_dfa(kl_schema *self, const kl_terms *terms) {
    kl_compiler *compiler = self->compiler;
    const bool whole = !(terms->types & KL_TYPE_FRACTION);
    const kl_dfa *syntax =
        kl_number_syntax_dfa(compiler, whole ? KL_INTEGERS : KL_COMPARABLE_NUMBERS);
    const kl_dfa *dfa = syntax;
    narrow_to_side(self, &dfa, terms, 1);
    narrow_to_side(self, &dfa, terms, -1);
    KL_FOR_EACH_TERM (term, terms) {
        const json_t *unit = kl_keyword(term, "multipleOf");
        if (unit)
            narrow(self, &dfa, kl_multiples_of(compiler, kl_decimal_of_json(unit)), term,
                   "multipleOf");
    }
    return dfa == syntax && !whole ? kl_number_syntax_dfa(compiler, KL_NUMBERS) : dfa;
}

/* A whole constant that the schema writes as 1.0 may be written either way. */
static void list_spellings(kl_schema *self, kl_buffer *texts, const kl_dfa *allowed,
                           const json_t *value) {
    const kl_decimal decimal = kl_decimal_of_json(value);
    kl_span text = kl_write_decimal(self->compiler, &decimal);
    if (!kl_spend(self->compiler, DECIMAL_STEPS) || !kl_dfa_matches(allowed, text)) return;
    kl_append(self->compiler, texts, &text, sizeof text);
    if (!json_is_real(value) || strpbrk(text.data, ".e")) return;
    char *longer = kl_allocate(self->compiler, text.length + sizeof ".0", 1);
    if (!longer) return;
    memcpy(mempcpy(longer, text.data, text.length), ".0", sizeof ".0");
    text = kl_c_span(longer);
    kl_append(self->compiler, texts, &text, sizeof text);
}

const kl_node *kl_number_node(kl_schema *self, const kl_terms *terms, const kl_buffer *constants) {
    const kl_dfa *dfa = number_dfa(self, terms);
    if (constants) {
        const json_t *const *values = (const json_t *const *)constants->data;
        kl_buffer texts = {0};
        for (size_t i = 0; i < constants->length / sizeof(json_t *); i++) {
            if (json_is_number(values[i]) && !kl_failed(self->compiler))
                list_spellings(self, &texts, dfa, values[i]);
        }
        dfa = dfa_of_listed(self, &texts);
    }
    return kl_text_node(self->compiler, dfa, KL_SPELL_RAW, 0, KL_LONGEST_NUMBER);
}
