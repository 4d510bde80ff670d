#include "cpu/each_isa.h"

#include <float.h>
#include <stdlib.h>

int run_on_each_isa(const struct CMUnitTest *tests, size_t count) {
    struct CMUnitTest *group = test_allocate(count, sizeof *group);
    bool ran = false, failed = false;
    for (const kl_cpu_isa *isa = kl_cpu_isas + 1; isa < kl_cpu_isas + KL_CPU_ISA_COUNT; isa++) {
        for (size_t i = 0; i < count; i++) {
            group[i] = tests[i];
            group[i].initial_state = (void *)isa;
        }
        print_message("%s\n", isa->name);
        failed |= _cmocka_run_group_tests(isa->name, group, count, NULL, NULL) != 0;
        ran |= isa->is_available();
    }
    free(group);
    return ran ? failed : TEST_SKIPPED;
}

const kl_cpu_isa *isa_of(void **state) {
    const kl_cpu_isa *isa = *state;
    if (!isa->is_available()) skip();
    return isa;
}

void expect_same_or_both_nan(const float *actual, const float *expected, size_t count,
                             const char *file, int line) {
    for (size_t i = 0; i < count; i++) {
        if (isnan(expected[i]) ? isnan(actual[i]) : kl_bits(actual[i]) == kl_bits(expected[i])) {
            continue;
        }
        print_error("element %zu of %zu is %a, expected %a\n", i, count, actual[i], expected[i]);
        _fail(file, line);
    }
}

float *random_floats(uint64_t *seed, int32_t count, value_kind kind) {
    static const float EXTREMES[] = {INFINITY, -INFINITY, NAN,   FLT_MAX,  -FLT_MAX, FLT_TRUE_MIN,
                                     -0.0F,    0.0F,      65520, -65519.F, 200,      -200};
    static const float TINY_SCALES[] = {0x1p-20F, 0x1p-70F, 0x1p-130F};
    const float scale = kind == TINY ? TINY_SCALES[test_random(seed) % KL_COUNT(TINY_SCALES)] : 1;
    float *values = test_allocate((size_t)count, sizeof *values);
    for (int32_t i = 0; i < count; i++) values[i] = test_random_uniform(seed) * scale;
    /* So few that most results stay finite, and a stray one shows. */
    for (int32_t left = kind == EXTREME ? test_random_between(seed, 0, 3) : 0; left; left--) {
        values[test_random_between(seed, 0, count - 1)] =
            EXTREMES[test_random(seed) % KL_COUNT(EXTREMES)];
    }
    return values;
}
