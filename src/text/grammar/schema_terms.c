#include "text/grammar/schema_terms.h"

#include <math.h>

enum { LONGEST_REFERENCE_CHAIN = 64, STEPS_PER_KEY = 8 };

/* ---- Keywords ---- */

static uint16_t named_types(const json_t *name) {
    static const struct {
        const char *name;
        uint16_t types;
    } TYPES[] = {{"null", KL_TYPE_NULL},       {"boolean", KL_TYPE_BOOLEAN},
                 {"integer", KL_TYPE_INTEGER}, {"number", KL_TYPE_INTEGER | KL_TYPE_FRACTION},
                 {"string", KL_TYPE_STRING},   {"array", KL_TYPE_ARRAY},
                 {"object", KL_TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < KL_COUNT(TYPES); i++) {
        if (strcmp(json_string_value(name), TYPES[i].name) == 0) return TYPES[i].types;
    }
    return 0;
}

/* 0 unless `value` names a type, or lists only such names. */
static uint16_t listed_types(const json_t *value) {
    uint16_t types = named_types(value);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const uint16_t named = named_types(json_array_get(value, i));
        if (!named || i == 7) return 0;
        types |= named;
    }
    return types;
}

uint16_t kl_type_of(const json_t *value) {
    const double number = json_number_value(value);
    if (json_is_number(value)) return number == floor(number) ? KL_TYPE_INTEGER : KL_TYPE_FRACTION;
    if (json_is_string(value)) return KL_TYPE_STRING;
    if (json_is_array(value)) return KL_TYPE_ARRAY;
    if (json_is_object(value)) return KL_TYPE_OBJECT;
    return json_is_null(value) ? KL_TYPE_NULL : KL_TYPE_BOOLEAN;
}

typedef enum shape {
    ANYTHING,
    TYPE_NAMES,
    STRING,
    NUMBER,
    BOUND,
    POSITIVE,
    COUNT,
    LIST,
    SCHEMAS,
    TABLE,
    SCHEMA,
    ITEMS,
    ONLY_FALSE, /* any other value cannot be enforced */
    ONLY_TRIVIAL,
    NEVER
} shape;

typedef struct keyword {
    const char *name;
    shape shape;
} keyword;

/* Any other key is an annotation. They are sorted. */
static const keyword KEYWORDS[] = {
    {"$dynamicRef", NEVER},
    {"$recursiveRef", NEVER},
    {"$ref", STRING},
    {"additionalItems", SCHEMA},
    {"additionalProperties", SCHEMA},
    {"allOf", SCHEMAS},
    {"anyOf", SCHEMAS},
    {"const", ANYTHING},
    {"contains", NEVER},
    {"dependencies", NEVER},
    {"dependentRequired", NEVER},
    {"dependentSchemas", NEVER},
    {"enum", LIST},
    {"exclusiveMaximum", BOUND},
    {"exclusiveMinimum", BOUND},
    {"format", STRING},
    {"if", NEVER},
    {"items", ITEMS},
    {"maxItems", COUNT},
    {"maxLength", COUNT},
    {"maxProperties", COUNT},
    {"maximum", NUMBER},
    {"minItems", COUNT},
    {"minLength", COUNT},
    {"minProperties", COUNT},
    {"minimum", NUMBER},
    {"multipleOf", POSITIVE},
    {"not", ONLY_TRIVIAL},
    {"oneOf", SCHEMAS},
    {"pattern", STRING},
    {"patternProperties", TABLE},
    {"prefixItems", LIST},
    {"properties", TABLE},
    {"propertyNames", SCHEMA},
    {"required", LIST},
    {"type", TYPE_NAMES},
    {"unevaluatedItems", NEVER},
    {"unevaluatedProperties", NEVER},
    {"uniqueItems", ONLY_FALSE},
};

static int by_name(const void *name, const void *entry) {
    return strcmp(name, ((const keyword *)entry)->name);
}

static const keyword *find_keyword(const char *name) {
    return bsearch(name, KEYWORDS, KL_COUNT(KEYWORDS), sizeof *KEYWORDS, by_name);
}

static bool is_schema(const json_t *value) {
    return json_is_object(value) || json_is_boolean(value);
}

/* What is wrong with the value, or NULL. */
static const char *complaint(shape kind, const json_t *value) {
    const double number = json_number_value(value);
    switch (kind) {
    case ANYTHING: return NULL;
    case TYPE_NAMES: return listed_types(value) ? NULL : "must name one or more of JSON's types";
    case STRING: return json_is_string(value) ? NULL : "must be a string";
    case NUMBER: return json_is_number(value) ? NULL : "must be a number";
    case BOUND: return json_is_number(value) || json_is_boolean(value) ? NULL : "must be a number";
    case POSITIVE: return number > 0 ? NULL : "must be a number above 0";
    case COUNT:
        return kl_type_of(value) == KL_TYPE_INTEGER && number >= 0 ? NULL : "must be a count";
    case LIST: return json_is_array(value) ? NULL : "must be an array";
    case SCHEMAS: return json_array_size(value) ? NULL : "must be an array of one or more schemas";
    case TABLE: return json_is_object(value) ? NULL : "must be an object";
    case SCHEMA: return is_schema(value) ? NULL : "must be a schema";
    case ITEMS: return is_schema(value) || json_is_array(value) ? NULL : "must be a schema";
    case ONLY_FALSE: return json_is_false(value) ? NULL : "cannot be enforced";
    case ONLY_TRIVIAL:
        return is_schema(value) && !json_object_size(value) ? NULL : "cannot be enforced";
    default: return "cannot be enforced";
    }
}

const json_t *kl_keyword(const kl_term *term, const char *name) {
    const json_t *value = json_object_get(term->schema, name);
    return value && !complaint(find_keyword(name)->shape, value) ? value : NULL;
}

void kl_blame(kl_schema *self, const json_t *schema, const char *key) {
    const kl_schema_options *options = self->options;
    if (options->best_effort) {
        kl_forgive(self->compiler);
    } else {
        kl_locate_failure(self->compiler, options->name, options->named, schema, key);
    }
}

/* Gives the number of keywords that are not annotations. */
static size_t check_keywords(kl_schema *self, const json_t *schema) {
    size_t count = 0;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)schema, key, value) {
        if (!kl_spend(self->compiler, STEPS_PER_KEY)) break;
        const keyword *known = find_keyword(key);
        const char *wrong = known ? complaint(known->shape, value) : NULL;
        count += known != NULL;
        if (!wrong) continue;
        kl_refuse(self->compiler,
                  known->shape >= ONLY_FALSE ? KEEL_UNSUPPORTED : KEEL_INVALID_ARGUMENT, "%s",
                  wrong);
        kl_blame(self, schema, key);
    }
    return count;
}

static uint32_t count_of(const json_t *value) {
    return (uint32_t)fmin(json_number_value(value), KL_UNLIMITED);
}

uint32_t kl_largest_count(const kl_terms *terms, const char *name) {
    uint32_t count = 0;
    KL_FOR_EACH_TERM (term, terms) count = KL_MAX(count, count_of(kl_keyword(term, name)));
    return count;
}

uint32_t kl_smallest_count(const kl_terms *terms, const char *name) {
    uint32_t count = KL_UNLIMITED;
    KL_FOR_EACH_TERM (term, terms) {
        const json_t *value = kl_keyword(term, name);
        if (value) count = KL_MIN(count, count_of(value));
    }
    return count;
}

/* ---- References ---- */

/* Reads one step of a JSON pointer in a URI's fragment into `key`. Gives what follows it. */
static const char *read_step(kl_compiler *compiler, const char *text, kl_buffer *key) {
    key->length = 0;
    kl_append(compiler, key, "", 0);
    while (*text && *text != '/') {
        char byte = *text++;
        if (byte == '~' && (*text == '0' || *text == '1')) {
            byte = *text++ == '0' ? '~' : '/';
        } else if (byte == '%' && strspn(text, "0123456789abcdefABCDEF") >= 2) {
            byte = (char)strtol((char[]){text[0], text[1], '\0'}, NULL, 16);
            text += 2;
        }
        kl_append(compiler, key, &byte, 1);
    }
    return text;
}

static const json_t *resolve(kl_schema *self, const char *reference) {
    if (reference[0] != '#' || (reference[1] && reference[1] != '/')) {
        return kl_refuse(self->compiler, KEEL_UNSUPPORTED,
                         "only a reference such as #/$defs/Name can be followed");
    }
    const json_t *target = self->root;
    kl_buffer key = {0};
    for (const char *rest = reference + 1; *rest && target;) {
        rest = read_step(self->compiler, rest + 1, &key);
        if (kl_failed(self->compiler)) break;
        char *end;
        const size_t index = strtoul(key.data, &end, 10);
        target = json_is_array(target) && !*end ? json_array_get(target, index)
                                                : json_object_getn(target, key.data, key.length);
    }
    free(key.data);
    if (is_schema(target)) return target;
    return kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT, "no schema is at %.200s", reference);
}

/* ---- Lists of terms ---- */

static void refuse_cycle(kl_schema *self, const json_t *schema) {
    kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
              "the schema refers to itself for the same value");
    kl_blame(self, schema, NULL);
}

/* Gives the new term's index, or -1. */
static int32_t append_term(kl_schema *self, kl_terms *terms, kl_term term) {
    for (int32_t above = term.parent; above >= 0; above = terms->at[above].parent) {
        if (terms->at[above].schema == term.schema) refuse_cycle(self, term.schema);
    }
    KL_FOR_EACH_TERM (known, terms) {
        if (known->schema == term.schema) return -1;
    }
    if (terms->count == KL_MAX_TERMS) {
        kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                  "too costly: more than %d schemas apply to one value", KL_MAX_TERMS);
        kl_blame(self, term.schema, NULL);
        return -1;
    }
    const json_t *type = kl_keyword(&term, "type"), *negated = kl_keyword(&term, "not");
    if (type) terms->types &= listed_types(type);
    if (negated && !json_is_false(negated)) terms->types = 0;
    if (kl_keyword(&term, "anyOf")) term.open |= KL_OPEN_ANY_OF;
    if (kl_keyword(&term, "oneOf")) term.open |= KL_OPEN_ONE_OF;
    if (kl_keyword(&term, "enum") || kl_keyword(&term, "const")) term.open |= KL_OPEN_CONSTANTS;
    terms->at[terms->count] = term;
    return terms->count++;
}

/* A schema that only refers to another is left out, so that all uses of that one share a node. */
void kl_add_term(kl_schema *self, kl_terms *terms, const json_t *schema, int32_t parent) {
    for (int chain = 0; json_is_object(schema) && kl_spend(self->compiler, STEPS_PER_KEY);
         chain++) {
        if (chain == LONGEST_REFERENCE_CHAIN) {
            kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                      "the schema refers to itself, or has more than %d references in a row",
                      LONGEST_REFERENCE_CHAIN - 1);
            kl_blame(self, schema, NULL);
            return;
        }
        const kl_term term = {schema, parent, 0};
        const size_t keyword_count = check_keywords(self, schema);
        const char *reference = json_string_value(kl_keyword(&term, "$ref"));
        if (keyword_count > (reference != NULL)) {
            parent = append_term(self, terms, term);
            if (parent < 0) return;
        }
        const json_t *parts = kl_keyword(&term, "allOf");
        for (size_t i = 0; i < json_array_size(parts); i++)
            kl_add_term(self, terms, json_array_get(parts, i), parent);
        schema = reference ? resolve(self, reference) : NULL;
        kl_blame(self, term.schema, "$ref");
    }
    if (json_is_false(schema)) terms->types = 0;
    if (!schema || is_schema(schema)) return;
    kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT, "a schema must be an object or a boolean");
    kl_blame(self, schema, NULL);
}

void kl_add_made_term(kl_schema *self, kl_terms *terms, json_t *schema) {
    if (json_array_append_new(self->made, schema) == 0) {
        kl_add_term(self, terms, schema, -1);
    } else {
        kl_out_of_memory(self->compiler);
    }
}

/* ---- Constants ---- */

/* Unlike json_equal, this takes 1 and 1.0 for the same. */
static bool are_equal(kl_compiler *compiler, const json_t *first, const json_t *second) {
    if (!second || !kl_spend(compiler, 2 + json_string_length(first) / 16)) return false;
    if (first->type != second->type) {
        return json_is_number(first) && json_is_number(second) &&
               json_number_value(first) == json_number_value(second);
    }
    const char *key;
    size_t index;
    json_t *part;
    json_array_foreach(first, index, part) {
        if (!are_equal(compiler, part, json_array_get(second, index))) return false;
    }
    json_object_foreach((json_t *)first, key, part) {
        kl_spend(compiler, strlen(key));
        if (!are_equal(compiler, part, json_object_get(second, key))) return false;
    }
    if (json_is_array(first)) return json_array_size(first) == json_array_size(second);
    if (json_is_object(first)) return json_object_size(first) == json_object_size(second);
    return json_equal(first, second);
}

/* `source` is the list that the value came from, which need not be searched. */
static bool is_allowed(kl_schema *self, const kl_terms *terms, const json_t *value,
                       const json_t *source) {
    KL_FOR_EACH_TERM (term, terms) {
        if (!(term->open & KL_OPEN_CONSTANTS)) continue;
        const json_t *only = kl_keyword(term, "const"), *list = kl_keyword(term, "enum");
        if (only && !are_equal(self->compiler, only, value)) return false;
        if (!list || list == source) continue;
        size_t i = 0;
        while (i < json_array_size(list) &&
               !are_equal(self->compiler, json_array_get(list, i), value))
            i++;
        if (i == json_array_size(list)) return false;
    }
    return terms->types & kl_type_of(value);
}

bool kl_list_constants(kl_schema *self, const kl_terms *terms, kl_buffer *values) {
    KL_FOR_EACH_TERM (term, terms) {
        if (!(term->open & KL_OPEN_CONSTANTS)) continue;
        const json_t *only = kl_keyword(term, "const");
        const json_t *list = only ? NULL : kl_keyword(term, "enum");
        const size_t count = only ? 1 : json_array_size(list);
        for (size_t i = 0; i < count && kl_spend(self->compiler, STEPS_PER_KEY); i++) {
            const json_t *value = only ? only : json_array_get(list, i);
            if (is_allowed(self, terms, value, list))
                kl_append(self->compiler, values, &value, sizeof(json_t *));
        }
        return true;
    }
    return false;
}
