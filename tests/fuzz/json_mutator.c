#include "json_mutator.h"

#include "fuzz.h"
#include "support/testing.h"

enum { MAX_WORDS = 4096, MAX_STRING = 512 };

static const char *words[MAX_WORDS] = {""};
static size_t word_count = 1;

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

void json_mutator_load_words(const char *path) {
    static kl_buffer dictionary;
    dictionary = fuzz_read(path);
    for (char *rest = dictionary.data, *word; (word = strsep(&rest, "\"\n"));) {
        if (*word && word_count < MAX_WORDS) words[word_count++] = word;
    }
}

static size_t below(uint64_t *random, size_t count) {
    return test_random(random) % count;
}

static const char *any_word(uint64_t *random) {
    return words[below(random, word_count)];
}

static json_t *any_value(uint64_t *random) {
    static const json_int_t integers[] = {
        0,     1,       2,         3,         -1,        32,        255,       4097,
        65536, 1 << 24, INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 53, INT64_MAX, INT64_MIN};
    static const double reals[] = {0.0, -0.0, 0.5, 1.0, -2.5, 1e-45, 1e-320, 1e19, 1e39, -1e308};
    switch (below(random, 10)) {
    case 0: return json_null();
    case 1: return json_boolean(below(random, 2));
    case 2: return json_integer((json_int_t)below(random, 300));
    case 3:
    case 4: return json_integer(integers[below(random, KL_COUNT(integers))]);
    case 5: return json_real(reals[below(random, KL_COUNT(reals))]);
    case 6: return json_array();
    case 7: return json_object();
    default: return json_string(any_word(random));
    }
}

/* A value and where it is. */
typedef struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

static place child_of(json_t *parent, size_t index) {
    if (json_is_array(parent)) return (place){parent, json_array_get(parent, index), NULL, index};
    void *member = json_object_iter(parent);
    for (size_t i = 0; i < index; i++) member = json_object_iter_next(parent, member);
    return (place){parent, json_object_iter_value(member), json_object_iter_key(member), index};
}

/* Walks down from the root, so that one long list, such as a vocabulary, does not get most of the
 * changes. The root itself has no parent. */
static place any_place(json_t *root, uint64_t *random) {
    place at = {.value = root};
    for (;;) {
        const size_t children = json_array_size(at.value) + json_object_size(at.value);
        if (!children || below(random, 5) == 0) return at;
        at = child_of(at.value, below(random, children));
    }
}

static void replace(place at, json_t *value) {
    if (at.key) {
        json_object_set_new(at.parent, at.key, value);
    } else {
        json_array_set_new(at.parent, at.index, value);
    }
}

/* Puts a copy of what is at `from`, or with no such thing a new value, into or in place of `at`. */
static void graft(place at, const place *from, uint64_t *random) {
    json_t *value = from ? json_deep_copy(from->value) : any_value(random);
    if (json_is_object(at.value) && below(random, 4)) {
        const bool keeps_key = from && from->key && below(random, 4);
        json_object_set_new(at.value, keeps_key ? from->key : any_word(random), value);
    } else if (json_is_array(at.value) && below(random, 4)) {
        json_array_insert_new(at.value, below(random, json_array_size(at.value) + 1), value);
    } else {
        replace(at, value);
    }
}

static json_t *nudged(const json_t *value, uint64_t *random) {
    if (json_is_integer(value)) {
        const uint64_t old = (uint64_t)json_integer_value(value);
        const uint64_t near[] = {old + 1, old - 1, old * 2, old / 2};
        return json_integer((json_int_t)near[below(random, KL_COUNT(near))]);
    }
    if (!json_is_string(value) || json_string_length(value) > MAX_STRING) return any_value(random);
    uint8_t text[MAX_STRING];
    memcpy(text, json_string_value(value), json_string_length(value));
    const size_t length = LLVMFuzzerMutate(text, json_string_length(value), sizeof text);
    return json_stringn((const char *)text, length);
}

static void mutate(json_t *root, uint64_t *random) {
    const place at = any_place(root, random), other = any_place(root, random);
    switch (below(random, 8)) {
    case 0:
        if (at.key) json_object_del(at.parent, at.key);
        if (!at.key) json_array_remove(at.parent, at.index);
        break;
    case 1: graft(at, &other, random); break;
    case 2:
    case 3: graft(at, NULL, random); break;
    case 4: replace(at, json_pack("{sO}", any_word(random), at.value)); break;
    default: replace(at, nudged(at.value, random));
    }
}

static json_t *parse(const uint8_t *data, size_t size) {
    return json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
}

/* Gives the size, or 0 if it does not fit. Takes the reference. */
static size_t print(json_t *root, uint8_t *data, size_t capacity) {
    size_t size = json_dumpb(root, NULL, 0, JSON_COMPACT);
    size = size <= capacity ? json_dumpb(root, (char *)data, capacity, JSON_COMPACT) : 0;
    json_decref(root);
    return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    uint64_t random = seed;
    json_t *root = below(&random, 8) ? parse(data, size) : NULL;
    if (!root) return LLVMFuzzerMutate(data, size, capacity);
    mutate(root, &random);
    return print(root, data, capacity);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t capacity, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t capacity, unsigned seed) {
    uint64_t random = seed;
    json_t *root = parse(first, first_size), *donor = parse(second, second_size);
    if (root && donor) {
        const place from = any_place(donor, &random);
        graft(any_place(root, &random), &from, &random);
        json_decref(donor);
        return print(root, out, capacity);
    }
    json_decref(root);
    json_decref(donor);
    const size_t head = below(&random, KL_MIN(first_size, capacity) + 1);
    const size_t tail = below(&random, KL_MIN(second_size, capacity - head) + 1);
    memcpy(out, first, head);
    memcpy(out + head, second + second_size - tail, tail);
    return head + tail;
}
