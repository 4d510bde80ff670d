#include "text/grammar/parts.h"

#include <errno.h>
#include <stdarg.h>

#include "text/grammar/schema.h"
#include "text/tokenizer/parts.h"

enum { DEEPEST_PART = 64, LONGEST_TAG = 256 };

typedef struct reader {
    kl_compiler *compiler;
    const json_t *root;
    int depth;
} reader;

static const kl_node *read_part(reader *self, json_t *part);

/* As json_unpack, but a key that `format` does not name is a failure. */
static bool unpack(reader *self, json_t *value, const char *format, ...) {
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    errno = 0; /* Jansson calls a key unknown if it has no memory to note that it has seen it */
    const bool failed = json_vunpack_ex(value, &error, JSON_STRICT, format, arguments) != 0;
    va_end(arguments);
    if (failed && errno == ENOMEM) {
        kl_out_of_memory(self->compiler);
    } else if (failed) {
        kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT, "%s", error.text);
    }
    return !kl_failed(self->compiler);
}

/* Gives `absent` for NULL. */
static uint32_t read_count(reader *self, const json_t *count, uint32_t absent) {
    if (!count) return absent;
    if (!json_is_integer(count) || json_integer_value(count) < 0)
        kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT, "a count must be a whole number from 0");
    return (uint32_t)KL_MIN(json_integer_value(count), KL_UNLIMITED);
}

static bool check_list(kl_compiler *compiler, const json_t *list, size_t least) {
    if (!json_is_array(list) || json_array_size(list) < least) {
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "expected an array%s",
                  least ? " that is not empty" : "");
    }
    return !kl_failed(compiler);
}

const kl_node *kl_compile_choice(kl_compiler *compiler, const json_t *texts) {
    check_list(compiler, texts, 1);
    kl_span *spans = kl_allocate(compiler, json_array_size(texts), sizeof *spans);
    for (size_t i = 0; spans && i < json_array_size(texts); i++) {
        spans[i] = kl_json_span(json_array_get(texts, i));
        if (!spans[i].data)
            kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "choice %zu is not a string", i);
    }
    const kl_dfa *dfa = kl_dfa_of_texts(compiler, spans, json_array_size(texts));
    return kl_text_node(compiler, dfa, KL_SPELL_RAW, 0, KL_UNLIMITED);
}

/* ---- Simple parts. Each function gets the part, and the key that gives its kind. ---- */

static const kl_node *read_list(reader *self, json_t *part, const char *kind) {
    const bool is_choice = strcmp(kind, "any_of") == 0;
    json_t *list;
    if (!unpack(self, part, "{so}", kind, &list) || !check_list(self->compiler, list, is_choice))
        return NULL;
    kl_buffer nodes = {0};
    for (size_t i = 0; i < json_array_size(list); i++)
        kl_append_node(self->compiler, &nodes, read_part(self, json_array_get(list, i)));
    const kl_node *node = is_choice ? kl_choice_node(self->compiler, KL_LISTED_NODES(nodes))
                                    : kl_sequence_node(self->compiler, KL_LISTED_NODES(nodes));
    free(nodes.data);
    return node;
}

static const kl_node *read_optional(reader *self, json_t *part, const char *kind) {
    json_t *inner;
    if (!unpack(self, part, "{so}", kind, &inner)) return NULL;
    return kl_optional_node(self->compiler, read_part(self, inner));
}

static const kl_node *read_repeat(reader *self, json_t *part, const char *kind) {
    kl_compiler *compiler = self->compiler;
    json_t *inner, *between = NULL, *min = NULL, *max = NULL;
    if (!unpack(self, part, "{so s?o s?o s?o}", kind, &inner, "separator", &between, "min", &min,
                "max", &max))
        return NULL;
    const uint32_t least = read_count(self, min, 0), most = read_count(self, max, KL_UNLIMITED);
    const kl_node *item = read_part(self, inner);
    const kl_node *separator =
        between ? read_part(self, between) : kl_sequence_node(compiler, NULL, 0);
    if (least > most) kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "min is above max");
    if (item && item->may_be_empty)
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "a repeated part must not match the empty text");
    return kl_repeat_node(compiler, item, separator, least, most);
}

static const kl_node *read_token(reader *self, json_t *part, const char *kind) {
    kl_span text;
    if (!unpack(self, part, "{ss%}", kind, &text.data, &text.length)) return NULL;
    return kl_token_node(self->compiler, text);
}

static const kl_node *read_regex(reader *self, json_t *part, const char *kind) {
    kl_span pattern;
    if (!unpack(self, part, "{ss%}", kind, &pattern.data, &pattern.length)) return NULL;
    return kl_regex_node(self->compiler, pattern);
}

static const kl_node *read_choice(reader *self, json_t *part, const char *kind) {
    json_t *texts;
    return unpack(self, part, "{so}", kind, &texts) ? kl_compile_choice(self->compiler, texts)
                                                    : NULL;
}

/* ---- Schemas ---- */

static bool read_syntax(reader *self, json_t *tags, kl_parameter_syntax *syntax) {
    enum { TAGS = 3 };
    kl_span *spans[TAGS] = {&syntax->before, &syntax->between, &syntax->after};
    for (size_t i = 0; i < TAGS; i++) {
        *spans[i] = kl_json_span(json_array_get(tags, i));
        if (!spans[i]->length || spans[i]->length > LONGEST_TAG || json_array_size(tags) != TAGS) {
            kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                      "tags must be three strings of 1 to %d bytes", LONGEST_TAG);
        }
    }
    if (kl_failed(self->compiler)) return false;
    syntax->shared = syntax->between.data[syntax->between.length - 1] == '\n' &&
                     syntax->after.data[0] == '\n' && syntax->after.length > 1;
    return true;
}

static void name_schema(kl_compiler *compiler, const char *name, const kl_node *root) {
    const kl_named_schema named = {kl_keep(compiler, name, strlen(name) + 1), root,
                                   compiler->last_named};
    compiler->last_named = kl_keep(compiler, &named, sizeof named);
}

static const kl_node *read_schema(reader *self, json_t *part, const char *kind) {
    json_t *schema, *tags = NULL;
    const char *name = NULL;
    int strict = true, only_objects = false, closed = false, any_order = false, compact = false;
    if (!unpack(self, part, "{so s?o s?s s?b s?b s?b s?b s?b}", kind, &schema, "tags", &tags,
                "name", &name, "strict", &strict, "object", &only_objects, "closed", &closed,
                "any_order", &any_order, "compact", &compact))
        return NULL;
    kl_parameter_syntax syntax;
    if (tags && !read_syntax(self, tags, &syntax)) return NULL;
    const kl_schema_options options = {
        .name = name ? name : "#",
        .named = name ? schema : self->root,
        .best_effort = !strict,
        .only_objects = only_objects,
        .closed = closed,
        .any_order = any_order,
        .compact = compact,
        .parameters = tags ? &syntax : NULL,
    };
    const kl_node *root = kl_compile_schema(self->compiler, schema, &options);
    if (name) name_schema(self->compiler, name, root);
    return root;
}

/* ---- Free text ---- */

static kl_marker make_marker(reader *self, const json_t *text, const kl_node *then) {
    kl_compiler *compiler = self->compiler;
    const kl_span given = kl_json_span(text);
    if (!given.data) kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "a marker must be a string");
    const kl_span kept = {kl_keep(compiler, given.data, given.length), given.length};
    if (!kept.data) return (kl_marker){0};
    return (kl_marker){
        kept, kl_vocabulary_find(&compiler->tokenizer->vocabulary, kept, KL_TOKEN_ADDED), then};
}

static kl_marker read_trigger(reader *self, json_t *trigger, const kl_node *free_text) {
    json_t *text, *part;
    int resumes = false;
    if (!unpack(self, trigger, "{so so s?b}", "marker", &text, "then", &part, "resume", &resumes))
        return (kl_marker){0};
    const kl_node *then = read_part(self, part);
    if (resumes) then = kl_sequence_node(self->compiler, KL_NODES(then, free_text));
    return make_marker(self, text, then);
}

static const kl_node *read_free_text(reader *self, json_t *part, const char *kind) {
    kl_compiler *compiler = self->compiler;
    json_t *until = NULL, *budget = NULL, *forbidden = NULL, *triggers = NULL;
    if (!unpack(self, part, "{s{s?o s?o s?o s?o}}", kind, "until", &until, "max_tokens", &budget,
                "forbid", &forbidden, "triggers", &triggers))
        return NULL;
    if (forbidden) check_list(compiler, forbidden, 0);
    if (triggers) check_list(compiler, triggers, 0);
    if (budget && (!until || triggers))
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "max_tokens needs until, and no triggers");
    const size_t count = json_array_size(forbidden) + json_array_size(triggers) + (until != NULL);
    kl_marker *markers = kl_allocate(compiler, count, sizeof *markers), *next = markers;
    kl_node *node = kl_free_text_node(compiler);
    if (!markers || !node) return NULL;
    if (until) *next++ = make_marker(self, until, kl_sequence_node(compiler, NULL, 0));
    for (size_t i = 0; i < json_array_size(forbidden); i++)
        *next++ = make_marker(self, json_array_get(forbidden, i), NULL);
    for (size_t i = 0; i < json_array_size(triggers); i++)
        *next++ = read_trigger(self, json_array_get(triggers, i), node);
    if (kl_failed(compiler)) return NULL;
    node->may_be_empty = !until;
    node->free_text = (kl_free_text){
        .markers = markers,
        .marker_count = count,
        .may_end = !until,
        .most_tokens = read_count(self, budget, KL_UNLIMITED),
        .closing = budget ? kl_token_node(compiler, markers[0].text) : NULL,
    };
    kl_free_text_prepare(compiler, &node->free_text);
    return node;
}

/* ---- Any part ---- */

static const kl_node *read_by_kind(reader *self, json_t *part) {
    static const struct {
        const char *kind;
        const kl_node *(*read)(reader *self, json_t *part, const char *kind);
    } KINDS[] = {{"sequence", read_list}, {"any_of", read_list}, {"optional", read_optional},
                 {"repeat", read_repeat}, {"token", read_token}, {"regex", read_regex},
                 {"choice", read_choice}, {"json", read_schema}, {"free", read_free_text}};
    if (json_is_string(part)) return kl_literal_node(self->compiler, kl_json_span(part));
    for (size_t i = 0; i < KL_COUNT(KINDS); i++) {
        if (json_object_get(part, KINDS[i].kind)) return KINDS[i].read(self, part, KINDS[i].kind);
    }
    return kl_refuse(self->compiler, KEEL_INVALID_ARGUMENT,
                     "a part is a string, or an object with one of sequence, any_of, optional, "
                     "repeat, token, regex, choice, json and free");
}

static const kl_node *read_part(reader *self, json_t *part) {
    kl_compiler *compiler = self->compiler;
    if (++self->depth > DEEPEST_PART)
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "parts may nest %d deep", DEEPEST_PART);
    const kl_node *node = kl_failed(compiler) ? NULL : read_by_kind(self, part);
    self->depth--;
    if (node && !node->possible) kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "no text matches");
    kl_locate_failure(compiler, "#", self->root, part, NULL);
    return kl_failed(compiler) ? NULL : node;
}

const kl_node *kl_compile_parts(kl_compiler *compiler, json_t *description) {
    reader self = {compiler, description, 0};
    return read_part(&self, description);
}
