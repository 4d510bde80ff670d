/* Byte-level vocabularies in GGUF. The file has the merges, but only names its pre-tokenizer. */
#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/gguf_reader.h"

#define PRE "tokenizer.ggml.pre"
#define MERGES "tokenizer.ggml.merges"

/* The pieces of the patterns that these models' tokenizer.json files have. */
#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static const char LLAMA3_WORDS[] =
    CONTRACTIONS LEAD "\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES;
static const char QWEN2_WORDS[] =
    CONTRACTIONS LEAD "\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES;
static const char QWEN35_WORDS[] =
    CONTRACTIONS LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES;
static const char TEKKEN_WORDS[] = LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER
                                              "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES;

typedef struct recipe {
    const char *name;
    const char *words; /* NULL for GPT-2's pattern */
    bool nfc, single_digits, ignore_merges, adds_bos;
} recipe;

static const recipe RECIPES[] = {
    {"llama-bpe", LLAMA3_WORDS, .ignore_merges = true, .adds_bos = true},
    {"llama3", LLAMA3_WORDS, .ignore_merges = true, .adds_bos = true},
    {"llama-v3", LLAMA3_WORDS, .ignore_merges = true, .adds_bos = true},
    {"smaug-bpe", LLAMA3_WORDS, .ignore_merges = true},
    {"qwen2", QWEN2_WORDS, .nfc = true},
    {"deepseek-r1-qwen", QWEN2_WORDS, .nfc = true},
    {"qwen35", QWEN35_WORDS, .nfc = true},
    {"tekken", TEKKEN_WORDS, .ignore_merges = true, .adds_bos = true},
    {"smollm", .single_digits = true},
    {"gpt-2", .words = NULL},
};

/* Guessing would give other tokens than the model was trained on, with nothing to show for it. */
static keel_status find_recipe(const kl_gguf *gguf, const recipe **found, keel_error *error) {
    const json_t *name = json_object_get(gguf->metadata, PRE);
    for (*found = RECIPES; *found < RECIPES + KL_COUNT(RECIPES); ++*found) {
        if (kl_is_text(name, (*found)->name)) return KEEL_OK;
    }
    if (json_is_string(name) && !kl_is_text(name, "default")) {
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "the pre-tokenizer \"%s\" (" PRE ") is not supported; the model's "
                       "safetensors repository describes it in full",
                       json_string_value(name));
    }
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   PRE " does not say how to split text; convert the model again with a newer "
                       "llama.cpp");
}

/* The recipe as tokenizer.json would have it. NULL if memory runs out. */
static json_t *describe(const recipe *kind) {
    json_t *steps = json_array();
    int failed = 0;
    if (kind->single_digits) {
        failed |= json_array_append_new(
            steps, json_pack("{ss sb}", "type", "Digits", "individual_digits", true));
    }
    if (kind->words) {
        failed |=
            json_array_append_new(steps, json_pack("{ss s{ss} ss}", "type", "Split", "pattern",
                                                   "Regex", kind->words, "behavior", "Isolated"));
    }
    failed |= json_array_append_new(steps,
                                    json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space",
                                              false, "use_regex", !kind->words));
    json_t *root = json_pack("{s{ss so} s{ss}}", "pre_tokenizer", "type", "Sequence",
                             "pretokenizers", steps, "decoder", "type", "ByteLevel");
    if (kind->nfc)
        failed |= json_object_set_new(root, "normalizer", json_pack("{ss}", "type", "NFC"));
    if (!failed) return root;
    json_decref(root);
    return NULL;
}

/* A merge is written "left right". */
static keel_status read_merges(kl_bpe *bpe, kl_gguf_array merges, kl_buffer *pair,
                               keel_error *error) {
    for (size_t i = 0; i < merges.count; i++) {
        size_t length;
        const char *text = kl_gguf_next_string(&merges, &length);
        const char *space = memchr(text, ' ', length);
        if (!space) return KL_FAIL(error, KEEL_BAD_FILE, "merge %zu is not a pair of tokens", i);
        const size_t left_length = (size_t)(space - text);
        pair->length = 0;
        kl_buffer_append(pair, text, left_length);
        if (!kl_buffer_append(pair, space + 1, length - left_length - 1))
            return KL_FAIL_MEMORY(error);
        KL_TRY(kl_bpe_add_merge(bpe, (kl_span){pair->data, pair->length}, left_length, error));
    }
    return KEEL_OK;
}

keel_status kl_read_gguf_byte_level(keel_tokenizer *tokenizer, const kl_gguf *gguf,
                                    kl_gguf_habits *habits, keel_error *error) {
    const recipe *kind;
    KL_TRY(find_recipe(gguf, &kind, error));
    *habits = (kl_gguf_habits){.adds_bos = kind->adds_bos};
    tokenizer->bpe.ignore_merges = kind->ignore_merges;

    kl_gguf_array merges;
    KL_TRY(kl_gguf_find_array(gguf, MERGES, KL_GGUF_STRINGS, &merges, error));
    if (!merges.next) return KL_FAIL(error, KEEL_BAD_FILE, MERGES " is missing");
    kl_buffer pair = {0};
    keel_status status = read_merges(&tokenizer->bpe, merges, &pair, error);
    free(pair.data);
    KL_TRY(kl_in_context(status, MERGES, error));

    json_t *components = describe(kind);
    if (!components) return KL_FAIL_MEMORY(error);
    status = kl_read_components(tokenizer, components, error);
    json_decref(components);
    return status;
}
