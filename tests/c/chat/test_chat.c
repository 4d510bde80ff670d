/* The public chat functions, for the sanitizers to watch. The Python tests check the rules. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/sizes.h"
#include "support/testing.h"
#include "text/chat/template.h"

/* Spells only "<s>", as the control token 3 or letter by letter. */
static const char tokenizer_json[] =
    "{\"added_tokens\": [{\"id\": 3, \"content\": \"<s>\", \"special\": true}],"
    " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
    " \"decoder\": {\"type\": \"ByteLevel\"},"
    " \"model\": {\"type\": \"BPE\", \"vocab\": {\"<\": 0, \"s\": 1, \">\": 2}, \"merges\": []}}";

static const char agent_messages[] =
    "[{\"role\": \"developer\", \"content\": [{\"type\": \"text\", \"text\": \"Be brief.\"}]},"
    " {\"role\": \"user\", \"content\": \"Half \\ud83e, whole \\ud83e\\udd8a\"},"
    " {\"role\": \"assistant\", \"content\": null, \"reasoning\": \"hm\", \"tool_calls\":"
    "  [{\"function\": {\"name\": \"f\", \"arguments\": \"{\\\"n\\\": [2.5]}\"}}]},"
    " {\"role\": \"tool\", \"content\": \"4\"}, {\"role\": \"system\", \"content\": \"Late.\"},"
    " {\"role\": \"user\", \"content\": \"Go on \"}]";

static const keel_chat agent_chat = {
    .size = sizeof agent_chat,
    .messages = agent_messages,
    .tools = "[{\"function\": {\"name\": \"f\"}}]",
    .template_arguments =
        "{\"strftime_now\": \"2025-01-31\", \"bos_token\": \"[\", \"eos_token\": \"]\"}"};

static int set_up(void **state) {
    char folder[] = "/tmp/keel-chat-XXXXXX";
    assert_non_null(mkdtemp(folder));
    const kl_path path = kl_path_join(folder, "tokenizer.json");
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    fputs(tokenizer_json, file);
    fclose(file);
    keel_error error;
    keel_tokenizer *tokenizer;
    assert_ok(keel_tokenizer_open(folder, &tokenizer, &error));
    *state = tokenizer;
    return unlink(path.text) || rmdir(folder);
}

static int tear_down(void **state) {
    keel_tokenizer_close(*state);
    return 0;
}

static keel_chat_template *compile(void **state, const char *source, size_t length) {
    keel_error error;
    keel_chat_template *chat_template;
    assert_ok(kl_chat_template_compile(source, length, *state, &chat_template, &error));
    return chat_template;
}

static keel_chat_template *compile_file(void **state, const char *name) {
    keel_error error;
    kl_mapping mapping;
    assert_ok(kl_mapping_open(kl_path_join(TEMPLATES, name).text, &mapping, &error));
    keel_chat_template *chat_template = compile(state, (const char *)mapping.data, mapping.size);
    kl_mapping_close(&mapping);
    return chat_template;
}

static void an_agents_chat_renders(void **state) {
    keel_chat_template *chat_template = compile_file(state, "strict.jinja");
    keel_chat chat = agent_chat;
    chat.continue_final_message = true;
    keel_error error;
    char *text;
    size_t length;
    assert_ok(keel_chat_render(chat_template, &chat, &text, &length, &error));
    assert_string_equal(text, "[<|system|>Be brief.]<|user|>Half \uFFFD, whole 🦊]"
                              "<|assistant|>\n<n>[2.5]]<|tool|>4]<|user|>f\nLate.\n\nGo on");
    assert_int_equal(length, strlen(text));
    keel_free(text);
    keel_chat_template_close(chat_template);
}

static void a_users_control_token_is_spelled_out(void **state) {
    static const char source[] = "<s>{{ messages[0].content }}";
    keel_chat_template *chat_template = compile(state, source, strlen(source));
    const keel_chat chat = {.size = sizeof chat,
                            .messages = "[{\"role\": \"user\", \"content\": \"<s>\"}]"};
    const int32_t expected[] = {3, 0, 1, 2};
    keel_error error;
    int32_t *tokens;
    size_t count;
    assert_ok(keel_chat_encode(chat_template, &chat, &tokens, &count, &error));
    assert_int_equal(count, KL_COUNT(expected));
    assert_memory_equal(tokens, expected, sizeof expected);
    keel_free(tokens);
    keel_chat_template_close(chat_template);
}

static void marks_follow_the_first_message_and_the_last_two(void **state) {
    static const char source[] = "{% for m in messages %}{{ m.content }}<s>{% endfor %}s";
    keel_chat_template *chat_template = compile(state, source, strlen(source));
    const keel_chat chat = {.size = sizeof chat,
                            .messages = "[{\"role\": \"system\", \"content\": \"ss\"}, {\"role\": "
                                        "\"user\", \"content\": \"s\"},"
                                        " {\"role\": \"assistant\", \"content\": \"s\"}, "
                                        "{\"role\": \"user\", \"content\": \"<s>\"}]"};
    int32_t *tokens, *marks;
    size_t count, mark_count;
    keel_error error;
    assert_ok(keel_chat_encode_with_marks(chat_template, &chat, &tokens, &count, &marks,
                                          &mark_count, &error));
    const int32_t expected[] = {3, 7, 11};
    assert_int_equal(count, 12);
    assert_int_equal(mark_count, KL_COUNT(expected));
    assert_memory_equal(marks, expected, sizeof expected);
    keel_free(tokens);
    keel_free(marks);
    keel_chat_template_close(chat_template);
}

static void a_failure_leaves_nothing_to_free(void **state) {
    keel_chat_template *chat_template = NULL;
    assert_int_equal(kl_chat_template_compile("{{", 2, *state, &chat_template, NULL),
                     KEEL_BAD_FILE);
    assert_int_equal(keel_chat_template_open(TEMPLATES, *state, &chat_template, NULL),
                     KEEL_UNSUPPORTED);
    assert_int_equal(keel_chat_template_open(TEMPLATES, NULL, &chat_template, NULL),
                     KEEL_INVALID_ARGUMENT);
    assert_null(chat_template);

    chat_template = compile(state, "", 0);
    keel_error error;
    char *text;
    size_t length;
    const keel_chat without_size = {.messages = agent_messages};
    assert_int_equal(keel_chat_render(chat_template, &without_size, &text, &length, &error),
                     KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.field, "size");
    assert_null(text);
    keel_chat_template_close(chat_template);
}

static void damaged_messages_render_or_are_refused(void **state) {
    static const char replacements[] = {'\0', '"', '\\', '1', ' ', 'd', '\xFF'};
    keel_chat_template *chat_template = compile_file(state, "turns.jinja");
    size_t refused = 0;
    for (size_t i = 0; i < sizeof agent_messages - 1; i++) {
        for (size_t j = 0; j < KL_COUNT(replacements); j++) {
            char messages[sizeof agent_messages];
            memcpy(messages, agent_messages, sizeof messages);
            messages[i] = replacements[j];
            const keel_chat chat = {.size = sizeof chat, .messages = messages};
            keel_error error;
            char *text;
            size_t length;
            if (keel_chat_render(chat_template, &chat, &text, &length, &error) != KEEL_OK) {
                assert_int_equal(error.status, KEEL_INVALID_ARGUMENT);
                assert_string_equal(error.field, "messages");
                refused++;
            }
            keel_free(text);
        }
    }
    assert_true(refused > sizeof agent_messages);
    keel_chat_template_close(chat_template);
}

/* Gives the last of many renderings, or NULL. */
static void *render_often(void *chat_template) {
    char *text = NULL;
    size_t length;
    for (int i = 0; i < 50; i++) {
        keel_free(text);
        keel_chat_render(chat_template, &agent_chat, &text, &length, NULL);
    }
    return text;
}

static void threads_share_a_template(void **state) {
    static const char source[] = "{{ 'a' + messages[3].content }} {{ [1] + [2] }} "
                                 "{{ strftime_now('%b') }}";
    keel_chat_template *chat_template = compile(state, source, strlen(source));
    pthread_t threads[4];
    for (size_t i = 0; i < KL_COUNT(threads); i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, render_often, chat_template), 0);
    }
    for (size_t i = 0; i < KL_COUNT(threads); i++) {
        void *text;
        pthread_join(threads[i], &text);
        assert_non_null(text);
        assert_string_equal(text, "a4 [1, 2] Jan");
        keel_free(text);
    }
    keel_chat_template_close(chat_template);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_agents_chat_renders),
        cmocka_unit_test(a_users_control_token_is_spelled_out),
        cmocka_unit_test(marks_follow_the_first_message_and_the_last_two),
        cmocka_unit_test(a_failure_leaves_nothing_to_free),
        cmocka_unit_test(damaged_messages_render_or_are_refused),
        cmocka_unit_test(threads_share_a_template),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
