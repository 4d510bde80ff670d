/* The normalizer, pre-tokenizer, post-processor and decoder of tokenizer.json. Each is one
 * component with a "type", or a "Sequence" of them. */
#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/reader.h"
#include "text/utf8.h"

/* How far a chain of decoders has come. Only a chain in this order works token by token. */
typedef enum decoder_stage { UNDECODED, REPLACED, BYTES_RESTORED, FUSED, STRIPPED } decoder_stage;

typedef struct reader {
    keel_tokenizer *tokenizer;
    decoder_stage stage;
    bool has_template;
    keel_error *error;
} reader;

static keel_status read_character(const json_t *node, const char *key, kl_short_text *text,
                                  keel_error *error) {
    KL_TRY(kl_read_short_text(node, key, text, error));
    size_t first_end = 0;
    if (text->length) kl_utf8_next(text->data, &first_end);
    if (text->length && first_end == text->length) return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED, "\"%s\" must be one character", key);
}

static keel_status read_replacement(const json_t *node, kl_step *step, keel_error *error) {
    *step = (kl_step){.kind = KL_STEP_REPLACE};
    const json_t *pattern = json_object_get(node, "pattern");
    KL_TRY(kl_require_unset(pattern, "Regex", error));
    KL_TRY(kl_read_short_text(pattern, "String", &step->from, error));
    if (step->from.length == 0) return KL_FAIL(error, KEEL_BAD_FILE, "the pattern is empty");
    if (kl_is_text(json_object_get(node, "content"), "")) return KEEL_OK;
    return read_character(node, "content", &step->to, error);
}

enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER };

static keel_status read_metaspace_settings(const json_t *node, kl_short_text *mark, int *scheme,
                                           keel_error *error) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    bool add_prefix_space = true;
    KL_TRY(kl_read_flag(node, "add_prefix_space", &add_prefix_space, error));
    *scheme = PREPEND_ALWAYS;
    KL_TRY(kl_read_choice(node, "prepend_scheme", schemes, scheme, error));
    if (!add_prefix_space) *scheme = PREPEND_NEVER;
    return read_character(node, "replacement", mark, error);
}

/* ---- Normalizers ---- */

static keel_status read_nfc(reader *r, const json_t *node) {
    (void)node;
    return kl_steps_add(&r->tokenizer->normalizer, (kl_step){.kind = KL_STEP_NFC}, r->error);
}

static keel_status read_prepend(reader *r, const json_t *node) {
    kl_step step = {.kind = KL_STEP_PREPEND};
    KL_TRY(kl_read_short_text(node, "prepend", &step.to, r->error));
    return kl_steps_add(&r->tokenizer->normalizer, step, r->error);
}

static keel_status read_replace(reader *r, const json_t *node) {
    kl_step step;
    KL_TRY(read_replacement(node, &step, r->error));
    return kl_steps_add(&r->tokenizer->normalizer, step, r->error);
}

/* ---- Pre-tokenizers ---- */

static keel_status add_step(reader *r, kl_step step) {
    return kl_steps_add(&r->tokenizer->pre_tokenizer, step, r->error);
}

static keel_status add_split(reader *r, kl_span source, bool is_regex, kl_split_behavior behavior,
                             bool invert) {
    kl_step step = {.kind = KL_STEP_SPLIT, .behavior = behavior, .invert = invert};
    KL_TRY(kl_pattern_compile(source, is_regex, &step.pattern, r->error));
    return add_step(r, step);
}

static keel_status isolate(reader *r, const char *regex) {
    return add_split(r, (kl_span){regex, strlen(regex)}, true, KL_SPLIT_ISOLATED, false);
}

static keel_status read_split(reader *r, const json_t *node) {
    static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    int behavior = -1;
    bool invert = false;
    KL_TRY(kl_read_choice(node, "behavior", behaviors, &behavior, r->error));
    KL_TRY(kl_read_flag(node, "invert", &invert, r->error));
    const json_t *pattern = json_object_get(node, "pattern");
    const json_t *regex = json_object_get(pattern, "Regex");
    const kl_span source = kl_span_of(regex ? regex : json_object_get(pattern, "String"));
    if (!source.data || behavior < 0)
        return KL_FAIL(r->error, KEEL_BAD_FILE, "expected a \"pattern\" and a \"behavior\"");
    return add_split(r, source, regex != NULL, (kl_split_behavior)behavior, invert);
}

/* The Digits pre-tokenizer also knows the numbers that Unicode 17 added. */
#define DIGIT "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

static keel_status read_digits(reader *r, const json_t *node) {
    bool individual = false;
    KL_TRY(kl_read_flag(node, "individual_digits", &individual, r->error));
    return isolate(r, individual ? DIGIT : DIGIT "+");
}

static keel_status read_byte_level(reader *r, const json_t *node) {
    static const char gpt2_words[] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    bool add_prefix_space = true, use_regex = true;
    KL_TRY(kl_read_flag(node, "add_prefix_space", &add_prefix_space, r->error));
    KL_TRY(kl_read_flag(node, "use_regex", &use_regex, r->error));
    const kl_step prefix = {.kind = KL_STEP_PREPEND, .to = {" ", 1}, .unless_present = true};
    if (add_prefix_space) KL_TRY(add_step(r, prefix));
    if (use_regex) KL_TRY(isolate(r, gpt2_words));
    return add_step(r, (kl_step){.kind = KL_STEP_SPELL_BYTES});
}

static keel_status read_metaspace(reader *r, const json_t *node) {
    kl_short_text mark;
    int scheme;
    bool split = true;
    KL_TRY(read_metaspace_settings(node, &mark, &scheme, r->error));
    KL_TRY(kl_read_flag(node, "split", &split, r->error));
    KL_TRY(add_step(r, (kl_step){.kind = KL_STEP_REPLACE, .from = {" ", 1}, .to = mark}));
    const kl_step prefix = {.kind = KL_STEP_PREPEND,
                            .to = mark,
                            .unless_present = true,
                            .only_at_start = scheme == PREPEND_FIRST};
    if (scheme != PREPEND_NEVER) KL_TRY(add_step(r, prefix));
    if (!split) return KEEL_OK;
    return add_split(r, (kl_span){mark.data, mark.length}, false, KL_SPLIT_MERGED_WITH_NEXT, false);
}

/* ---- Post-processors ---- */

/* The ByteLevel post-processor only adjusts offsets. */
static keel_status read_nothing(reader *r, const json_t *node) {
    (void)r;
    (void)node;
    return KEEL_OK;
}

static keel_status append_template_tokens(reader *r, const json_t *node, const json_t *item,
                                          kl_buffer *side) {
    const char *name =
        json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    if (!name) return KL_FAIL(r->error, KEEL_BAD_FILE, "\"single\" holds an unknown item");
    const json_t *entry = json_object_get(json_object_get(node, "special_tokens"), name);
    const json_t *ids = json_object_get(entry, "ids");
    if (!json_is_array(ids))
        return KL_FAIL(r->error, KEEL_BAD_FILE, "\"special_tokens\" has no ids for \"%s\"", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *value = json_array_get(ids, i);
        const json_int_t id = json_is_integer(value) ? json_integer_value(value) : KL_NO_TOKEN;
        if (id < 0 || id >= r->tokenizer->vocabulary.size)
            return KL_FAIL(r->error, KEEL_BAD_FILE, "an id of \"%s\" is not in the vocabulary",
                           name);
        const int32_t token = (int32_t)id;
        if (!kl_buffer_append(side, &token, sizeof token)) return KL_FAIL_MEMORY(r->error);
    }
    return KEEL_OK;
}

static keel_status read_template(reader *r, const json_t *node) {
    if (r->has_template) return KL_FAIL(r->error, KEEL_UNSUPPORTED, "only one is supported");
    r->has_template = true;
    const json_t *items = json_object_get(node, "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_object_get(item, "Sequence")) {
            texts++;
        } else {
            kl_buffer *side = texts ? &r->tokenizer->closing : &r->tokenizer->opening;
            KL_TRY(append_template_tokens(r, node, item, side));
        }
    }
    if (texts == 1) return KEEL_OK;
    return KL_FAIL(r->error, KEEL_UNSUPPORTED, "\"single\" must hold the text exactly once");
}

/* ---- Decoders ---- */

/* Moves on to `next`, provided that the chain is between the two other stages. */
static keel_status advance(reader *r, decoder_stage earliest, decoder_stage latest,
                           decoder_stage next) {
    if (r->stage < earliest || r->stage > latest)
        return KL_FAIL(r->error, KEEL_UNSUPPORTED, "not supported at this place in the sequence");
    r->stage = next;
    return KEEL_OK;
}

static keel_status read_byte_level_decoder(reader *r, const json_t *node) {
    (void)node;
    r->tokenizer->decoder.byte_level = true;
    return advance(r, UNDECODED, UNDECODED, FUSED);
}

static keel_status read_replace_decoder(reader *r, const json_t *node) {
    KL_TRY(advance(r, UNDECODED, UNDECODED, REPLACED));
    return read_replacement(node, &r->tokenizer->decoder.replace, r->error);
}

static keel_status read_metaspace_decoder(reader *r, const json_t *node) {
    KL_TRY(advance(r, UNDECODED, UNDECODED, REPLACED));
    kl_decoder *decoder = &r->tokenizer->decoder;
    decoder->replace = (kl_step){.kind = KL_STEP_REPLACE, .to = {" ", 1}};
    int scheme;
    KL_TRY(read_metaspace_settings(node, &decoder->replace.from, &scheme, r->error));
    if (scheme != PREPEND_NEVER) decoder->start = KL_START_LOSES_REPLACEMENT;
    return KEEL_OK;
}

static keel_status read_byte_fallback(reader *r, const json_t *node) {
    (void)node;
    r->tokenizer->decoder.byte_fallback = true;
    return advance(r, UNDECODED, REPLACED, BYTES_RESTORED);
}

static keel_status read_fuse(reader *r, const json_t *node) {
    (void)node;
    return advance(r, UNDECODED, FUSED, FUSED);
}

static keel_status read_strip(reader *r, const json_t *node) {
    KL_TRY(advance(r, FUSED, FUSED, STRIPPED));
    KL_TRY(kl_require_unset(node, "stop", r->error));
    const json_t *start = json_object_get(node, "start");
    if (json_is_integer(start) && json_integer_value(start) == 0) return KEEL_OK;
    kl_decoder *decoder = &r->tokenizer->decoder;
    if (json_integer_value(start) != 1 || !kl_is_text(json_object_get(node, "content"), " ") ||
        decoder->start != KL_START_UNCHANGED)
        return KL_FAIL(r->error, KEEL_UNSUPPORTED, "only one leading space can be stripped");
    decoder->start = KL_START_LOSES_SPACE;
    return KEEL_OK;
}

/* ---- The four sections ---- */

typedef struct section {
    const char *key, *sequence_key;
    struct {
        const char *name;
        keel_status (*read)(reader *r, const json_t *node);
    } types[7]; /* up to a NULL name */
} section;

static const section sections[] = {
    {"normalizer",
     "normalizers",
     {{"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}}},
    {"pre_tokenizer",
     "pretokenizers",
     {{"Split", read_split},
      {"Digits", read_digits},
      {"ByteLevel", read_byte_level},
      {"Metaspace", read_metaspace}}},
    {"post_processor",
     "processors",
     {{"ByteLevel", read_nothing}, {"TemplateProcessing", read_template}}},
    {"decoder",
     "decoders",
     {{"ByteLevel", read_byte_level_decoder},
      {"Replace", read_replace_decoder},
      {"Metaspace", read_metaspace_decoder},
      {"ByteFallback", read_byte_fallback},
      {"Fuse", read_fuse},
      {"Strip", read_strip}}},
};

/* Jansson's limit on nesting bounds the recursion. */
static keel_status read_component(reader *r, const section *kind, const json_t *node) {
    const json_t *type = json_object_get(node, "type");
    if (!json_is_string(type))
        return KL_FAIL(r->error, KEEL_BAD_FILE, "expected an object with a \"type\"");
    for (size_t i = 0; kind->types[i].name; i++) {
        if (kl_is_text(type, kind->types[i].name))
            return kl_in_context(kind->types[i].read(r, node), kind->types[i].name, r->error);
    }
    if (!kl_is_text(type, "Sequence")) {
        return KL_FAIL(r->error, KEEL_UNSUPPORTED, "the type \"%s\" is not supported",
                       json_string_value(type));
    }
    const json_t *members = json_object_get(node, kind->sequence_key);
    if (!json_is_array(members))
        return KL_FAIL(r->error, KEEL_BAD_FILE, "\"%s\" must be an array", kind->sequence_key);
    for (size_t i = 0; i < json_array_size(members); i++)
        KL_TRY(read_component(r, kind, json_array_get(members, i)));
    return KEEL_OK;
}

keel_status kl_read_components(keel_tokenizer *tokenizer, const json_t *root, keel_error *error) {
    reader r = {.tokenizer = tokenizer, .error = error};
    for (size_t i = 0; i < KL_COUNT(sections); i++) {
        const json_t *node = json_object_get(root, sections[i].key);
        if (kl_is_missing(node)) continue;
        KL_TRY(kl_in_context(read_component(&r, &sections[i], node), sections[i].key, error));
    }
    if (kl_is_missing(json_object_get(root, "decoder"))) {
        tokenizer->decoder.spaced = true;
        tokenizer->decoder.start = KL_START_LOSES_SPACE;
    }
    return KEEL_OK;
}
