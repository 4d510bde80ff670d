/* The plain cases of Python's two ways to format a string. The rest is refused as unsupported. */
#ifndef KEEL_TEXT_JINJA_FORMAT_H
#define KEEL_TEXT_JINJA_FORMAT_H

#include "text/jinja/value.h"

/* `pattern % values`, with %s, %r, %d and %%. */
kl_string kl_string_format_percent(kl_run *run, kl_string pattern, kl_list values);

/* `pattern.format(*values, **named)`, with {}, {0}, {name}, {{ and }}. */
kl_string kl_string_format_braces(kl_run *run, kl_string pattern, kl_list values,
                                  const kl_dict *named);

#endif
