/* The tree that a template compiles to. Siblings are chained through `next`. */
#ifndef KEEL_TEXT_JINJA_SYNTAX_H
#define KEEL_TEXT_JINJA_SYNTAX_H

#include "text/jinja/arithmetic.h"
#include "text/jinja/compare.h"

typedef enum kl_expression_kind {
    KL_EXPRESSION_CONSTANT,    /* value */
    KL_EXPRESSION_NAME,        /* name */
    KL_EXPRESSION_LIST,        /* [operands] */
    KL_EXPRESSION_TUPLE,       /* (operands) */
    KL_EXPRESSION_DICT,        /* {operands}, keys and values in turn */
    KL_EXPRESSION_ATTRIBUTE,   /* subject.name */
    KL_EXPRESSION_ITEM,        /* subject[operand] */
    KL_EXPRESSION_SLICE,       /* subject[three operands] */
    KL_EXPRESSION_CALL,        /* subject(operands) */
    KL_EXPRESSION_FILTER,      /* subject | name(operands); no subject stands for a block's text */
    KL_EXPRESSION_TEST,        /* subject is name(operands) */
    KL_EXPRESSION_KEYWORD,     /* name=subject, among arguments and parameters */
    KL_EXPRESSION_ARITHMETIC,  /* subject <arithmetic> operand */
    KL_EXPRESSION_SIGN,        /* a number, subject, times value: 1 or -1 */
    KL_EXPRESSION_COMPARISONS, /* subject, then operands of the next kind */
    KL_EXPRESSION_COMPARISON,  /* <comparison> subject */
    KL_EXPRESSION_NOT,         /* not subject */
    KL_EXPRESSION_AND,         /* subject and operand */
    KL_EXPRESSION_OR,          /* subject or operand */
    KL_EXPRESSION_CONDITIONAL  /* first operand if subject else second operand */
} kl_expression_kind;

typedef struct kl_expression {
    kl_expression_kind kind;
    int line;
    struct kl_expression *subject, *operands, *next;
    kl_string name;
    union {
        kl_value value;
        kl_arithmetic arithmetic;
        kl_comparison comparison;
        const struct kl_builtin *builtin; /* the filter, the test or NULL if there is no such */
    };
} kl_expression;

typedef enum kl_statement_kind {
    KL_STATEMENT_PRINT,   /* {{ value }}, and plain text */
    KL_STATEMENT_IF,      /* if condition, body, else otherwise */
    KL_STATEMENT_FOR,     /* for target in value if condition, body, else otherwise */
    KL_STATEMENT_SET,     /* set target = value */
    KL_STATEMENT_CAPTURE, /* body through the filters in value, set to target or else printed */
    KL_STATEMENT_WITH,    /* body in a scope with the keywords in value */
    KL_STATEMENT_MACRO,   /* macro target(the keywords in value), body */
    KL_STATEMENT_BREAK,
    KL_STATEMENT_CONTINUE
} kl_statement_kind;

typedef struct kl_statement {
    kl_statement_kind kind;
    int line;
    kl_expression *target; /* a name, a tuple of targets or an attribute of a namespace */
    kl_expression *value, *condition;
    struct kl_statement *body, *otherwise, *next;
} kl_statement;

#endif
