/* Objects: the properties that the schemas name, in their order, and then any others. */
#include "text/grammar/regex.h"
#include "text/grammar/schema_terms.h"

enum { MOST_PATTERNS = 6 };

/* One entry of a term's patternProperties. */
typedef struct name_pattern {
    const kl_term *term;
    const kl_dfa *names;
    const json_t *schema;
} name_pattern;

typedef struct object {
    kl_schema *schema;
    const kl_terms *terms;
    const kl_parameter_syntax *syntax;
    name_pattern patterns[MOST_PATTERNS];
    size_t pattern_count;
    json_t *names;            /* each named property, and whether it is required */
    const kl_dfa *valid_name; /* from propertyNames, with the next two */
    uint32_t shortest_name, longest_name;
    const kl_node *separator;
} object;

/* ---- What applies to a name ---- */

static void read_patterns(object *self) {
    kl_compiler *compiler = self->schema->compiler;
    KL_FOR_EACH_TERM (term, self->terms) {
        const char *key;
        json_t *schema, *table = (json_t *)kl_keyword(term, "patternProperties");
        json_object_foreach(table, key, schema) {
            if (self->pattern_count == MOST_PATTERNS) {
                kl_refuse(compiler, KEEL_INVALID_ARGUMENT,
                          "too costly: an object may have %d patterns", MOST_PATTERNS);
            }
            const kl_dfa *names = kl_regex_search(compiler, kl_c_span(key));
            if (names) self->patterns[self->pattern_count++] = (name_pattern){term, names, schema};
            kl_blame(self->schema, table, key);
        }
    }
}

/* The terms of a property whose name matches the patterns in `matched`. For one that no schema
 * names, `name.data` is NULL. */
static kl_terms terms_of(const object *self, kl_span name, uint32_t matched) {
    kl_terms terms = kl_no_terms();
    terms.raw = self->syntax != NULL;
    KL_FOR_EACH_TERM (term, self->terms) {
        const json_t *own =
            json_object_getn(kl_keyword(term, "properties"), name.data, name.length);
        bool covered = own != NULL;
        kl_add_term(self->schema, &terms, own, -1);
        for (size_t i = 0; i < self->pattern_count; i++) {
            if (self->patterns[i].term != term || !(matched >> i & 1)) continue;
            kl_add_term(self->schema, &terms, self->patterns[i].schema, -1);
            covered = true;
        }
        if (!covered)
            kl_add_term(self->schema, &terms, kl_keyword(term, "additionalProperties"), -1);
    }
    return terms;
}

static kl_terms terms_of_named(const object *self, kl_span name) {
    uint32_t matched = 0;
    for (size_t i = 0; i < self->pattern_count; i++)
        matched |= (uint32_t)kl_dfa_matches(self->patterns[i].names, name) << i;
    return terms_of(self, name, matched);
}

kl_terms kl_property_terms(kl_schema *schema, const kl_terms *terms, kl_span name) {
    object self = {.schema = schema, .terms = terms};
    read_patterns(&self);
    return terms_of_named(&self, name);
}

static void read_name_rules(object *self) {
    kl_schema *schema = self->schema;
    kl_terms terms = kl_no_terms();
    KL_FOR_EACH_TERM (term, self->terms)
        kl_add_term(schema, &terms, kl_keyword(term, "propertyNames"), -1);
    KL_FOR_EACH_TERM (term, &terms) {
        if (!(term->open & (KL_OPEN_ANY_OF | KL_OPEN_ONE_OF))) continue;
        kl_refuse(schema->compiler, KEEL_UNSUPPORTED, "cannot be enforced in propertyNames");
        kl_blame(schema, term->schema, term->open & KL_OPEN_ANY_OF ? "anyOf" : "oneOf");
    }
    kl_buffer constants = {0};
    const bool listed =
        !(terms.types & KL_TYPE_STRING) || kl_list_constants(schema, &terms, &constants);
    self->valid_name = kl_string_dfa(schema, &terms, listed ? &constants : NULL);
    self->shortest_name = kl_largest_count(&terms, "minLength");
    self->longest_name = kl_smallest_count(&terms, "maxLength");
    free(constants.data);
}

/* A name keeps its place if it is there already. */
static void note_name(object *self, kl_span name, bool required) {
    if (kl_spend(self->schema->compiler, 32 + name.length) &&
        json_object_setn_new_nocheck(self->names, name.data, name.length, json_boolean(required)))
        kl_out_of_memory(self->schema->compiler);
}

static void read_names(object *self) {
    const char *key;
    size_t i, length;
    json_t *value;
    KL_FOR_EACH_TERM (term, self->terms) {
        json_t *properties = (json_t *)kl_keyword(term, "properties");
        json_object_keylen_foreach (properties, key, length, value)
            note_name(self, (kl_span){key, length}, false);
    }
    KL_FOR_EACH_TERM (term, self->terms) {
        const json_t *required = kl_keyword(term, "required");
        json_array_foreach(required, i, value) {
            if (json_is_string(value)) {
                note_name(self, kl_json_span(value), true);
            } else {
                kl_refuse(self->schema->compiler, KEEL_INVALID_ARGUMENT, "must list only names");
                kl_blame(self->schema, term->schema, "required");
            }
        }
    }
}

/* ---- One property ---- */

static const kl_node *member_node(const object *self, const kl_dfa *names, const kl_terms *terms) {
    kl_compiler *compiler = self->schema->compiler;
    const kl_parameter_syntax *syntax = self->syntax;
    const kl_spelling spelling = syntax ? KL_SPELL_RAW : KL_SPELL_PLAIN_JSON;
    const kl_node *name =
        kl_text_node(compiler, names, spelling, self->shortest_name, self->longest_name);
    const kl_node *value = kl_value_node(self->schema, terms);
    if (!syntax) return kl_sequence_node(compiler, KL_NODES(name, self->schema->colon, value));
    const kl_node *before = kl_literal_node(compiler, syntax->before);
    const kl_node *between = kl_literal_node(compiler, syntax->between);
    return kl_sequence_node(compiler, KL_NODES(before, name, between, value));
}

static const kl_node *named_member(const object *self, kl_span name) {
    if (kl_failed(self->schema->compiler)) return NULL;
    const kl_terms terms = terms_of_named(self, name);
    const size_t count = kl_dfa_matches(self->valid_name, name);
    return member_node(self, kl_dfa_of_texts(self->schema->compiler, &name, count), &terms);
}

/* Splits `names` by each pattern from `next` on. */
static const kl_node *members_by_pattern(const object *self, const kl_dfa *names, size_t next,
                                         uint32_t matched) {
    kl_compiler *compiler = self->schema->compiler;
    if (next == self->pattern_count) {
        const kl_terms terms = terms_of(self, (kl_span){0}, matched);
        return member_node(self, names, &terms);
    }
    const kl_dfa *pattern = self->patterns[next].names;
    const kl_node *inside = members_by_pattern(self, kl_dfa_intersect(compiler, names, pattern),
                                               next + 1, matched | 1U << next);
    const kl_node *outside =
        members_by_pattern(self, kl_dfa_subtract(compiler, names, pattern), next + 1, matched);
    return kl_choice_node(compiler, KL_NODES(inside, outside));
}

static bool allows_others(const object *self) {
    bool lists = false, mentions_others = false;
    KL_FOR_EACH_TERM (term, self->terms) {
        const json_t *others = kl_keyword(term, "additionalProperties");
        const json_t *patterns = kl_keyword(term, "patternProperties");
        if (json_is_false(others) && !patterns) return false;
        /* An empty list says that a function takes nothing, but within it that any keys do. */
        const json_t *properties = kl_keyword(term, "properties");
        lists |= json_object_size(properties) ||
                 (properties && self->terms->at[0].schema == self->schema->root);
        mentions_others |= others || patterns;
    }
    return !self->schema->options->closed || !lists || mentions_others;
}

/* A property that no schema names. */
static const kl_node *other_member(const object *self) {
    kl_compiler *compiler = self->schema->compiler;
    if (!allows_others(self)) return kl_choice_node(compiler, NULL, 0);
    kl_span *named = kl_allocate(compiler, json_object_size(self->names), sizeof *named);
    if (!named) return NULL;
    const char *key;
    size_t count = 0, length;
    json_t *required;
    json_object_keylen_foreach (self->names, key, length, required)
        named[count++] = (kl_span){key, length};
    const kl_dfa *names = self->valid_name;
    if (self->syntax)
        names = kl_dfa_intersect(compiler, names, kl_regex_whole(compiler, kl_c_span("[\\w.-]+")));
    names = kl_dfa_subtract(compiler, names, kl_dfa_of_texts(compiler, named, count));
    return members_by_pattern(self, names, 0, 0);
}

/* ---- All the properties ---- */

typedef struct member {
    const kl_node *node;
    bool required;
} member;

static const kl_node *in_any_order(const object *self, const member *members, size_t count) {
    const kl_node *children[KL_MAX_SHUFFLED + 2];
    uint32_t required = 0;
    for (size_t i = 0; i < count; i++) {
        children[i] = members[i].node;
        required |= (uint32_t)members[i].required << i;
    }
    children[count] = other_member(self);
    children[count + 1] = self->separator;
    return kl_shuffle_node(self->schema->compiler, children, count + 2, required);
}

/* What follows the named properties if `written` of them are there. Two of the others might have
 * the same name, so only one of them can count towards `least`. */
static const kl_node *others_after(const object *self, const kl_node *other, uint32_t written,
                                   uint32_t least, uint32_t most) {
    kl_compiler *compiler = self->schema->compiler;
    if (written + 1 < least || written > most) return kl_choice_node(compiler, NULL, 0);
    const uint32_t room = most == KL_UNLIMITED ? most : most - written;
    const kl_node *others = kl_repeat_node(compiler, other, self->separator, 1, room);
    if (written) others = kl_sequence_node(compiler, KL_NODES(self->separator, others));
    return written < least ? others : kl_optional_node(compiler, others);
}

/* Works backwards. rests[n] is what remains if n properties come before, or at least n for the
 * last. */
static const kl_node *in_order(const object *self, const member *members, size_t count,
                               uint32_t least, uint32_t most) {
    kl_compiler *compiler = self->schema->compiler;
    const size_t last = KL_MIN(count, most == KL_UNLIMITED ? KL_MAX(least, 1) : most + 1);
    const kl_node *other = other_member(self);
    const kl_node **rests = kl_allocate(compiler, last + 1, sizeof(kl_node *));
    if (!rests) return NULL;
    for (uint32_t n = 0; n <= last; n++) rests[n] = others_after(self, other, n, least, most);
    for (size_t i = count; i-- > 0 && !kl_failed(compiler);) {
        for (size_t n = 0; n <= KL_MIN(last, i); n++) {
            const kl_node *parts[] = {self->separator, members[i].node, rests[KL_MIN(n + 1, last)]};
            const kl_node *with = kl_sequence_node(compiler, n ? parts : parts + 1, n ? 3 : 2);
            rests[n] =
                members[i].required ? with : kl_choice_node(compiler, KL_NODES(with, rests[n]));
        }
    }
    return rests[0];
}

/* Gives the count to enforce. */
static uint32_t least_properties(const object *self) {
    uint32_t least = 0;
    KL_FOR_EACH_TERM (term, self->terms) {
        const kl_terms alone = {.count = 1, .at = {*term}};
        const uint32_t own = kl_largest_count(&alone, "minProperties");
        if (own <= json_object_size(self->names) + 1 || !allows_others(self)) {
            least = KL_MAX(least, own);
            continue;
        }
        kl_refuse(self->schema->compiler, KEEL_UNSUPPORTED,
                  "cannot be enforced: names that the schema does not list may repeat");
        kl_blame(self->schema, term->schema, "minProperties");
    }
    return least;
}

static const kl_node *all_members(const object *self) {
    member *members =
        kl_allocate(self->schema->compiler, json_object_size(self->names), sizeof *members);
    if (!members) return NULL;
    const char *key;
    size_t count = 0, length;
    json_t *required;
    json_object_keylen_foreach (self->names, key, length, required)
        members[count++] =
            (member){named_member(self, (kl_span){key, length}), json_is_true(required)};
    const uint32_t least = least_properties(self);
    const uint32_t most = kl_smallest_count(self->terms, "maxProperties");
    if (self->schema->options->any_order && count <= KL_MAX_SHUFFLED && !least &&
        most == KL_UNLIMITED)
        return in_any_order(self, members, count);
    return in_order(self, members, count, least, most);
}

const kl_node *kl_members_node(kl_schema *schema, const kl_terms *terms,
                               const kl_parameter_syntax *syntax) {
    object self = {
        .schema = schema,
        .terms = terms,
        .syntax = syntax,
        .names = json_object(),
        .separator = syntax ? kl_sequence_node(schema->compiler, NULL, 0) : schema->comma,
    };
    if (!self.names) return kl_out_of_memory(schema->compiler);
    read_patterns(&self);
    read_name_rules(&self);
    read_names(&self);
    const kl_node *members = all_members(&self);
    json_decref(self.names);
    return members;
}
