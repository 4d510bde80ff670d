/* vector.h for 64-bit Arm with dot products. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_VECTOR_NEON_H
#define KEEL_BACKENDS_CPU_KERNELS_VECTOR_NEON_H

#include <arm_neon.h>

typedef float vec __attribute__((vector_size(16)));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

enum { LANES = 4, REGISTERS = 32, TILE_HEIGHT = 8, DOT_IS_SIGNED = true };
#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define HAS_DOT 1
#define VECTOR_REGISTER "w"

SPECIALIZED vec v_splat(float value) {
    return vdupq_n_f32(value);
}

SPECIALIZED vec v_load(const void *from) {
    return vreinterpretq_f32_u8(vld1q_u8(from));
}

SPECIALIZED void v_store(float *to, vec value) {
    vst1q_f32(to, value);
}

SPECIALIZED vec v_load_some(const float *from, int32_t count) {
    return (vec){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

SPECIALIZED void v_store_some(float *to, vec value, int32_t count) {
    to[0] = value[0];
    if (count > 1) to[1] = value[1];
    if (count > 2) to[2] = value[2];
}

SPECIALIZED vec v_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

SPECIALIZED void v_store_f16(void *to, vec value) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(value)));
}

SPECIALIZED void v_store_bytes(int8_t *to, vec value) {
    const int16x4_t halves = vmovn_s32(vcvtq_s32_f32(value));
    const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

SPECIALIZED vec v_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

/* Arm's own maximum and minimum treat NaN in other ways. */
SPECIALIZED vec v_max(vec a, vec b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

SPECIALIZED vec v_min(vec a, vec b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

SPECIALIZED vec v_first(vec value, int32_t count, float rest) {
    return vbslq_f32(vcltq_s32((int32x4_t){0, 1, 2, 3}, vdupq_n_s32(count)), value, v_splat(rest));
}

SPECIALIZED vec v_where_at_least(vec value, float floor) {
    return vbslq_f32(vcgeq_f32(value, v_splat(floor)), value, v_splat(0));
}

SPECIALIZED uint32_t v_lanes_at_least(vec value, float floor) {
    return vaddvq_u32(vcgeq_f32(value, v_splat(floor)) & (uint32x4_t){1, 2, 4, 8});
}

SPECIALIZED float v_sum(vec value) {
    return (value[0] + value[2]) + (value[1] + value[3]);
}

SPECIALIZED float v_largest(vec value) {
    const vec two = v_max(value, vextq_f32(value, value, 2));
    return two[0] > two[1] ? two[0] : two[1];
}

SPECIALIZED vec_bits v_look_up(const uint8_t *table, vec_bits codes) {
    return (vec_bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

SPECIALIZED vec_bits v_dot(vec_bits sum, vec_bits levels, vec_bits inputs) {
    return (vec_bits)vdotq_s32((int32x4_t)sum, (int8x16_t)levels, (int8x16_t)inputs);
}

SPECIALIZED void sum_eight_groups(float *sums, const float *values) {
    for (int i = 0; i < 8; i++, values += KL_SQUARES_GROUP) {
        const vec a = v_load(values), b = v_load(values + 4);
        const vec c = v_load(values + 8), d = v_load(values + 12);
        const vec four = vpaddq_f32(a * a + c * c, b * b + d * d);
        sums[i] = (four[0] + four[1]) + (four[2] + four[3]);
    }
}

/* Reads eight halves at `offset` bytes into each row. Three perfect shuffles transpose them. */
SPECIALIZED void transpose_halves(unsigned char *out, size_t out_stride,
                                  const unsigned char *const *rows, size_t offset) {
    uint16x8_t lines[4][8];
    UNROLL
    for (int i = 0; i < 8; i++) lines[0][i] = vreinterpretq_u16_u8(vld1q_u8(rows[i] + offset));
    UNROLL
    for (int pass = 0; pass < 3; pass++) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            lines[pass + 1][2 * i] = vzip1q_u16(lines[pass][i], lines[pass][i + 4]);
            lines[pass + 1][2 * i + 1] = vzip2q_u16(lines[pass][i], lines[pass][i + 4]);
        }
    }
    UNROLL
    for (size_t i = 0; i < 8; i++)
        vst1q_u8(out + i * out_stride, vreinterpretq_u8_u16(lines[3][i]));
}

#endif
