#include "text/jinja/tojson.h"

#include <math.h>

#include "base/sizes.h"
#include "text/jinja/compare.h"
#include "text/jinja/repr.h"

typedef struct writer {
    kl_run *run;
    const kl_json_style *style;
    kl_string out;
    int level;
} writer;

static void write_value(writer *json, kl_value value);

static void write_text(writer *json, const char *text) {
    kl_string_append_text(json->run, &json->out, text);
}

static void write_escape(writer *json, int32_t character, kl_origin origin) {
    static const char letters[] = {['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f',
                                   ['\r'] = 'r', ['"'] = '"',  ['\\'] = '\\'};
    const unsigned code = (unsigned)character;
    if (code < KL_COUNT(letters) && letters[code]) {
        const char escape[] = {'\\', letters[code]};
        kl_string_append_bytes(json->run, &json->out, escape, sizeof escape, origin);
    } else if (code < 0x10000) {
        kl_string_append_format(json->run, &json->out, origin, "\\u%04x", code);
    } else {
        kl_string_append_format(json->run, &json->out, origin, "\\u%04x\\u%04x",
                                0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    }
}

static void write_string(writer *json, kl_string string) {
    write_text(json, "\"");
    size_t written = 0;
    for (size_t offset = 0; offset < string.length;) {
        const unsigned char byte = (unsigned char)string.bytes[offset];
        if (byte >= ' ' && byte != '"' && byte != '\\' &&
            (byte <= '~' || !json->style->ensure_ascii)) {
            offset++;
            continue;
        }
        kl_string_append(json->run, &json->out, kl_string_slice(string, written, offset));
        const kl_origin origin = kl_string_origin(string, offset);
        write_escape(json, kl_string_next(string, &offset), origin);
        written = offset;
    }
    kl_string_append(json->run, &json->out, kl_string_slice(string, written, string.length));
    write_text(json, "\"");
}

static void write_scalar(writer *json, kl_value value) {
    if (value.kind == KL_NONE) {
        write_text(json, "null");
    } else if (value.kind == KL_BOOLEAN) {
        write_text(json, value.integer ? "true" : "false");
    } else if (value.kind == KL_FLOAT && !isfinite(value.real)) {
        write_text(json, isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    } else if (kl_value_is_number(value)) {
        kl_value_append_repr(json->run, &json->out, value);
    } else {
        kl_value_reject(json->run, value, "something that JSON can hold");
    }
}

static void write_key(writer *json, kl_value key) {
    if (key.kind == KL_STRING) {
        write_string(json, key.string);
    } else {
        write_text(json, "\"");
        write_scalar(json, key);
        write_text(json, "\"");
    }
    kl_string_append(json->run, &json->out, json->style->key_separator);
}

static void break_line(writer *json) {
    if (!json->style->indent) return;
    write_text(json, "\n");
    for (int i = 0; i < json->level && json->style->indent->length; i++) {
        kl_string_append(json->run, &json->out, *json->style->indent);
    }
}

/* `keys` is NULL for an array. */
static void write_items(writer *json, const char *open, const kl_value *keys, kl_list values,
                        const char *close) {
    kl_run_enter(json->run);
    write_text(json, open);
    json->level++;
    for (size_t i = 0; i < values.count; i++) {
        if (i) kl_string_append(json->run, &json->out, json->style->item_separator);
        break_line(json);
        if (keys) write_key(json, keys[i]);
        write_value(json, values.items[i]);
    }
    json->level--;
    if (values.count) break_line(json);
    write_text(json, close);
    kl_run_leave(json->run);
}

static void write_value(writer *json, kl_value value) {
    if (value.kind == KL_STRING) {
        write_string(json, value.string);
    } else if (value.kind == KL_LIST || value.kind == KL_TUPLE) {
        write_items(json, "[", NULL, value.list, "]");
    } else if (value.kind == KL_DICT) {
        kl_dict dict = *value.dict;
        if (json->style->sort_keys) {
            dict.values = kl_list_sort(json->run, dict.values, dict.keys, false);
            dict.keys = kl_list_sort(json->run, dict.keys, dict.keys, false);
        }
        write_items(json, "{", dict.keys.items, dict.values, "}");
    } else {
        write_scalar(json, value);
    }
}

kl_string kl_value_to_json(kl_run *run, kl_value value, const kl_json_style *style) {
    writer json = {.run = run, .style = style};
    write_value(&json, value);
    return json.out;
}
