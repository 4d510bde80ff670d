/* A value must satisfy a list of schemas: its own, and those that $ref, allOf, a branch of anyOf or
 * its parent's other schemas add. The compiler works on such lists, and so never merges schemas. */
#ifndef KEEL_TEXT_GRAMMAR_SCHEMA_TERMS_H
#define KEEL_TEXT_GRAMMAR_SCHEMA_TERMS_H

#include "text/grammar/schema.h"

enum { KL_MAX_TERMS = 32 };

enum {
    KL_TYPE_NULL = 1,
    KL_TYPE_BOOLEAN = 2,
    KL_TYPE_INTEGER = 4,
    KL_TYPE_FRACTION = 8, /* a number that is not whole */
    KL_TYPE_STRING = 16,
    KL_TYPE_ARRAY = 32,
    KL_TYPE_OBJECT = 64,
    KL_TYPE_ANY = 127
};

/* Keywords that leave a choice to make. */
enum { KL_OPEN_ANY_OF = 1, KL_OPEN_ONE_OF = 2, KL_OPEN_CONSTANTS = 4 };

typedef struct kl_term {
    const json_t *schema; /* an object */
    int32_t parent;       /* the term that added it, or -1 */
    uint32_t open;        /* its choices that are not made yet */
} kl_term;

/* It has no padding, so its bytes up to the last term may be a key. */
typedef struct kl_terms {
    uint16_t types; /* those that are left; 0 if no value will do */
    uint16_t raw;   /* the value is a parameter's, with its closing tag and no quotes */
    int32_t count;
    kl_term at[KL_MAX_TERMS];
} kl_terms;

#define KL_FOR_EACH_TERM(term, terms)                                                              \
    for (const kl_term *(term) = (terms)->at; (term) < (terms)->at + (terms)->count; (term)++)

/* The compilation of one schema. */
typedef struct kl_schema {
    kl_compiler *compiler;
    const json_t *root;
    const kl_schema_options *options;
    json_t *made;      /* an array that keeps alive the schemas made on the way */
    json_t *nodes;     /* a table from terms to their node */
    kl_buffer waiting; /* nodes that are not defined yet, each with its terms */
    const kl_node *space, *colon, *comma;
} kl_schema;

/* ---- schema_terms.c ---- */

static inline kl_terms kl_no_terms(void) {
    return (kl_terms){.types = KL_TYPE_ANY};
}

/* Adds a schema, which may be NULL, with those that it refers to. `parent` is a term or -1. */
void kl_add_term(kl_schema *self, kl_terms *terms, const json_t *schema, int32_t parent);

/* Likewise for a schema that has just been made, or NULL if memory ran out. */
void kl_add_made_term(kl_schema *self, kl_terms *terms, json_t *schema);

/* A keyword's value, or NULL if it is missing or malformed. */
const json_t *kl_keyword(const kl_term *term, const char *name);

/* The largest of a count such as minItems, or 0; and the smallest, or KL_UNLIMITED. */
uint32_t kl_largest_count(const kl_terms *terms, const char *name);
uint32_t kl_smallest_count(const kl_terms *terms, const char *name);

/* Blames a failure, if there is one, on this keyword; a best effort forgets it instead. */
void kl_blame(kl_schema *self, const json_t *schema, const char *keyword);

/* The type of a value. */
uint16_t kl_type_of(const json_t *value);

/* Lists the values that every `enum` and `const` allows, as json_t pointers. False if none has one.
 */
bool kl_list_constants(kl_schema *self, const kl_terms *terms, kl_buffer *values);

/* ---- schema.c ---- */

/* The node of a value, which is defined later. */
const kl_node *kl_value_node(kl_schema *self, const kl_terms *terms);

/* ---- schema_scalars.c. `constants` is from kl_list_constants, or NULL. ---- */

/* The strings that the terms' patterns and formats allow. */
const kl_dfa *kl_string_dfa(kl_schema *self, const kl_terms *terms, const kl_buffer *constants);
const kl_node *kl_string_node(kl_schema *self, const kl_terms *terms, const kl_buffer *constants);
const kl_node *kl_number_node(kl_schema *self, const kl_terms *terms, const kl_buffer *constants);

/* ---- schema_objects.c ---- */

kl_terms kl_property_terms(kl_schema *schema, const kl_terms *terms, kl_span name);

/* The properties without the braces; as parameters if `syntax` is not NULL. */
const kl_node *kl_members_node(kl_schema *schema, const kl_terms *terms,
                               const kl_parameter_syntax *syntax);

#endif
