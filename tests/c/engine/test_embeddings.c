/* Embeddings. The Python tests compare their values with those of transformers. */
#include <math.h>

#include "base/sizes.h"
#include "harness.h"
#include "late_backend.h"

enum { HIDDEN = 18, LONG_TEXT = 600 };

typedef struct vector {
    float values[HIDDEN];
    int32_t size, cached_tokens;
    keel_status status;
} vector;

static keel_request *ask(keel_engine *engine, const int32_t *text, int32_t count, int32_t size) {
    keel_request_options options = greedy_request(engine->setting.model, text, count, 5);
    options.embedding = true;
    options.embedding_size = size;
    keel_request *request;
    keel_error error;
    assert_ok(keel_engine_submit(engine, &options, &request, &error));
    return request;
}

static vector answer(keel_engine *engine, keel_request *request) {
    const keel_event *event;
    for (bool busy = true; !(event = keel_request_poll(request)); busy = turn(engine))
        assert_true(busy);
    assert_int_equal(event->kind, KEEL_EVENT_FINISH);
    assert_int_equal(event->embedding != NULL, event->error == NULL);
    vector result = {.size = event->embedding_size,
                     .cached_tokens = event->cached_tokens,
                     .status = event->error ? event->error->status : KEEL_OK};
    if (event->embedding)
        memcpy(result.values, event->embedding, (size_t)result.size * sizeof(float));
    keel_request_release(request);
    return result;
}

static vector embed_alone(keel_model *model, const int32_t *text, int32_t count, int32_t size) {
    keel_engine *engine = open_engine(
        model, (keel_options){.cpu_isa = "scalar", .max_num_batched_tokens = LONG_TEXT});
    const vector result = answer(engine, ask(engine, text, count, size));
    keel_engine_destroy(engine);
    return result;
}

static void test_a_vector_depends_on_no_batch_chunk_or_cache(void **state) {
    (void)state;
    const tiny_model shapes[] = {cheap_shape(), cheap_hybrid_shape()};
    for (size_t i = 0; i < KL_COUNT(shapes); i++) {
        test_model tiny = open_model(tiny_model_write(&shapes[i]));
        int32_t text[LONG_TEXT];
        fill_tokens(text, LONG_TEXT, tiny.vocabulary, 1);
        const int32_t counts[] = {1, 7, LONG_TEXT, LONG_TEXT};
        keel_engine *engine = open_engine(tiny.model, (keel_options){.num_blocks = 128});
        deliver_late(engine, 8);
        const keel_request_options chat = greedy_request(tiny.model, text, 40, 30);
        transcript stream = submit(engine, &chat);
        while (!engine->loop.in_flight) turn(engine);
        keel_request *requests[KL_COUNT(counts)];
        for (size_t j = 0; j < KL_COUNT(counts); j++) requests[j] = ask(engine, text, counts[j], 0);
        for (size_t j = 0; j < KL_COUNT(counts); j++) {
            const vector together = answer(engine, requests[j]);
            const vector alone = embed_alone(tiny.model, text, counts[j], 0);
            assert_int_equal(together.size, HIDDEN);
            assert_same_floats(together.values, alone.values, HIDDEN);
            assert_int_equal(together.cached_tokens > 0, counts[j] == LONG_TEXT);
        }
        free_transcript(&stream);
        keel_engine_destroy(engine);
        close_model(&tiny);
    }
}

static void test_a_shortened_vector_is_scaled_again(void **state) {
    const test_model *tiny = *state;
    const int32_t text[] = {4, 5, 6};
    const vector whole = embed_alone(tiny->model, text, 3, 0),
                 part = embed_alone(tiny->model, text, 3, 2);
    assert_int_equal(part.size, 2);
    const float length = hypotf(whole.values[0], whole.values[1]);
    for (int32_t i = 0; i < 2; i++)
        assert_true(fabsf(part.values[i] - whole.values[i] / length) < 1e-6F);
}

static void test_a_vector_that_is_not_finite_is_an_error(void **state) {
    (void)state;
    tiny_model shape = cheap_shape();
    shape.nan_token = 9;
    test_model tiny = open_model(tiny_model_write(&shape));
    assert_int_equal(embed_alone(tiny.model, (int32_t[]){1, 9, 2}, 3, 0).status, KEEL_NOT_FINITE);
    close_model(&tiny);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_vector_depends_on_no_batch_chunk_or_cache),
        cmocka_unit_test(test_a_shortened_vector_is_scaled_again),
        cmocka_unit_test(test_a_vector_that_is_not_finite_is_an_error),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
