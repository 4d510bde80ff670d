/* Files that are missing, damaged or beyond what Keel implements. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "text/tokenizer.h"
#include "text/utf8.h"
#include "tiny_tokenizer.h"

static void expect_refusal(const kl_path *folder, keel_status status, const char *name,
                           const char *cause) {
    keel_error error = {0};
    keel_tokenizer *tokenizer;
    const kl_path path = kl_path_join(folder->text, name);
    if (keel_tokenizer_open(folder->text, &tokenizer, &error) != status ||
        !strstr(error.message, path.text) || !strstr(error.message, cause))
        fail_msg("expected status %d and \"%s\", got %d: %s", status, cause, error.status,
                 error.message);
    assert_null(tokenizer);
}

typedef struct edit {
    const char *json, *from, *to, *cause;
} edit;

static void expect_refusals(const kl_path *folder, keel_status status, const edit *edits,
                            size_t count) {
    for (size_t i = 0; i < count; i++) {
        write_tokenizer(folder, edits[i].json, edits[i].from, edits[i].to);
        expect_refusal(folder, status, "tokenizer.json", edits[i].cause);
    }
}

static void missing_files(void **state) {
    const kl_path *folder = *state;
    assert_false(kl_tokenizer_exists(folder->text));
    expect_refusal(folder, KEEL_BAD_FILE, "tokenizer.json", "No such file");
    static const char *const others[] = {"tokenizer.model", "vocab.json", "tekken.json"};
    for (size_t i = 0; i < KL_COUNT(others); i++) {
        write_json_file(folder, others[i], "{}");
        assert_true(kl_tokenizer_exists(folder->text));
        expect_refusal(folder, KEEL_BAD_FILE, "tokenizer.json", others[i]);
        expect_refusal(folder, KEEL_BAD_FILE, "tokenizer.json", "AutoTokenizer");
        empty_folder(folder);
    }
}

static void damaged_tokenizer_json(void **state) {
    static const edit edits[] = {
        {"", NULL, NULL, "line 1"},
        {"[]", NULL, NULL, "expected a JSON object"},
        {"{}", NULL, NULL, "\"vocab\""},
        {"version https://git-lfs.github.com/spec/v1", NULL, NULL, "Git LFS"},
        {byte_level_json, "]]}}", "]]}} x", "line 13"},
        {byte_level_json, "256,", "256", "line 11"},
        {byte_level_json, "256,", "0256,", "line 11"},
        {byte_level_json, "`ab`:", "`a\xFF`:", "line 11"},
        {byte_level_json, "`ab`:", "`\\ud800`:", "line 11"},
        {byte_level_json, "262}", "262,}", "line 12"},
        {byte_level_json, "256,", "-1,", "the id of \"ab\""},
        {byte_level_json, "256,", "256.5,", "the id of \"ab\""},
        {byte_level_json, "256,", "4294967552,", "the id of \"ab\""},
        {byte_level_json, "256,", "257,", "both have the id 257"},
        {byte_level_json, "`ok`: 262", "`ok`: 263", "both have the id 263"},
        {byte_level_json, "`abc`:", "`ab`:", "listed twice"},
        {byte_level_json, "`merges`", "`other`", "\"merges\""},
        {byte_level_json, "[`ab`, `c`]", "[`ab`, `d`]", "needs \"abd\""},
        {byte_level_json, "[`ab`, `c`]", "[`ab`]", "merge 1 is not a pair"},
        {byte_level_json, "[`ab`, `c`]", "`a b c`", "merge 1 is not a pair"},
        {byte_level_json, "[`ab`, `c`]", "7", "merge 1 is not a pair"},
        {byte_level_json, "merges`: false", "merges`: `no`", "\"ignore_merges\""},
        {byte_level_json, "`content`: `<think>`", "`content`: 1", "added_tokens"},
        {byte_level_json, "{`type`: `NFC`}", "[]", "normalizer"},
        {byte_level_json, "`pretokenizers`", "`steps`", "\"pretokenizers\""},
        {byte_level_json, "`Regex`", "`Other`", "\"pattern\""},
        {byte_level_json, " ?", "(", "does not compile"},
        {fallback_json, "[257]", "[999]", "not in the vocabulary"},
        {fallback_json, "{`<s>`: {", "{`<t>`: {", "no ids for \"<s>\""},
        {fallback_json, "`<unk>`, `byte_fallback`: true", "`<?>`", "\"unk_token\""},
        {fallback_json, "{`String`: ` `}", "{`String`: ``}", "empty"},
    };
    expect_refusals(*state, KEEL_BAD_FILE, edits, KL_COUNT(edits));
}

static void unsupported_settings_are_named(void **state) {
    static const edit edits[] = {
        {byte_level_json, "BPE", "Unigram", "Unigram"},
        {byte_level_json, "`dropout`: null", "`dropout`: 0.1", "dropout"},
        {byte_level_json, "`dropout`: null", "`end_of_word_suffix`: `</w>`", "end_of_word_suffix"},
        {byte_level_json, "`dropout`: null", "`continuing_subword_prefix`: `#`", "subword_prefix"},
        {byte_level_json, "NFC", "NFKC", "NFKC"},
        {byte_level_json, "`Split`", "`Whitespace`", "Whitespace"},
        {byte_level_json, "Isolated", "Other", "Other"},
        {byte_level_json, " ?", "[a&&b]", "&&"},
        {byte_level_json, " ?", "[a[b]]", "[b]"},
        {byte_level_json, " ?", "\\\\h", "\\h"},
        {byte_level_json, " ?", "a{1,3}+", "{1,3}+"},
        {byte_level_json, " ?", "(?m:.)", "(?m"},
        {byte_level_json, "{`type`: `ByteLevel`}", "{`type`: `RobertaProcessing`}", "Roberta"},
        {fallback_json, "`String`", "`Regex`", "Regex"},
        {fallback_json, ", {`Sequence`: {`id`: `A`}}", "", "exactly once"},
        {fallback_json, "{`type`: `Fuse`}, ", "", "Strip"},
        {fallback_json, "`start`: 1", "`start`: 2", "Strip"},
        {fallback_json, "`stop`: 0", "`stop`: 1", "stop"},
        {fallback_json, "`Fuse`", "`CTC`", "CTC"},
    };
    expect_refusals(*state, KEEL_UNSUPPORTED, edits, KL_COUNT(edits));
}

static void damaged_companions(void **state) {
    static const struct {
        const char *name, *json, *cause;
        keel_status status;
    } files[] = {
        {"tokenizer_config.json", "{`eos_token`: ", "line 1", KEEL_BAD_FILE},
        {"tokenizer_config.json", "{`eos_token`: 2}", "eos_token", KEEL_BAD_FILE},
        {"tokenizer_config.json", "{`added_tokens_decoder`: []}", "decoder", KEEL_BAD_FILE},
        {"tokenizer_config.json", "{`added_tokens_decoder`: {`x`: {}}}", "\"x\"", KEEL_BAD_FILE},
        {"tokenizer_config.json", "{`split_special_tokens`: true}", "split", KEEL_UNSUPPORTED},
        {"special_tokens_map.json", "", "line 1", KEEL_BAD_FILE},
        {"special_tokens_map.json", "{`additional_special_tokens`: [1]}", "text", KEEL_BAD_FILE},
        {"added_tokens.json", "{`<think>`: 264, `<new>`: 265}", "<new>", KEEL_BAD_FILE},
    };
    for (size_t i = 0; i < KL_COUNT(files); i++) {
        write_tokenizer(*state, byte_level_json, NULL, NULL);
        write_json_file(*state, files[i].name, files[i].json);
        expect_refusal(*state, files[i].status, files[i].name, files[i].cause);
        empty_folder(*state);
    }
}

static void roles_come_from_the_config(void **state) {
    write_json_file(
        *state, "tokenizer_config.json",
        "{`eos_token`: {`content`: `<|end|>`}, `bos_token`: null, `pad_token`: `<pad>`,"
        " `add_bos_token`: false, `model_max_length`: 1000000000000000019884624838656}");
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    assert_int_equal(keel_tokenizer_special_token(tokenizer, "eos_token"), B_END);
    assert_int_equal(keel_tokenizer_special_token(tokenizer, "pad_token"), B_SIZE);
    assert_int_equal(keel_tokenizer_special_token(tokenizer, "bos_token"), -1);
    const json_t *roles = kl_tokenizer_special_tokens(tokenizer);
    assert_int_equal(json_object_size(roles), 2);
    assert_string_equal(json_string_value(json_object_get(roles, "eos_token")), "<|end|>");
    assert_non_null(json_object_get(kl_tokenizer_config(tokenizer), "model_max_length"));
    keel_tokenizer_close(tokenizer);
    empty_folder(*state);
}

/* A mutant that opens must also work. */
static bool survives(const kl_path *folder) {
    keel_error error;
    keel_tokenizer *tokenizer;
    if (keel_tokenizer_open(folder->text, &tokenizer, &error) != KEEL_OK) {
        assert_in_range(error.status, KEEL_BAD_FILE, KEEL_UNSUPPORTED);
        assert_non_null(strstr(error.message, folder->text));
        return false;
    }
    static const char sample[] = " abc  e\u0301\0<s>a </s><|end|>\n🦊";
    int32_t *tokens;
    char *text;
    size_t count, length;
    assert_ok(keel_tokenizer_encode(tokenizer, sample, sizeof sample - 1, KEEL_ENCODE_ADD_SPECIAL,
                                    &tokens, &count, &error));
    assert_ok(keel_tokenizer_decode(tokenizer, tokens, count, 0, &text, &length, &error));
    assert_int_equal(kl_utf8_valid_length(text, length), length);
    keel_free(tokens);
    keel_free(text);
    keel_tokenizer_close(tokenizer);
    return true;
}

static void mutated_files(void **state) {
    static const char alphabet[] = "`\\{}[](),:019 a|*?\xE2";
    uint64_t seed = 1;
    int opened = 0;
    for (int round = 0; round < 3000; round++) {
        char json[2048];
        const size_t length =
            (size_t)(stpcpy(json, round % 2 ? fallback_json : byte_level_json) - json);
        const size_t at = test_random(&seed) % length, cut = test_random(&seed) % 12;
        if (round % 3 == 0) {
            json[at] = alphabet[test_random(&seed) % sizeof alphabet];
        } else if (at + cut <= length) {
            memmove(json + at, json + at + cut, length + 1 - at - cut);
        }
        write_json_file(*state, "tokenizer.json", json);
        opened += survives(*state);
    }
    assert_in_range(opened, 100, 2900);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(missing_files),
        cmocka_unit_test(damaged_tokenizer_json),
        cmocka_unit_test(unsupported_settings_are_named),
        cmocka_unit_test(damaged_companions),
        cmocka_unit_test(roles_come_from_the_config),
        cmocka_unit_test(mutated_files),
    };
    return cmocka_run_group_tests(tests, create_folder, remove_folder);
}
