/* Jinja as transformers sets it up for chat templates. docs/chat-templates.md lists what is in. */
#ifndef KEEL_TEXT_JINJA_JINJA_H
#define KEEL_TEXT_JINJA_JINJA_H

#include "text/jinja/value.h"

/* Immutable once compiled, so any number of threads may render it. */
typedef struct kl_jinja kl_jinja;

/* Fails with KEEL_BAD_FILE or KEEL_UNSUPPORTED, and the line. */
keel_status kl_jinja_compile(const char *source, size_t length, kl_jinja **jinja,
                             keel_error *error);
void kl_jinja_destroy(kl_jinja *jinja);

/* What it was compiled from, with a final NUL. */
const char *kl_jinja_source(const kl_jinja *jinja);

/* The keys of `variables` are strings. The result lives while both the run and `jinja` do. */
kl_string kl_jinja_render(kl_run *run, const kl_jinja *jinja, const kl_dict *variables);

/* A `strftime_now` whose clock stands still at `moment`, which is written 2025-01-31 or
 * 2025-01-31T09:30:00. KL_ABSENT if it is neither. */
kl_value kl_jinja_pinned_clock(kl_run *run, kl_string moment);

#endif
