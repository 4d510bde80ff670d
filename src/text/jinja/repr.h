/* Values as Python prints them. */
#ifndef KEEL_TEXT_JINJA_REPR_H
#define KEEL_TEXT_JINJA_REPR_H

#include "text/jinja/value.h"

/* Python's str(). What is undefined prints as nothing. */
kl_string kl_value_print(kl_run *run, kl_value value);

/* Appends Python's repr(). */
void kl_value_append_repr(kl_run *run, kl_string *out, kl_value value);

#endif
