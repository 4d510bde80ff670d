/* From a JSON Schema to nodes. */
#ifndef KEEL_TEXT_GRAMMAR_SCHEMA_H
#define KEEL_TEXT_GRAMMAR_SCHEMA_H

#include "text/grammar/node.h"

/* An object written as BEFORE name BETWEEN value AFTER for each property. A string is its own
 * text, and any other value is JSON. */
typedef struct kl_parameter_syntax {
    kl_span before, between, after;
    /* 1 if BETWEEN ends and AFTER starts with a line break, which for an empty string may be the
     * same one; otherwise 0. */
    size_t shared;
} kl_parameter_syntax;

typedef struct kl_schema_options {
    const char *name; /* a failure's path is this, and the way from `named` to the keyword */
    const json_t *named;
    bool best_effort;  /* skip what cannot be enforced */
    bool only_objects; /* as the outermost value */
    bool closed;       /* `properties` lists all of an object's, unless the schema allows more */
    bool any_order;    /* of properties */
    bool compact;      /* no white space */
    const kl_parameter_syntax *parameters; /* of the outermost object; NULL for JSON */
} kl_schema_options;

const kl_node *kl_compile_schema(kl_compiler *compiler, const json_t *schema,
                                 const kl_schema_options *options);

#endif
