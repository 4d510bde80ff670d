/* For loops, and the `loop` variable that describes them. */
#ifndef KEEL_TEXT_JINJA_LOOP_H
#define KEEL_TEXT_JINJA_LOOP_H

#include "text/jinja/interpreter.h"

typedef struct kl_loop kl_loop;

/* Gives the flow of the loop's `else`, which belongs to the enclosing loop. */
kl_flow kl_loop_execute(kl_interpreter *interpreter, kl_scope *scope, const kl_statement *statement,
                        kl_string *out);

/* KL_ABSENT if there is no such attribute. */
kl_value kl_loop_attribute(kl_loop *loop, kl_string name);

#endif
