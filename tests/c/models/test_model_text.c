/* A model's own tokenizer and chat template. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "models/checkpoint.h"

enum { VOCABULARY = 300, BYTE_TOKENS = 256, THREADS = 4 };

/* A byte-fallback tokenizer of `words` tokens of text, and one control token after them. */
static void write_tokenizer(const kl_path *folder, int32_t words) {
    json_t *root = parse_json(
        "{'model': {'type': 'BPE', 'byte_fallback': true, 'vocab': {}, 'merges': []}, 'decoder': "
        "{'type': 'Sequence', 'decoders': [{'type': 'ByteFallback'}, {'type': 'Fuse'}]}}");
    json_t *vocabulary = json_object_get(json_object_get(root, "model"), "vocab");
    for (int32_t id = 0; id < words; id++) {
        char word[16];
        snprintf(word, sizeof word, id < BYTE_TOKENS ? "<0x%02X>" : "word%d", id);
        json_object_set_new(vocabulary, word, json_integer(id));
    }
    json_object_set_new(
        root, "added_tokens",
        json_pack("[{s:i, s:s, s:b}]", "id", words, "content", "<pad>", "special", true));
    const kl_path path = kl_path_join(folder->text, "tokenizer.json");
    assert_int_equal(json_dump_file(root, path.text, 0), 0);
    json_decref(root);
}

static kl_path create_with_tokenizer(int32_t words) {
    tiny_model tiny = tiny_model_default();
    tiny.vocabulary = VOCABULARY;
    const kl_path folder = tiny_model_write(&tiny);
    write_tokenizer(&folder, words);
    write_json(&folder, "chat_template.jinja", "{{ messages[0].content }}");
    return folder;
}

static void a_model_may_have_no_tokenizer(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("qwen3");
    keel_model *model = open_model(&folder);
    const keel_tokenizer *tokenizer;
    const keel_chat_template *chat_template;
    keel_error error;
    assert_ok(keel_model_get_tokenizer(model, &tokenizer, &error));
    assert_null(tokenizer);
    assert_int_equal(keel_model_get_chat_template(model, &chat_template, &error), KEEL_UNSUPPORTED);
    expect_text(error.message, "tokenizer.json");
    keel_model_close(model);
    tiny_model_remove(&folder);
}

static void only_control_tokens_may_lie_past_the_vocabulary(void **state) {
    (void)state;
    for (int32_t words = VOCABULARY - 2; words <= VOCABULARY + 1; words++) {
        const kl_path folder = create_with_tokenizer(words);
        keel_model *model = open_model(&folder);
        const keel_tokenizer *tokenizer;
        keel_error error;
        if (words <= VOCABULARY) {
            assert_ok(keel_model_get_tokenizer(model, &tokenizer, &error));
            assert_int_equal(keel_tokenizer_size(tokenizer), words + 1);
        } else {
            assert_int_equal(keel_model_get_tokenizer(model, &tokenizer, NULL), KEEL_BAD_FILE);
            assert_int_equal(keel_model_get_tokenizer(model, &tokenizer, &error), KEEL_BAD_FILE);
            expect_text(error.message, "tokenizer.json: it has 302 tokens");
            assert_null(tokenizer);
        }
        keel_model_close(model);
        tiny_model_remove(&folder);
    }
}

static void *get_template(void *model) {
    const keel_chat_template *chat_template;
    keel_model_get_chat_template(model, &chat_template, NULL);
    return (void *)chat_template;
}

static void threads_share_one_template(void **state) {
    (void)state;
    const kl_path folder = create_with_tokenizer(BYTE_TOKENS);
    keel_model *model = open_model(&folder);
    pthread_t threads[THREADS];
    void *templates[THREADS];
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, get_template, model), 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], &templates[i]);
    assert_non_null(templates[0]);
    for (int i = 0; i < THREADS; i++) assert_ptr_equal(templates[i], templates[0]);
    keel_model_close(model);
    tiny_model_remove(&folder);
}

static void the_template_is_found_after_a_change_of_directory(void **state) {
    (void)state;
    const kl_path folder = create_with_tokenizer(BYTE_TOKENS);
    const int home = open(".", O_RDONLY);
    assert_int_equal(chdir(folder.text), 0);
    keel_model *model = open_model(&(kl_path){"."});
    assert_int_equal(fchdir(home), 0);
    close(home);
    assert_non_null(get_template(model));
    keel_model_close(model);
    tiny_model_remove(&folder);
}

static void a_model_may_end_while_its_tokenizer_loads(void **state) {
    (void)state;
    const kl_path folder = create_with_tokenizer(20000);
    keel_model_close(open_model(&folder));
    remove_file(&folder, "model.safetensors");
    expect_refusal(folder.text, KEEL_BAD_FILE, "model.safetensors", "missing");
    tiny_model_remove(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_may_have_no_tokenizer),
        cmocka_unit_test(only_control_tokens_may_lie_past_the_vocabulary),
        cmocka_unit_test(threads_share_one_template),
        cmocka_unit_test(the_template_is_found_after_a_change_of_directory),
        cmocka_unit_test(a_model_may_end_while_its_tokenizer_loads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
