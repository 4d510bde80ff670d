/* How models write thoughts and tool calls. The grammar and the parser both follow these. */
#ifndef KEEL_TEXT_REPLY_SYNTAX_H
#define KEEL_TEXT_REPLY_SYNTAX_H

#include "keel.h"

#define KL_THINK_OPEN "<think>"
#define KL_THINK_CLOSE "</think>"
#define KL_CALL_OPEN "<tool_call>"
#define KL_CALL_CLOSE "</tool_call>"

#define KL_FUNCTION_CLOSE "</function>"
#define KL_PARAMETER_OPEN "<parameter="
#define KL_PARAMETER_CLOSE "</parameter>"
/* As the grammar has them. A call within a thought may lack the line breaks. */
#define KL_NAME_END ">\n"
#define KL_VALUE_END "\n" KL_PARAMETER_CLOSE "\n"

enum { KL_MOST_FRAMING = 2 }; /* line breaks beside a marker that belong to it */

/* Calls within one thought that are tried as the reply's own. Each may be read to the thought's
 * end, so without a bound a model that loops on a call would cost quadratic time. */
enum { KL_MOST_DRAFTS = 64 };

/* Where a reply starts. */
typedef enum kl_thinking {
    KL_THINKING_NONE,     /* with its answer */
    KL_THINKING_POSSIBLE, /* with KL_THINK_OPEN, after any white space, or else with its answer */
    KL_THINKING_OPEN      /* within a thought */
} kl_thinking;

static inline bool kl_is_white_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Follows JSON text a byte at a time. It starts as zeros. */
typedef struct kl_json_quotes {
    bool in_string, escaped;
} kl_json_quotes;

/* Takes the next byte, and gives whether a string is open after it. */
static inline bool kl_is_quoted(kl_json_quotes *quotes, char byte) {
    if (byte == '"' && !quotes->escaped) quotes->in_string = !quotes->in_string;
    quotes->escaped = quotes->in_string && byte == '\\' && !quotes->escaped;
    return quotes->in_string;
}

/* Whether these bytes are one of the four markers above that a vocabulary may have as a token. */
bool kl_is_reply_marker(const char *bytes, size_t length);

typedef enum kl_match_outcome { KL_MISMATCH, KL_MAY_MATCH, KL_MATCH } kl_match_outcome;

typedef struct kl_match {
    kl_match_outcome outcome;
    size_t length, name_start, name_length; /* of a match */
} kl_match;

/* Matches the start of a text. In a pattern '~' is any white space, and '@' is a name, which
 * reaches to the pattern's next character. No match is longer than a few hundred bytes. */
kl_match kl_match_pattern(const char *pattern, const char *text, size_t length);

/* The pattern of what follows an XML call's last parameter. */
#define KL_PARAMETERS_END "~" KL_FUNCTION_CLOSE

typedef struct kl_call_syntax {
    const char *headers[3]; /* patterns of all that comes before the arguments; ended by NULL */
    const char *ending;     /* and of what comes after them */
} kl_call_syntax;

const kl_call_syntax *kl_call_syntax_of(keel_tool_format format);

#endif
