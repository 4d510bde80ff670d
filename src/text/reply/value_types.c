/* In the XML form a value has no quotes, so only its schema tells `123` from "123". */
#include <string.h>

#include "base/sizes.h"
#include "text/reply/format.h"

#define BIT(type) (1U << (type))

enum {
    NUMBER = BIT(JSON_INTEGER) | BIT(JSON_REAL),
    BOOLEAN = BIT(JSON_TRUE) | BIT(JSON_FALSE),
    ANY = BIT(JSON_OBJECT) | BIT(JSON_ARRAY) | BIT(JSON_STRING) | BIT(JSON_NULL) | NUMBER | BOOLEAN,
    MOST_SCHEMAS = 256 /* visited for one parameter; references may go round in circles */
};

typedef struct search {
    const json_t *root;
    const char *name;
    size_t name_length;
    int visits;
} search;

static unsigned named_types(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {{"object", BIT(JSON_OBJECT)}, {"array", BIT(JSON_ARRAY)},
                 {"string", BIT(JSON_STRING)}, {"null", BIT(JSON_NULL)},
                 {"number", NUMBER},           {"integer", NUMBER},
                 {"boolean", BOOLEAN}};
    for (size_t i = 0; json_is_string(name) && i < KL_COUNT(NAMES); i++) {
        if (strcmp(json_string_value(name), NAMES[i].name) == 0) return NAMES[i].types;
    }
    return ANY;
}

static unsigned types_like(const json_t *value) {
    if (!value) return ANY;
    return json_is_number(value)    ? NUMBER
           : json_is_boolean(value) ? BOOLEAN
                                    : BIT(json_typeof(value));
}

static unsigned any_of_list(const json_t *list, unsigned (*types_of)(const json_t *)) {
    if (!json_is_array(list)) return types_of(list);
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(list); i++) types |= types_of(json_array_get(list, i));
    return types;
}

/* Follows a reference such as "#/$defs/Name". */
static const json_t *referenced(const json_t *root, const char *pointer) {
    if (!pointer || *pointer++ != '#') return NULL;
    while (*pointer == '/') {
        const size_t length = strcspn(++pointer, "/");
        root = json_object_getn(root, pointer, length);
        pointer += length;
    }
    return root;
}

static unsigned types_in(search *state, const json_t *schema, bool of_parameter);

static unsigned own_types(search *state, const json_t *schema, bool of_parameter) {
    if (of_parameter) {
        const json_t *property = json_object_getn(json_object_get(schema, "properties"),
                                                  state->name, state->name_length);
        return types_in(
            state, property ? property : json_object_get(schema, "additionalProperties"), false);
    }
    return any_of_list(json_object_get(schema, "type"), named_types) &
           any_of_list(json_object_get(schema, "enum"), types_like) &
           types_like(json_object_get(schema, "const"));
}

/* The types of the value that `schema` describes or, with `of_parameter`, of its property. */
static unsigned types_in(search *state, const json_t *schema, bool of_parameter) {
    if (json_is_false(schema)) return 0;
    if (!json_is_object(schema) || ++state->visits > MOST_SCHEMAS) return ANY;
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    unsigned types = own_types(state, schema, of_parameter) &
                     types_in(state, referenced(state->root, reference), of_parameter);
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        types &= types_in(state, json_array_get(all, i), of_parameter);
    for (int one = 0; one < 2; one++) {
        const json_t *branches = json_object_get(schema, one ? "oneOf" : "anyOf");
        unsigned some = branches ? 0 : ANY;
        for (size_t i = 0; i < json_array_size(branches); i++)
            some |= types_in(state, json_array_get(branches, i), of_parameter);
        types &= some;
    }
    return types;
}

unsigned kl_parameter_types(const kl_tool *tool, const char *name, size_t length) {
    search state = {tool->parameters, name, length, 0};
    const unsigned types = types_in(&state, tool->parameters, true);
    return types ? types : ANY;
}
