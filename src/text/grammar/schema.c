/* Values: the choices that their terms leave open, their types, and arrays. */
#include "text/grammar/schema_terms.h"

/* A run of white space is one space, or a line break and its indentation. */
#define SPACE "( |\\n[ \\t]{0,16})?"

enum { DEEPEST_CONFLICT = 4, RESERVED_STEPS = KL_GRAMMAR_STEPS / 8 };

typedef struct waiting_value {
    kl_node *node;
    kl_terms terms;
} waiting_value;

const kl_node *kl_value_node(kl_schema *self, const kl_terms *terms) {
    const kl_span key = {(const char *)terms,
                         offsetof(kl_terms, at) + (size_t)terms->count * sizeof(kl_term)};
    kl_node *node = kl_table_find(self->nodes, key);
    if (node) return node;
    node = kl_choice_node(self->compiler, NULL, 0);
    kl_table_add(self->compiler, self->nodes, key, node);
    const waiting_value value = {node, *terms};
    kl_append(self->compiler, &self->waiting, &value, sizeof value);
    return node;
}

static const kl_node *literal(kl_schema *self, const char *text) {
    return kl_literal_node(self->compiler, kl_c_span(text));
}

/* Frees the list. */
static const kl_node *choice_of_listed(kl_schema *self, kl_buffer *list) {
    const kl_node *node = kl_choice_node(self->compiler, KL_LISTED_NODES(*list));
    free(list->data);
    return node;
}

static const kl_node *enclosed(kl_schema *self, const char *open, const kl_node *inside,
                               const char *close) {
    const kl_node *first = literal(self, open), *last = literal(self, close);
    return kl_sequence_node(self->compiler,
                            KL_NODES(first, self->space, inside, self->space, last));
}

/* ---- Arrays. Before 2020, `items` was prefixItems if it was an array. ---- */

static const json_t *prefix_of(const kl_term *term) {
    const json_t *items = kl_keyword(term, "items");
    return json_is_array(items) ? items : kl_keyword(term, "prefixItems");
}

static const kl_node *item_node(kl_schema *self, const kl_terms *array, size_t index) {
    kl_terms terms = kl_no_terms();
    KL_FOR_EACH_TERM (term, array) {
        const json_t *own = json_array_get(prefix_of(term), index),
                     *rest = kl_keyword(term, "items");
        if (json_is_array(rest)) rest = kl_keyword(term, "additionalItems");
        kl_add_term(self, &terms, own ? own : rest, -1);
    }
    return kl_value_node(self, &terms);
}

static const kl_node *items_node(kl_schema *self, const kl_terms *terms) {
    kl_compiler *compiler = self->compiler;
    const uint32_t least = kl_largest_count(terms, "minItems");
    const uint32_t most = kl_smallest_count(terms, "maxItems");
    uint32_t prefix = 0;
    KL_FOR_EACH_TERM (term, terms)
        prefix = KL_MAX(prefix, (uint32_t)json_array_size(prefix_of(term)));
    prefix = KL_MIN(prefix, most);
    const kl_node *rest = kl_repeat_node(compiler, item_node(self, terms, prefix), self->comma,
                                         least > prefix ? least - prefix : 1,
                                         most == KL_UNLIMITED ? most : most - prefix);
    for (uint32_t index = prefix; !kl_failed(compiler); index--) {
        if (index) rest = kl_sequence_node(compiler, KL_NODES(self->comma, rest));
        if (index >= least) rest = kl_optional_node(compiler, rest);
        if (!index) break;
        const kl_node *item = item_node(self, terms, index - 1);
        rest = kl_sequence_node(compiler, KL_NODES(item, rest));
    }
    return rest;
}

/* ---- Constants ---- */

/* A schema that only this array or object satisfies, or NULL if memory runs out. */
static json_t *schema_of_constant(json_t *value) {
    const bool is_array = json_is_array(value);
    json_t *parts = is_array ? json_array() : json_object(), *names = json_array(), *part;
    const char *key;
    size_t index;
    int failed = 0;
    json_array_foreach(value, index, part) failed |=
        json_array_append_new(parts, json_pack("{sO}", "const", part));
    json_object_foreach(value, key, part) {
        failed |= json_object_set_new(parts, key, json_pack("{sO}", "const", part));
        failed |= json_array_append_new(names, json_string(key));
    }
    json_t *schema = is_array
                         ? json_pack("{ss,sO,sb,sI}", "type", "array", "prefixItems", parts,
                                     "items", 0, "minItems", (json_int_t)json_array_size(value))
                         : json_pack("{ss,sO,sO,sb}", "type", "object", "properties", parts,
                                     "required", names, "additionalProperties", 0);
    json_decref(parts);
    json_decref(names);
    if (!failed) return schema;
    json_decref(schema);
    return NULL;
}

/* A constant that is not a string or a number. */
static const kl_node *constant_node(kl_schema *self, const kl_terms *terms, json_t *value) {
    if (json_is_null(value)) return literal(self, "null");
    if (json_is_boolean(value)) return literal(self, json_is_true(value) ? "true" : "false");
    if (!kl_spend(self->compiler, 128 * (json_array_size(value) + json_object_size(value))))
        return NULL;
    kl_terms exact = *terms;
    exact.raw = false;
    for (int32_t i = 0; i < exact.count; i++) exact.at[i].open &= ~(uint32_t)KL_OPEN_CONSTANTS;
    kl_add_made_term(self, &exact, schema_of_constant(value));
    return kl_value_node(self, &exact);
}

/* ---- Types ---- */

/* A parameter's value and the tag after it. `string` is its branch for strings, or NULL. */
static const kl_node *with_closing_tag(kl_schema *self, const kl_node *value,
                                       const kl_node *string) {
    kl_compiler *compiler = self->compiler;
    const kl_parameter_syntax *syntax = self->options->parameters;
    const kl_span after = syntax->after, rest = {after.data + 1, after.length - 1};
    const kl_node *whole =
        kl_sequence_node(compiler, KL_NODES(value, kl_literal_node(compiler, after)));
    if (!syntax->shared || !string || !string->may_be_empty) return whole;
    return kl_choice_node(compiler, KL_NODES(whole, kl_literal_node(compiler, rest)));
}

static const kl_node *typed_node(kl_schema *self, const kl_terms *terms) {
    enum { NUMBERS = KL_TYPE_INTEGER | KL_TYPE_FRACTION };
    kl_compiler *compiler = self->compiler;
    kl_buffer nodes = {0}, values = {0};
    const kl_buffer *constants = kl_list_constants(self, terms, &values) ? &values : NULL;
    uint16_t types = constants ? 0 : terms->types;
    for (size_t i = 0; i < values.length / sizeof(json_t *); i++) {
        json_t *value = ((json_t **)values.data)[i];
        const uint16_t gathered = kl_type_of(value) & (KL_TYPE_STRING | NUMBERS);
        if (!gathered) kl_append_node(compiler, &nodes, constant_node(self, terms, value));
        types |= gathered;
    }
    if (types & KL_TYPE_NULL) kl_append_node(compiler, &nodes, literal(self, "null"));
    if (types & KL_TYPE_BOOLEAN) {
        kl_append_node(compiler, &nodes, literal(self, "true"));
        kl_append_node(compiler, &nodes, literal(self, "false"));
    }
    if (types & NUMBERS) kl_append_node(compiler, &nodes, kl_number_node(self, terms, constants));
    const kl_node *string = types & KL_TYPE_STRING ? kl_string_node(self, terms, constants) : NULL;
    if (string) kl_append_node(compiler, &nodes, string);
    if (types & KL_TYPE_ARRAY)
        kl_append_node(compiler, &nodes, enclosed(self, "[", items_node(self, terms), "]"));
    if (types & KL_TYPE_OBJECT)
        kl_append_node(compiler, &nodes,
                       enclosed(self, "{", kl_members_node(self, terms, NULL), "}"));
    free(values.data);
    const kl_node *value = choice_of_listed(self, &nodes);
    return terms->raw ? with_closing_tag(self, value, string) : value;
}

/* ---- anyOf and oneOf ---- */

typedef struct branching {
    int32_t term;
    uint32_t kind;          /* KL_OPEN_ANY_OF or KL_OPEN_ONE_OF */
    const json_t *branches; /* NULL if no term has a branch left to choose */
} branching;

static branching find_branching(const kl_terms *terms) {
    for (int32_t i = 0; i < terms->count; i++) {
        const kl_term *term = &terms->at[i];
        if (term->open & KL_OPEN_ANY_OF)
            return (branching){i, KL_OPEN_ANY_OF, kl_keyword(term, "anyOf")};
        if (term->open & KL_OPEN_ONE_OF)
            return (branching){i, KL_OPEN_ONE_OF, kl_keyword(term, "oneOf")};
    }
    return (branching){0};
}

/* Pydantic and OpenAPI pick a branch by a discriminator, which must then be there. */
static kl_terms before_branch(kl_schema *self, const kl_terms *terms, branching at) {
    kl_terms before = *terms;
    before.at[at.term].open &= ~at.kind;
    json_t *tag = json_object_get(json_object_get(terms->at[at.term].schema, "discriminator"),
                                  "propertyName");
    if (json_is_string(tag)) kl_add_made_term(self, &before, json_pack("{s[O]}", "required", tag));
    return before;
}

static kl_terms with_branch(kl_schema *self, const kl_terms *terms, branching at, size_t branch) {
    kl_terms chosen = *terms;
    kl_add_term(self, &chosen, json_array_get(at.branches, branch), at.term);
    return chosen;
}

static bool is_impossible(kl_schema *self, const kl_terms *terms, int depth);

static bool has_impossible_property(kl_schema *self, const kl_terms *terms, int depth) {
    KL_FOR_EACH_TERM (term, terms) {
        const json_t *required = kl_keyword(term, "required");
        for (size_t i = 0; i < json_array_size(required); i++) {
            const kl_span name = kl_json_span(json_array_get(required, i));
            if (!kl_spend(self->compiler, 16 + name.length)) return true;
            if (!name.data) continue;
            const kl_terms property = kl_property_terms(self, terms, name);
            if (is_impossible(self, &property, depth + 1)) return true;
        }
    }
    return false;
}

/* Whether types, constants or required properties show that no value satisfies the terms. */
static bool is_impossible(kl_schema *self, const kl_terms *terms, int depth) {
    if (!terms->types || !kl_spend(self->compiler, 16)) return true;
    kl_buffer constants = {0};
    const bool listed = kl_list_constants(self, terms, &constants);
    free(constants.data);
    if (listed || depth == DEEPEST_CONFLICT) return listed && !constants.length;
    if (terms->types == KL_TYPE_OBJECT && has_impossible_property(self, terms, depth)) return true;
    const branching at = find_branching(terms);
    if (!at.branches) return false;
    const kl_terms before = before_branch(self, terms, at);
    for (size_t i = 0; i < json_array_size(at.branches); i++) {
        const kl_terms chosen = with_branch(self, &before, at, i);
        if (!is_impossible(self, &chosen, depth + 1)) return false;
    }
    return true;
}

/* oneOf is anyOf where no value can satisfy two branches. */
static void check_exclusive(kl_schema *self, const kl_terms *chosen, branching at, size_t branch) {
    for (size_t other = 0; other < branch && !kl_failed(self->compiler); other++) {
        const kl_terms both = with_branch(self, chosen, at, other);
        if (is_impossible(self, &both, 0)) continue;
        kl_refuse(
            self->compiler, KEEL_UNSUPPORTED,
            "cannot be enforced: a value might satisfy both branch %zu and branch %zu; use anyOf",
            other, branch);
    }
    kl_blame(self, chosen->at[at.term].schema, "oneOf");
}

typedef const kl_node *node_maker(kl_schema *self, const kl_terms *terms);

static const kl_node *branches_node(kl_schema *self, const kl_terms *terms, branching at,
                                    node_maker *make) {
    const kl_terms before = before_branch(self, terms, at);
    kl_buffer nodes = {0};
    for (size_t i = 0; i < json_array_size(at.branches) && !kl_failed(self->compiler); i++) {
        const kl_terms chosen = with_branch(self, &before, at, i);
        if (at.kind == KL_OPEN_ONE_OF && !self->options->best_effort)
            check_exclusive(self, &chosen, at, i);
        if (chosen.types) kl_append_node(self->compiler, &nodes, make(self, &chosen));
    }
    return choice_of_listed(self, &nodes);
}

/* ---- The whole schema ---- */

static const kl_node *parameters_node(kl_schema *self, const kl_terms *terms) {
    if (!(terms->types & KL_TYPE_OBJECT)) return kl_choice_node(self->compiler, NULL, 0);
    const branching at = find_branching(terms);
    if (at.branches) return branches_node(self, terms, at, parameters_node);
    KL_FOR_EACH_TERM (term, terms) {
        if (!(term->open & KL_OPEN_CONSTANTS)) continue;
        kl_refuse(self->compiler, KEEL_UNSUPPORTED, "cannot be enforced on all parameters at once");
        kl_blame(self, term->schema, kl_keyword(term, "enum") ? "enum" : "const");
    }
    return kl_members_node(self, terms, self->options->parameters);
}

static void define_waiting_values(kl_schema *self) {
    while (self->waiting.length && !kl_failed(self->compiler)) {
        waiting_value value;
        self->waiting.length -= sizeof value;
        memcpy(&value, self->waiting.data + self->waiting.length, sizeof value);
        const kl_terms *terms = &value.terms;
        const branching at = find_branching(terms);
        const kl_node *body =
            at.branches ? branches_node(self, terms, at, kl_value_node) : typed_node(self, terms);
        kl_define_node(self->compiler, value.node, body);
        if (kl_failed(self->compiler) && terms->count && !self->options->best_effort)
            kl_blame(self, terms->at[0].schema, NULL);
    }
}

/* `types` limits the outermost value. */
static const kl_node *compile(kl_compiler *compiler, const json_t *root, uint16_t types,
                              const kl_schema_options *options) {
    const kl_node *since = compiler->last_node;
    const bool compact = options->compact;
    kl_schema self = {compiler, root, options, .made = json_array(), .nodes = json_object()};
    self.space = kl_regex_node(compiler, kl_c_span(compact ? "" : SPACE));
    self.colon = kl_regex_node(compiler, kl_c_span(compact ? ":" : ": ?"));
    self.comma = kl_regex_node(compiler, kl_c_span(compact ? "," : "," SPACE));
    kl_terms terms = {.types = types};
    kl_add_term(&self, &terms, root, -1);
    const kl_node *node =
        options->parameters ? parameters_node(&self, &terms) : kl_value_node(&self, &terms);
    define_waiting_values(&self);
    kl_settle_nodes(compiler, since);
    if (!kl_failed(compiler) && !node->possible)
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "no value satisfies the schema");
    json_decref(self.made);
    json_decref(self.nodes);
    free(self.waiting.data);
    return kl_failed(compiler) ? NULL : node;
}

const kl_node *kl_compile_schema(kl_compiler *compiler, const json_t *schema,
                                 const kl_schema_options *options) {
    const uint16_t types = options->only_objects ? KL_TYPE_OBJECT : KL_TYPE_ANY;
    if (kl_failed(compiler)) return NULL;
    /* Costly schemas must leave something for the other parts, and for their own stand-ins. */
    const size_t spare = compiler->steps_left - KL_MIN(compiler->steps_left, RESERVED_STEPS);
    const size_t held_back = options->best_effort ? compiler->steps_left - spare / 2 : 0;
    compiler->steps_left -= held_back;
    const kl_node *node = compile(compiler, schema, types, options);
    compiler->steps_left += held_back;
    if (!node && options->best_effort) {
        compiler->out_of_steps = false;
        kl_forgive(compiler);
        node = compile(compiler, NULL, types, options);
    }
    kl_locate_failure(compiler, options->name, options->named, schema, NULL);
    return node;
}
