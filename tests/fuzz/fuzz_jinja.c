/* The input is a chat template. It is compiled and rendered, and the prompt's tokens must spell
 * the rendered text. */
#include "fuzz.h"
#include "text/chat/template.h"

static const char messages[] =
    "[{\"role\": \"system\", \"content\": \"Be brief.\"},"
    " {\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \" é <|im_end|>\"}]},"
    " {\"role\": \"assistant\", \"content\": \"<think>hm</think>\", \"tool_calls\":"
    "  [{\"function\": {\"name\": \"f\", \"arguments\": \"{\\\"n\\\": [2.5]}\"}}]},"
    " {\"role\": \"tool\", \"content\": \"4\"}, {\"role\": \"user\", \"content\": \"Go on \"}]";

static keel_tokenizer *tokenizer;
static char *variables;

void fuzz_set_up(void) {
    tokenizer = fuzz_open_tokenizer();
    json_t *object = json_load_file(TESTS "/templates/variables.json", JSON_ALLOW_NUL, NULL);
    json_object_set_new(object, "strftime_now", json_string("2025-01-31T09:30:00"));
    variables = json_dumps(object, 0);
    json_decref(object);

    fuzz_seed_lines(TESTS "/templates/renders.txt");
    fuzz_seed_lines(TESTS "/templates/fails.txt");
    fuzz_seed_file(TESTS "/templates/dated.jinja");
    fuzz_seed_file(TESTS "/templates/strict.jinja");
    fuzz_seed_file(TESTS "/templates/turns.jinja");
}

static void check_tokens(const keel_chat_template *chat_template, const keel_chat *chat,
                         const char *text, size_t length) {
    keel_error error;
    int32_t *tokens;
    size_t count, spelled_length;
    char *spelled;
    FUZZ_MUST(keel_chat_encode(chat_template, chat, &tokens, &count, &error));
    FUZZ_MUST(
        keel_tokenizer_decode(tokenizer, tokens, count, 0, &spelled, &spelled_length, &error));
    assert(spelled_length == length && memcmp(spelled, text, length) == 0);
    keel_free(spelled);
    keel_free(tokens);
}

void fuzz_one(const char *data, size_t size) {
    enum { MAX_ENCODED = 2048 };
    keel_error error;
    keel_chat_template *chat_template;
    if (!fuzz_succeeded(kl_chat_template_compile(data, size, tokenizer, &chat_template, &error),
                        &error)) {
        return;
    }
    const keel_chat chat = {.size = sizeof chat,
                            .messages = messages,
                            .tools = "[{\"function\": {\"name\": \"f\"}}]",
                            .template_arguments = variables,
                            .continue_final_message = size % 8 == 0};
    char *text;
    size_t length;
    if (fuzz_succeeded(keel_chat_render(chat_template, &chat, &text, &length, &error), &error)) {
        assert(fuzz_is_utf8(text, length));
        if (length <= MAX_ENCODED) check_tokens(chat_template, &chat, text, length);
        keel_free(text);
    }
    keel_chat_template_close(chat_template);
}
