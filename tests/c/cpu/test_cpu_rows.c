/* The kernels that work along one row, against the reference. */
#include <stdlib.h>

#include "cpu/each_isa.h"

static float *copy_of(const float *values, int32_t count) {
    return memcpy(test_allocate((size_t)count, sizeof *values), values,
                  (size_t)count * sizeof *values);
}

static void swiglu_of_every_length(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 1;
    for (int32_t count = 1; count <= 200; count++) {
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            float *gate = random_floats(&seed, count, kind),
                  *up = random_floats(&seed, count, kind);
            for (int32_t i = 0; i < count; i += 3) gate[i] *= 60;
            float *expected = copy_of(gate, count);
            kl_reference_swiglu(expected, gate, up, count);
            kernels->swiglu(gate, gate, up, count);
            assert_same_or_both_nan(gate, expected, count);
            free(gate), free(up), free(expected);
        }
    }
}

static void head_norm_of_every_size(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 2;
    for (int32_t size = 2; size <= KL_MAX_HEAD_SIZE; size += 2) {
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            float *gain = random_floats(&seed, size, ORDINARY);
            float *actual = random_floats(&seed, size, kind), *expected = copy_of(actual, size);
            const kl_op op = {.gain = gain, .epsilon = size % 4 ? 1e-6F : 0};
            kernels->head_norm(actual, &op, size);
            kl_reference_head_norm(expected, &op, size);
            assert_same_or_both_nan(actual, expected, size);
            free(gain), free(actual), free(expected);
        }
    }
}

static void rotation_of_every_width(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 3;
    for (int32_t width = 2; width <= KL_MAX_HEAD_SIZE; width += 2) {
        kl_rotary rotary = {.width = width, .amplitude = width % 4 ? 1.0F : 1.1386F};
        for (int32_t i = 0; i < width / 2; i++) {
            rotary.frequencies[i] = powf(1e6F, -2.0F * (float)i / (float)width);
        }
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            const int32_t size = width + test_random_between(&seed, 0, 2);
            const int32_t position = test_random_between(&seed, 0, KL_MAX_POSITIONS) >> width % 24;
            float *actual = random_floats(&seed, size, kind), *expected = copy_of(actual, size);
            kl_turns turns;
            memset(&turns, 0xff, sizeof turns);
            kernels->find_turns(&turns, &rotary, position);
            kernels->rotate(actual, &turns, width / 2);
            kl_reference_rotate(expected, &rotary, position);
            assert_same_or_both_nan(actual, expected, size);
            free(actual), free(expected);
        }
    }
}

/* Every exponent and leading mantissa, with the 13 bits that go at and around each tie. */
static void caching_rounds_and_saturates(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const uint32_t DROPPED[] = {0, 1, 0xfff, 0x1000, 0x1001, 0x1fff};
    enum { COUNT = KL_MAX_HEAD_SIZE };
    for (uint32_t kept = 0; kept < 1U << 19; kept += COUNT) {
        for (size_t low = 0; low < KL_COUNT(DROPPED); low++) {
            float values[COUNT], actual[COUNT], expected[COUNT];
            uint16_t halves[COUNT];
            for (uint32_t i = 0; i < COUNT; i++)
                values[i] = kl_from_bits((kept + i) << 13 | DROPPED[low]);
            kernels->profiles[KL_PORTABLE].to_cache(halves, 1, values, COUNT);
            for (size_t i = 0; i < COUNT; i++) {
                actual[i] = kl_from_f16(halves[i]);
                expected[i] = kl_from_f16(kl_reference_to_cache(values[i], KL_PORTABLE));
            }
            assert_same_or_both_nan(actual, expected, COUNT);
        }
    }
}

static void caching_writes_only_its_own_slots(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 4;
    for (int32_t count = 2; count <= 34; count += 2) {
        for (size_t stride = 1; stride <= 3; stride++) {
            uint16_t actual[128], expected[128];
            memset(actual, 0xff, sizeof actual);
            memset(expected, 0xff, sizeof expected);
            float *values = random_floats(&seed, count, ORDINARY);
            kernels->profiles[KL_PORTABLE].to_cache(actual, stride, values, count);
            for (size_t i = 0; i < (size_t)count; i++) {
                expected[i * stride] = kl_reference_to_cache(values[i], KL_PORTABLE);
            }
            assert_memory_equal(actual, expected, sizeof actual);
            free(values);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(swiglu_of_every_length),
        cmocka_unit_test(head_norm_of_every_size),
        cmocka_unit_test(rotation_of_every_width),
        cmocka_unit_test(caching_rounds_and_saturates),
        cmocka_unit_test(caching_writes_only_its_own_slots),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
