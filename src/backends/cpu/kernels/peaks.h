/* Loops that do only what limits the kernels, to time the machine with. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_PEAKS_H
#define KEEL_BACKENDS_CPU_KERNELS_PEAKS_H

#include "backends/cpu/kernels/integer_products.h"

enum { PEAK_CHAINS = 12, PEAK_TURNS = 1 << 14 };

/* Makes the compiler compute `value` here, and forget what it is. */
#define KEEP(value) __asm__ volatile("" : "+" VECTOR_REGISTER(value))

static inline void read_through(const unsigned char *data, size_t bytes) {
    enum { STREAMS = 4, AHEAD = 1024 };
    const size_t length = bytes / STREAMS / KL_CACHE_LINE * KL_CACHE_LINE;
    for (size_t offset = 0; offset < length; offset += KL_CACHE_LINE) {
        UNROLL
        for (size_t i = 0; i < STREAMS; i++) {
            PREFETCH_NEAR(data, i * length + offset + AHEAD);
            vec line = v_load(data + i * length + offset);
            KEEP(line);
        }
    }
}

static inline int64_t rehearse_floats(kl_dtype dtype) {
    (void)dtype;
    vec sums[PEAK_CHAINS] = {0}, factor = v_splat(1);
    KEEP(factor);
    for (int32_t turn = 0; turn < PEAK_TURNS; turn++) {
        UNROLL
        for (int32_t i = 0; i < PEAK_CHAINS; i++) {
            sums[i] = v_fma(factor, factor, sums[i]);
            KEEP(sums[i]);
        }
    }
    return (int64_t)PEAK_TURNS * PEAK_CHAINS * LANES;
}

SPECIALIZED int64_t rehearse_form(kl_quantization form) {
    vec_bits sums[PEAK_CHAINS] = {0}, factor = {0};
    for (int32_t turn = 0; turn < PEAK_TURNS; turn++) {
        UNROLL
        for (int32_t i = 0; i < PEAK_CHAINS; i++) {
            KEEP(factor);
            sums[i] = add_products(sums[i], factor, factor, form);
            KEEP(sums[i]);
        }
    }
    return (int64_t)PEAK_TURNS * PEAK_CHAINS * LANES * QUAD / part_count(form);
}

static inline int64_t rehearse_quantized(kl_dtype dtype) {
    return by_halves(*kl_dtype_quantization(dtype))
               ? rehearse_form((kl_quantization){.code_bits = 8})
               : rehearse_form((kl_quantization){.code_bits = 4});
}

#endif
