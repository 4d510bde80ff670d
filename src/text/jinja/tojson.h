/* Values as Python's json.dumps writes them. */
#ifndef KEEL_TEXT_JINJA_TOJSON_H
#define KEEL_TEXT_JINJA_TOJSON_H

#include "text/jinja/value.h"

typedef struct kl_json_style {
    bool ensure_ascii, sort_keys;
    const kl_string *indent; /* NULL keeps everything on one line */
    kl_string item_separator, key_separator;
} kl_json_style;

kl_string kl_value_to_json(kl_run *run, kl_value value, const kl_json_style *style);

#endif
