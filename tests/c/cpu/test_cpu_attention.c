/* Attention against the reference, over shuffled pages whose unwritten slots hold NaN. */
#include <stdlib.h>

#include "cpu/each_isa.h"

enum { MOST_QUERIES = 40 };

typedef struct trial {
    int32_t head_size, page_size;
    int32_t length;         /* of the last query */
    int32_t queries, group; /* each `group` of queries sees one key more than the last */
    value_kind kind;
    float sharpness; /* scales the queries */
} trial;

/* One sequence, cached in the kernels' order and in the reference's. */
typedef struct caches {
    kl_head_cache tuned, reference;
} caches;

static kl_head_cache empty_cache(const trial *shape, const int32_t *pages, int32_t page_count) {
    const size_t part = (size_t)shape->page_size * (size_t)shape->head_size;
    const size_t length = 2 * part * (size_t)page_count + KL_CACHE_OVERREAD;
    uint16_t *data = memset(test_allocate(length, sizeof *data), 0xff, length * sizeof *data);
    return (kl_head_cache){data, data + part, pages, shape->page_size, 2 * part};
}

static caches fill_caches(const kl_cpu_kernels *kernels, uint64_t *seed, const trial *shape,
                          kl_numerics numerics) {
    const int32_t page_count = KL_CEIL_DIV(shape->length, shape->page_size),
                  size = shape->head_size;
    int32_t *pages = test_allocate((size_t)page_count, sizeof *pages);
    for (int32_t i = 0; i < page_count; i++) {
        const int32_t other = test_random_between(seed, 0, i);
        pages[i] = pages[other];
        pages[other] = i;
    }
    const caches both = {empty_cache(shape, pages, page_count),
                         empty_cache(shape, pages, page_count)};
    float *keys = random_floats(seed, shape->length * size, shape->kind);
    float *values = random_floats(seed, shape->length * size, shape->kind);
    /* Only the last queries may see this. */
    if (shape->kind == EXTREME) values[shape->length * size - 1] = NAN;
    for (int32_t position = 0; position < shape->length; position++) {
        const size_t page = (size_t)pages[position / shape->page_size] * both.tuned.page_stride;
        const int32_t slot = position % shape->page_size;
        const float *key = keys + position * size, *value = values + position * size;
        kernels->profiles[numerics].to_cache((uint16_t *)both.tuned.keys + page + slot,
                                             (size_t)shape->page_size, key, size);
        kernels->profiles[numerics].to_cache((uint16_t *)both.tuned.values + page + slot * size, 1,
                                             value, size);
        for (int32_t d = 0; d < size; d++) {
            const size_t at = page + (size_t)(slot * size + d);
            ((uint16_t *)both.reference.keys)[at] = kl_reference_to_cache(key[d], numerics);
            ((uint16_t *)both.reference.values)[at] = kl_reference_to_cache(value[d], numerics);
        }
    }
    free(keys), free(values);
    return both;
}

static void check_in_profile(const kl_cpu_kernels *kernels, uint64_t *seed, trial shape,
                             kl_numerics numerics) {
    static kl_query queries[MOST_QUERIES];
    static kl_weighted_sum parts[MOST_QUERIES], totals[MOST_QUERIES];
    const int32_t size = shape.head_size, count = shape.queries;
    const kl_attention_shape heads = {.head_size = size, .score_scale = kl_score_scale(size)};
    const caches both = fill_caches(kernels, seed, &shape, numerics);
    float *elements = random_floats(seed, count * size, shape.kind);
    for (int32_t q = 0; q < count; q++) {
        for (int32_t d = 0; d < size; d++)
            queries[q].values[d] = elements[q * size + d] * shape.sharpness;
        queries[q].length = KL_MAX(1, shape.length - (count - 1 - q) / shape.group);
        totals[q] = (kl_weighted_sum){.exponent = KL_NO_SCORE};
    }
    for (int32_t start = 0, first = 0; start < shape.length; start += KL_SPLIT_KEYS) {
        while (queries[first].length <= start) first++;
        kernels->profiles[numerics].attend_split(parts + first, queries + first, count - first,
                                                 &both.tuned, start, &heads);
        for (int32_t q = first; q < count; q++) kernels->fold_split(&totals[q], &parts[q], size);
    }
    for (int32_t q = 0; q < count; q++) {
        float expected[KL_MAX_HEAD_SIZE];
        kl_reference_attend(expected, queries[q].values, &both.reference, queries[q].length, &heads,
                            numerics);
        for (int32_t d = 0; d < size; d++) totals[q].values[d] *= 1.0F / totals[q].weight;
        if (shape.kind == EXTREME) {
            assert_same_or_both_nan(totals[q].values, expected, size);
        } else {
            assert_same_floats(totals[q].values, expected, (size_t)size);
        }
    }
    free(elements);
    free((void *)both.tuned.pages), free((void *)both.tuned.keys),
        free((void *)both.reference.keys);
}

/* The replays have fewer paths and a slower reference, so they get a sample of the trials. */
static void check_attention(const kl_cpu_kernels *kernels, uint64_t *seed, trial shape) {
    check_in_profile(kernels, seed, shape, KL_PORTABLE);
    if (test_random(seed) % 8) return;
    check_in_profile(kernels, seed, shape, KL_HOPPER);
    check_in_profile(kernels, seed, shape, KL_AMPERE);
}

static void every_length(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 1;
    for (int32_t length = 1; length <= 2 * KL_SPLIT_KEYS + 2; length++) {
        check_attention(kernels, &seed, (trial){18, 16, length, 2, 2, ORDINARY, 1});
    }
}

static void every_head_size(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 2;
    for (int32_t size = 2; size <= KL_MAX_HEAD_SIZE; size += 2) {
        check_attention(kernels, &seed, (trial){size, 16, 19, 1, 1, ORDINARY, 1});
        check_attention(kernels, &seed, (trial){size, 3, 10, kernels->tile_height, 2, ORDINARY, 1});
    }
}

static void every_page_size(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const int32_t LARGE[] = {63, 64, 65, 127, 128, 129, 200, 1024};
    uint64_t seed = 3;
    for (int32_t i = 1; i < 34 + (int32_t)KL_COUNT(LARGE); i++) {
        const int32_t page_size = i < 34 ? i : LARGE[i - 34];
        check_attention(kernels, &seed, (trial){2, page_size, 300, 1, 1, ORDINARY, 1});
        check_attention(kernels, &seed, (trial){10, page_size, 259, 6, 1, ORDINARY, 1});
    }
}

static void every_number_of_queries_across_a_split(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 4;
    for (int32_t queries = 1; queries <= 2 * kernels->tile_height + 1; queries++) {
        for (int32_t group = 1; group <= 7; group += 3) {
            check_attention(kernels, &seed,
                            (trial){66, 16, KL_SPLIT_KEYS + 2, queries, group, ORDINARY, 1});
        }
    }
}

static void unusual_values_and_distant_scores(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const float SHARPNESSES[] = {0, 1, 40, 3000, 1e30F};
    uint64_t seed = 5;
    for (int32_t round = 0; round < 12; round++) {
        for (size_t i = 0; i < KL_COUNT(SHARPNESSES); i++) {
            const int32_t length = test_random_between(&seed, 1, 400);
            const int32_t page_size = test_random_between(&seed, 1, 20);
            const float sharpness = SHARPNESSES[i];
            check_attention(kernels, &seed,
                            (trial){8, page_size, length, 7, 2, EXTREME, sharpness});
            if (sharpness > 1e6F) continue;
            check_attention(kernels, &seed,
                            (trial){8, page_size, length, 3, 1, ORDINARY, sharpness});
            check_attention(kernels, &seed, (trial){8, page_size, length, 3, 1, TINY, sharpness});
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length),
        cmocka_unit_test(every_head_size),
        cmocka_unit_test(every_page_size),
        cmocka_unit_test(every_number_of_queries_across_a_split),
        cmocka_unit_test(unusual_values_and_distant_scores),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
