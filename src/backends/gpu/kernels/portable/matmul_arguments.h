/* What the host and the `portable` matmul kernels agree on, beyond arguments.h.
 *
 * Quantized weights lie in strips of 16 rows, in the same bytes that the file needs for them. A
 * strip is a tile for each run of 128 inputs, and then the units:
 *
 *   codes   [code_bits][16 rows][16 bytes]
 *   scales  [16 rows][field_bytes]: the run's scale codes from the lowest bit up, or for a type
 *           without such codes its F16 scales
 *   mins    the same, if the type has them
 *   units   [blocks][scale_unit, and min_unit if it has one][16 rows], if it has scale codes
 *
 * A row's codes are one or two planes, each of 1, 2, 4 or 8 bits, the low bits first. A plane's
 * word serves 32 / bits codes: its byte b holds those whose index is b modulo 4, from the lowest
 * bits up. So a shift and a mask give four neighbouring codes. */
#ifndef KEEL_KERNELS_MATMUL_ARGUMENTS_H
#define KEEL_KERNELS_MATMUL_ARGUMENTS_H

#include "backends/gpu/kernels/arguments.h"

enum {
    KL_GPU_THIN_ROWS = 8,   /* rows of a block of the matmul for few rows */
    KL_GPU_BROAD_ROWS = 64, /* and of the one for many, which takes KL_GPU_PADDING outputs */
    KL_GPU_MATMUL_THREADS = 256,
    KL_GPU_SMALL_OUTPUTS = 8, /* of a block of the matmul for a small matrix, which has one row */
    KL_GPU_SMALL_RUNS = 16,   /* the most that it takes */
    KL_GPU_SMALL_THREADS = KL_GPU_SMALL_OUTPUTS * KL_GPU_SMALL_RUNS,
    KL_GPU_RUN_BLOCKS = KL_MATMUL_RUN / KL_INPUT_BLOCK,
    KL_GPU_BLOCK_RUNS = KL_MAX_BLOCK / KL_MATMUL_RUN,
    KL_GPU_QUANTIZE_RUNS = 4 /* of a block of the kernel that quantizes inputs, a warp for each */
};

/* The bits of the low plane of a code. */
KL_INLINE int32_t kl_low_plane(int32_t code_bits) {
    return code_bits >= 8 ? 8 : code_bits >= 4 ? 4 : 2;
}

typedef struct kl_packed_form {
    kl_quantization type;
    int32_t field_bits, field_bytes; /* of one scale, and of a row's in one run */
    int32_t tile_bytes, units_offset, strip_bytes;
} kl_packed_form;

/* A type without scale codes must have blocks of KL_INPUT_BLOCK, and any other of KL_MAX_BLOCK. */
KL_INLINE kl_packed_form kl_packed_form_of(kl_quantization type, int32_t runs) {
    const int32_t fields = KL_GPU_STRIP * (1 + type.has_min);
    kl_packed_form form;
    form.type = type;
    form.field_bits = type.scale_bits ? type.scale_bits : 16;
    form.field_bytes = KL_MATMUL_RUN / type.group * form.field_bits / 8;
    form.tile_bytes = KL_GPU_STRIP * KL_MATMUL_RUN / 8 * type.code_bits + fields * form.field_bytes;
    form.units_offset = runs * form.tile_bytes;
    form.strip_bytes = form.units_offset;
    if (type.scale_bits) form.strip_bytes += runs / KL_GPU_BLOCK_RUNS * fields * 2;
    return form;
}

/* One run of a row of inputs, ready for quantized weights of any type. */
typedef struct __attribute__((aligned(16))) kl_input_run {
    uint32_t levels[KL_MATMUL_RUN / 4]; /* signed bytes */
    float steps[KL_GPU_RUN_BLOCKS];
    /* The step times the sum of the levels, for each block and for each half of one. */
    float sums[KL_GPU_RUN_BLOCKS], half_sums[2 * KL_GPU_RUN_BLOCKS];
} kl_input_run;

/* Also finishes the norm, if there is one. */
typedef struct kl_quantize_arguments {
    const float *in;
    kl_input_run *out; /* [rows][runs] */
    kl_gpu_norm norm;
    float *inverse_rms;
    int32_t in_stride, runs;
} kl_quantize_arguments;

typedef struct kl_portable_matmul_arguments {
    const void *weights;
    const void *in;                  /* f32, or kl_input_run for quantized weights */
    const float *inverse_rms, *bias; /* either may be NULL */
    float *out;
    int32_t in_stride, out_stride; /* in floats, or in runs */
    int32_t runs, rows, adds_to_output;
    int32_t runs_at_once; /* in a block of the matmul for few rows, which has 16 threads for each */
    int32_t dtype;
    kl_packed_form form;             /* of quantized weights */
    const kl_gpu_expert_tile *tiles; /* one for each row of the grid; NULL without experts */
    size_t expert_bytes;
} kl_portable_matmul_arguments;

/* Also stages its input and finishes the norm. */
typedef struct kl_small_matmul_arguments {
    kl_portable_matmul_arguments matmul;
    kl_gpu_buffer in;
    kl_gpu_result staged;
    kl_gpu_norm norm;
    float *inverse_rms;
} kl_small_matmul_arguments;

#endif
