/* In the XML form a value has no quotes, so only its schema tells `123` from "123". */
#ifndef KEEL_TEXT_REPLY_PARAMETER_H
#define KEEL_TEXT_REPLY_PARAMETER_H

#include "text/grammar/tracker.h"
#include "text/reply/format.h"

typedef struct kl_parameter {
    kl_tracker *tracker; /* in its call */
    bool is_expected;    /* by the grammar. One that is not, as within a thought, has any type */
    bool may_be_string, may_be_json;
    bool is_text; /* it is declared as nothing but a string or null */
    bool failed;  /* for lack of memory */

    /* Once the whole value is known: */
    kl_reading reading;
    const char *word; /* JSON's for one of Python's, or NULL */
    size_t seen;      /* bytes after the value that a contest has looked at */
} kl_parameter;

/* Takes the tracker, which is between two parameters, to the start of this one's value. */
kl_parameter kl_parameter_begin(kl_tracker *tracker, const kl_tool *tool, kl_span name);

/* For a value that cannot be JSON: its next bytes. */
void kl_parameter_pass(kl_parameter *parameter, kl_span text, bool is_last);

/* For any other: all of it. */
void kl_parameter_end(kl_parameter *parameter, kl_span text);

/* Then all that has come after its closing tag. False if its type depends on more, as when a later
 * parameter chooses the schema's branch. */
bool kl_parameter_is_decided(kl_parameter *parameter, kl_span following);

/* Last, the value again. Gives a NULL span if it is a string. Otherwise it gives the JSON, even if
 * that is undecided, as when the reply was cut. */
kl_span kl_parameter_as_json(const kl_parameter *parameter, kl_span text);

#endif
