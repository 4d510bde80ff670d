#include "text/grammar.h"

#include "text/grammar/compiled.h"
#include "text/grammar/parts.h"
#include "text/grammar/schema.h"
#include "text/utf8.h"
#include "json/json.h"

enum { MOST_SOURCE_BYTES = 4 << 20 };

static json_t *parse(kl_compiler *compiler, kl_span source) {
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | KL_JSON_WIDE_AS_REAL;
    json_error_t error;
    json_t *value = kl_json_parse(source.data, source.length, flags, &error);
    if (value) return value;
    if (kl_json_lacked_memory(&error)) return kl_out_of_memory(compiler);
    return kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "not JSON at line %d, column %d: %s",
                     error.line, error.column, error.text);
}

static const kl_node *compile_json(kl_compiler *compiler, keel_grammar_kind kind, kl_span source) {
    json_t *value = parse(compiler, source);
    if (!value) return NULL;
    const kl_schema_options options = {.name = "#", .named = value};
    const kl_node *root = kind == KEEL_GRAMMAR_PARTS ? kl_compile_parts(compiler, value)
                          : kind == KEEL_GRAMMAR_CHOICE
                              ? kl_compile_choice(compiler, value)
                              : kl_compile_schema(compiler, value, &options);
    json_decref(value);
    return root;
}

static const kl_node *compile_source(kl_compiler *compiler, keel_grammar_kind kind,
                                     kl_span source) {
    if ((unsigned)kind > KEEL_GRAMMAR_PARTS)
        return kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "unknown kind of grammar %d", (int)kind);
    if (source.length > MOST_SOURCE_BYTES) {
        return kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "a grammar may have %d bytes, not %zu",
                         MOST_SOURCE_BYTES, source.length);
    }
    const size_t valid = kl_utf8_valid_length(source.data, source.length);
    if (valid < source.length)
        return kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "invalid UTF-8 at byte %zu", valid);
    const kl_node *root = kind == KEEL_GRAMMAR_REGEX ? kl_regex_node(compiler, source)
                                                     : compile_json(compiler, kind, source);
    if (root && !root->possible) kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "no text matches");
    return root;
}

keel_status keel_grammar_compile(const keel_tokenizer *tokenizer, keel_grammar_kind kind,
                                 const char *source, size_t length, keel_grammar **grammar,
                                 keel_error *error) {
    *grammar = NULL;
    if (!tokenizer) return KL_FAIL(error, KEEL_UNSUPPORTED, "a grammar needs a tokenizer");
    kl_compiler compiler = {.tokenizer = tokenizer,
                            .steps_left = KL_GRAMMAR_STEPS,
                            .patterns = json_object(),
                            .bounds = json_object(),
                            .products = json_object()};
    keel_grammar *created = kl_allocate(&compiler, 1, sizeof *created);
    const kl_node *root = compile_source(&compiler, kind, (kl_span){length ? source : "", length});
    const kl_token_index *index = kl_failed(&compiler) ? NULL : kl_token_index_of(tokenizer);
    json_decref(compiler.patterns);
    json_decref(compiler.bounds);
    json_decref(compiler.products);
    free(compiler.categories.data);
    if (!created || !index) {
        kl_out_of_memory(&compiler); /* unless it has failed for another reason */
        kl_blocks_free(compiler.blocks);
        if (error) *error = compiler.error;
        return compiler.error.status;
    }
    *created = (keel_grammar){1, tokenizer, index, root, compiler.last_named, compiler.blocks};
    *grammar = created;
    return KEEL_OK;
}

keel_grammar *kl_grammar_retain(const keel_grammar *grammar) {
    keel_grammar *shared = (keel_grammar *)grammar;
    atomic_fetch_add(&shared->owners, 1);
    return shared;
}

void keel_grammar_release(keel_grammar *grammar) {
    if (grammar && atomic_fetch_sub(&grammar->owners, 1) == 1) kl_blocks_free(grammar->blocks);
}

const keel_tokenizer *kl_grammar_tokenizer(const keel_grammar *grammar) {
    return grammar->tokenizer;
}
