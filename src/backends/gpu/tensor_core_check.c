#include "backends/gpu/tensor_core_check.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/gpu/kernels/arguments.h"
#include "base/error.h"
#include "base/sizes.h"
#include "ops/reference.h"
#include "ops/tensor_core.h"

enum { STEP = KL_LONGEST_STEP, A_ROWS = 16, B_ROWS = 8, SUMS = A_ROWS * B_ROWS };

/* Biased exponents to draw from, and how many values in 16 are zero. */
typedef struct distribution {
    uint32_t least, most, zeros;
} distribution;

static const struct {
    distribution a, b, sums;
} KINDS[] = {
    {{120, 128, 0}, {120, 128, 0}, {120, 132, 1}},  /* ordinary */
    {{100, 140, 4}, {100, 140, 4}, {90, 150, 4}},   /* terms that lose all their bits */
    {{0, 4, 4}, {120, 135, 4}, {0, 8, 8}},          /* subnormal operands */
    {{0, 1, 8}, {240, 250, 4}, {100, 120, 8}},      /* and their zeros, times large values */
    {{0, 127, 15}, {0, 254, 2}, {0, 127, 4}},       /* mostly zeros */
    {{45, 62, 4}, {45, 62, 4}, {0, 1, 12}},         /* subnormal results */
    {{186, 191, 4}, {186, 191, 4}, {250, 254, 4}},  /* overflow */
    {{240, 255, 14}, {100, 127, 4}, {250, 255, 8}}, /* infinity and NaN */
};

typedef struct operands {
    uint16_t *a, *b;
    float *before, *after;
} operands;

/* Gives the bits of an f32. */
static uint32_t draw(distribution from, int32_t tile, int32_t index) {
    const uint64_t random = kl_random_draw(0, tile, index);
    const uint32_t sign = (uint32_t)random & 0x80000000U;
    if ((random >> 32 & 15) < from.zeros) return sign;
    const uint32_t exponent = from.least + (uint32_t)(random >> 40) % (from.most - from.least + 1);
    const uint32_t fraction = random >> 36 & 7 ? (uint32_t)random & 0x7fffffU : 0;
    return sign | exponent << 23 | fraction;
}

static void draw_tile(const operands *all, int32_t tile) {
    const size_t kind = (size_t)tile % KL_COUNT(KINDS);
    int32_t index = 0;
    for (int32_t i = tile * A_ROWS * STEP; i < (tile + 1) * A_ROWS * STEP; i++) {
        all->a[i] = (uint16_t)(draw(KINDS[kind].a, tile, index++) >> 16);
    }
    for (int32_t i = tile * B_ROWS * STEP; i < (tile + 1) * B_ROWS * STEP; i++) {
        all->b[i] = (uint16_t)(draw(KINDS[kind].b, tile, index++) >> 16);
    }
    for (int32_t i = tile * SUMS; i < (tile + 1) * SUMS; i++) {
        all->before[i] = kl_from_bits(draw(KINDS[kind].sums, tile, index++));
    }
}

static keel_status compare(kl_numerics numerics, const operands *all, int32_t tiles,
                           keel_error *error) {
    for (int32_t i = 0; i < tiles * SUMS; i++) {
        float a[STEP], b[STEP];
        for (int32_t k = 0; k < STEP; k++) {
            a[k] = kl_from_bf16(all->a[i / B_ROWS * STEP + k]);
            b[k] = kl_from_bf16(all->b[(i / SUMS * B_ROWS + i % B_ROWS) * STEP + k]);
        }
        const float expected = kl_tensor_core_chain(kl_tensor_core_of(numerics), all->before[i], a,
                                                    b, STEP),
                    got = all->after[i];
        if (kl_bits(got) == kl_bits(expected) || (isnan(got) && isnan(expected))) continue;
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "numerics",
                             "its tensor cores gave %a where `%s` has %a, in check %d", got,
                             kl_numerics_name(numerics), expected, i);
    }
    return KEEL_OK;
}

static void *copy_to_device(kl_gpu *gpu, const void *values, size_t bytes) {
    void *copy = gpu->driver->allocate(gpu, bytes);
    gpu->driver->upload(gpu, copy, values, bytes);
    return copy;
}

static keel_status run(kl_gpu *gpu, kl_kernel_set set, const operands *all, int32_t tiles,
                       keel_error *error) {
    const size_t sum_bytes = (size_t)tiles * SUMS * sizeof(float),
                 row_bytes = (size_t)tiles * STEP * sizeof(uint16_t);
    for (int32_t tile = 0; tile < tiles; tile++) draw_tile(all, tile);
    void *a = copy_to_device(gpu, all->a, A_ROWS * row_bytes),
         *b = copy_to_device(gpu, all->b, B_ROWS * row_bytes);
    const kl_tensor_core_arguments arguments = {a, b, copy_to_device(gpu, all->before, sum_bytes)};
    char module[32], name[32];
    snprintf(module, sizeof module, "%s/tensor_core", kl_kernel_set_name(set));
    snprintf(name, sizeof name, "%s_tensor_core", kl_kernel_set_name(set));
    const kl_gpu_launch launch = {.kernel = gpu->driver->find_kernel(gpu, module, name),
                                  .grid_x = tiles,
                                  .grid_y = 1,
                                  .threads = 32};
    gpu->driver->launch(gpu, &launch, &arguments);
    gpu->driver->download(gpu, all->after, arguments.sums, sum_bytes);
    gpu->driver->wait_for_all(gpu);
    gpu->driver->release(gpu, a);
    gpu->driver->release(gpu, b);
    gpu->driver->release(gpu, arguments.sums);
    KL_TRY(kl_gpu_status(gpu, error));
    return compare(gpu->fastest, all, tiles, error);
}

keel_status kl_check_tensor_cores(kl_gpu *gpu, kl_kernel_set set, int32_t tiles,
                                  keel_error *error) {
    const size_t count = (size_t)tiles;
    const operands all = {calloc(count, sizeof(uint16_t[A_ROWS][STEP])),
                          calloc(count, sizeof(uint16_t[B_ROWS][STEP])),
                          calloc(count, sizeof(float[SUMS])), calloc(count, sizeof(float[SUMS]))};
    const keel_status status = all.a && all.b && all.before && all.after
                                   ? run(gpu, set, &all, tiles, error)
                                   : KL_FAIL_MEMORY(error);
    free(all.a);
    free(all.b);
    free(all.before);
    free(all.after);
    return status;
}
