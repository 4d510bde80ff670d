/* The input is tokenizer.json. Members that it does not use hold the files beside it, and a text
 * to encode. */
#include "exercise.h"
#include "fuzz.h"
#include "tokenizer/tiny_tokenizer.h"

static void seed_with_byte_tokens(const char *json) {
    write_tokenizer(fuzz_folder(), json, NULL, NULL);
    const kl_path path = fuzz_path("tokenizer.json");
    fuzz_seed_file(path.text);
}

void fuzz_set_up(void) {
    seed_with_byte_tokens(byte_level_json);
    seed_with_byte_tokens(fallback_json);
    fuzz_seed_lines(TESTS "/fuzz/seeds/tokenizers.txt");
}

void fuzz_one(const char *data, size_t size) {
    static const char *const beside[] = {"tokenizer_config.json", "special_tokens_map.json",
                                         "added_tokens.json", "chat_template.json"};
    json_t *root = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    fuzz_write("tokenizer.json", data, size);
    for (size_t i = 0; i < KL_COUNT(beside); i++) fuzz_write_member(root, beside[i]);

    keel_error error;
    keel_tokenizer *tokenizer;
    if (fuzz_succeeded(keel_tokenizer_open(fuzz_folder()->text, &tokenizer, &error), &error)) {
        const json_t *text = json_object_get(root, "text");
        exercise_tokenizer(tokenizer, json_is_string(text) ? json_string_value(text) : "",
                           json_string_length(text));
        exercise_template(fuzz_folder()->text, tokenizer);
        keel_tokenizer_close(tokenizer);
    }
    json_decref(root);
}
