/* The input is a GGUF file. Its tokenizer and its model are opened apart, as either may be whole
 * where the other is not. */
#include "exercise.h"
#include "fuzz.h"
#include "support/tiny_gguf.h"

#define FILE_NAME "model.gguf"

enum { KEY_COUNT_AT = 16, KEYS_AT = 24, ALIGNMENT = 32 };
enum { UINT32 = 4, FLOAT32 = 6, BOOL = 7, STRING = 8, ARRAY = 9 };

static void put(kl_buffer *out, uint64_t value, size_t size) {
    kl_buffer_append(out, &value, size);
}

static uint32_t type_of(const json_t *value) {
    if (json_is_number(value)) return json_is_real(value) ? FLOAT32 : UINT32;
    return json_is_array(value) ? ARRAY : json_is_string(value) ? STRING : BOOL;
}

static void put_string(kl_buffer *out, const char *text) {
    put(out, strlen(text), sizeof(uint64_t));
    kl_buffer_append(out, text, strlen(text));
}

static void put_value(kl_buffer *out, const json_t *value) {
    const float real = (float)json_real_value(value);
    switch (type_of(value)) {
    case UINT32: put(out, (uint64_t)json_integer_value(value), sizeof(uint32_t)); break;
    case FLOAT32: kl_buffer_append(out, &real, sizeof real); break;
    case BOOL: put(out, json_is_true(value), 1); break;
    case STRING: put_string(out, json_string_value(value)); break;
    default:
        put(out, type_of(json_array_get(value, 0)), sizeof(uint32_t));
        put(out, json_array_size(value), sizeof(uint64_t));
        for (size_t i = 0; i < json_array_size(value); i++)
            put_value(out, json_array_get(value, i));
    }
}

/* Seeds a model with more keys before its own. The name of a last one keeps its data aligned. */
static void seed(const tiny_model *shape, json_t *keys) {
    static const char filler[ALIGNMENT + 1] = "................................";
    const kl_path path = fuzz_path(FILE_NAME);
    tiny_gguf_write(shape, path.text);
    kl_buffer plain = fuzz_read(path.text), out = {0};
    plain.data[KEY_COUNT_AT] =
        (char)((size_t)plain.data[KEY_COUNT_AT] + json_object_size(keys) + 1);
    kl_buffer_append(&out, plain.data, KEYS_AT);
    const char *key;
    json_t *value;
    json_object_foreach(keys, key, value) {
        put_string(&out, key);
        put(&out, type_of(value), sizeof(uint32_t));
        put_value(&out, value);
    }
    const size_t added = out.length - KEYS_AT + sizeof(uint64_t) + sizeof(uint32_t) + 1;
    put_string(&out, filler + added % ALIGNMENT);
    put(&out, BOOL, sizeof(uint32_t) + 1);
    kl_buffer_append(&out, plain.data + KEYS_AT, plain.length - KEYS_AT);
    fuzz_seed(out.data, out.length);
    free(plain.data);
    free(out.data);
}

void fuzz_set_up(void) {
    json_t *keys = json_load_file(TESTS "/fuzz/seeds/gguf-keys.json", 0, NULL);
    for (size_t i = 0; i < SEED_MODELS; i++) {
        tiny_model shape = seed_model(i);
        shape.dtype = TINY_EVERY_TYPE;
        if (i % 7 == 2 && i > 7) shape.hidden = 256; /* wide enough for every quantized type */
        if (i % 7 == 0) shape.hidden = 32;
        seed(&shape, json_array_get(keys, i));
    }
    json_decref(keys);
}

void fuzz_one(const char *data, size_t size) {
    const kl_path path = fuzz_write(FILE_NAME, data, size);
    keel_error error;
    keel_tokenizer *tokenizer;
    if (fuzz_succeeded(keel_tokenizer_open(path.text, &tokenizer, &error), &error)) {
        exercise_tokenizer(tokenizer, "ab a", strlen("ab a"));
        exercise_template(path.text, tokenizer);
        keel_tokenizer_close(tokenizer);
    }
    exercise_model(path.text);
}
