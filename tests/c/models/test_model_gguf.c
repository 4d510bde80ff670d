/* GGUF files under the sanitizers: whatever is done to a header, it is refused or it runs. */
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/sizes.h"
#include "checkpoint.h"
#include "formats/gguf.h"
#include "support/tiny_gguf.h"

static const char *const FAMILIES[] = {"llama", "qwen2", "qwen3_moe", "qwen3_5_moe"};

static kl_path write_model(const char *family) {
    tiny_model model = tiny_model_of(family);
    model.dtype = TINY_EVERY_TYPE;
    model.layers = 2;
    model.hidden = model.feed_forward = model.expert_size = model.shared_expert_size = 32;
    model.head_size = model.value_size = 16;
    model.tied = strcmp(family, "qwen2") == 0;
    return tiny_model_write(&model);
}

/* The first logit of a one-token prompt. */
static float run(keel_model *model, bool expand_weights) {
    const keel_options options = {.size = sizeof options,
                                  .device = "cpu",
                                  .threads = 1,
                                  .max_model_len = 1,
                                  .max_num_seqs = 1,
                                  .max_num_batched_tokens = 1,
                                  .num_blocks = 1,
                                  .expand_weights = expand_weights};
    keel_context *context;
    keel_error error;
    const float *logits;
    assert_ok(keel_context_create(model, &options, &context, &error));
    assert_int_equal(keel_context_get_info(context)->dequantized, expand_weights);
    assert_ok(keel_context_forward(context, &(keel_row){.wants_logits = 1}, 1, &error));
    assert_ok(keel_context_get_logits(context, 0, &logits, &error));
    const float logit = logits[0];
    keel_context_destroy(context);
    return logit;
}

static void expanded_weights_differ_only_by_rounding(void **state) {
    (void)state;
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        const kl_path folder = write_model(FAMILIES[i]);
        keel_model *model = open_model(&folder);
        const float difference = fabsf(run(model, false) - run(model, true));
        assert_true(difference > 0 && difference < 0.25F);
        keel_model_close(model);
        tiny_model_remove(&folder);
    }
}

/* The bytes before the first tensor's. */
static int32_t header_size(const char *path) {
    kl_gguf gguf;
    kl_weights weights = {0};
    keel_error error;
    assert_ok(kl_gguf_open(&gguf, path, &error));
    assert_ok(kl_gguf_read_weights(&weights, &gguf, &error));
    const kl_stored_tensor *first = kl_weights_find(&weights, "token_embd.weight");
    const ptrdiff_t size = (const unsigned char *)first->tensor.data - first->file->mapping.data;
    kl_weights_close(&weights);
    kl_gguf_close(&gguf);
    return (int32_t)size;
}

static bool is_refused(const char *path) {
    keel_model *model;
    keel_error error;
    const keel_status status = keel_model_open(path, &model, &error);
    if (status == KEEL_OK) {
        keel_model_digest(model); /* reads every weight */
        keel_model_close(model);
        return false;
    }
    assert_true(status == KEEL_BAD_FILE || status == KEEL_UNSUPPORTED);
    expect_text(error.message, "model.gguf");
    return true;
}

static void a_changed_byte_is_refused_or_harmless(void **state) {
    (void)state;
    static const unsigned char EXTREMES[] = {0, 1, 0x7f, 0x80, 0xff};
    enum { ROUNDS = 500 };
    uint64_t random = 1;
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        const kl_path folder = write_model(FAMILIES[i]);
        const kl_path path = kl_path_join(folder.text, "model.gguf");
        const int32_t size = header_size(path.text);
        const int file = open(path.text, O_RDWR);
        int32_t refusals = 0;
        for (int32_t round = 0; round < ROUNDS; round++) {
            const off_t at = test_random_between(&random, 0, size - 1);
            unsigned char original, changed = (unsigned char)test_random(&random);
            if (round % 2) changed = EXTREMES[changed % KL_COUNT(EXTREMES)];
            assert_int_equal(pread(file, &original, 1, at), 1);
            assert_int_equal(pwrite(file, &changed, 1, at), 1);
            refusals += is_refused(path.text);
            assert_int_equal(pwrite(file, &original, 1, at), 1);
        }
        assert_in_range(refusals, ROUNDS / 2, ROUNDS - 1);
        close(file);
        tiny_model_remove(&folder);
    }
}

static void a_file_cut_anywhere_in_its_header_is_refused(void **state) {
    (void)state;
    const kl_path folder = write_model("llama");
    const kl_path path = kl_path_join(folder.text, "model.gguf");
    for (int32_t size = header_size(path.text); size >= 0; size--) {
        assert_int_equal(truncate(path.text, size), 0);
        expect_refusal(path.text, KEEL_BAD_FILE, "model.gguf", "cut short");
    }
    tiny_model_remove(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(expanded_weights_differ_only_by_rounding),
        cmocka_unit_test(a_changed_byte_is_refused_or_harmless),
        cmocka_unit_test(a_file_cut_anywhere_in_its_header_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
