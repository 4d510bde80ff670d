/* The kernels that work along one row. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_ROWS_H
#define KEEL_BACKENDS_CPU_KERNELS_ROWS_H

#include "backends/cpu/kernels/squares.h"

SPECIALIZED vec v_sigmoid(vec x) {
    return 1.0F / (1.0F + v_exp2(v_at_most(v_at_least(x * -KL_LOG2_E, -125.0F), 125.0F)));
}

static void swiglu(float *out, const float *gates, const float *ups, int32_t count) {
    for (int32_t i = 0; i < count; i += LANES) {
        const vec gate = v_load_up_to(gates + i, count - i), up = v_load_up_to(ups + i, count - i);
        v_store_up_to(out + i, gate * v_sigmoid(gate) * up, count - i);
    }
}

static void split_gate(float *queries, float *gates, const float *in,
                       const kl_attention_shape *shape) {
    const int32_t size = shape->head_size;
    for (int32_t head = 0; head < shape->heads; head++, in += 2 * size) {
        for (int32_t i = 0, at = head * size; i < size; i += LANES) {
            v_store_up_to(queries + at + i, v_load_up_to(in + i, size - i), size - i);
            v_store_up_to(gates + at + i, v_load_up_to(in + size + i, size - i), size - i);
        }
    }
}

static void apply_gate(float *out, const float *in, const float *gates, int32_t count) {
    for (int32_t i = 0; i < count; i += LANES) {
        const vec opening = v_sigmoid(v_load_up_to(gates + i, count - i));
        v_store_up_to(out + i, v_load_up_to(in + i, count - i) * opening, count - i);
    }
}

static void head_norm(float *head, const kl_op *op, int32_t size) {
    const float inverse_rms = kl_inverse_rms(sum_of_squares(head, size), size, op->epsilon);
    for (int32_t i = 0; i < size; i += LANES) {
        const vec normed = v_load_up_to(head + i, size - i) * inverse_rms;
        v_store_up_to(head + i, normed * v_load_up_to(op->gain + i, size - i), size - i);
    }
}

static void find_turns(kl_turns *turns, const kl_rotary *rotary, int32_t position) {
    for (int32_t i = 0; i < rotary->width / 2; i++) {
        const kl_turn turn = kl_rotary_turn(position, rotary->frequencies[i], rotary->amplitude);
        turns->cosines[i] = turn.cosine;
        turns->sines[i] = turn.sine;
    }
}

static void rotate(float *head, const kl_turns *turns, int32_t pairs) {
    for (int32_t i = 0; i < pairs; i += LANES) {
        const int32_t left = pairs - i;
        const vec a = v_load_up_to(head + i, left), b = v_load_up_to(head + pairs + i, left);
        const vec cosine = v_load_up_to(turns->cosines + i, left);
        const vec sine = v_load_up_to(turns->sines + i, left);
        v_store_up_to(head + i, v_fma(a, cosine, -(b * sine)), left);
        v_store_up_to(head + pairs + i, v_fma(b, cosine, a * sine), left);
    }
}

static void to_cache(uint16_t *out, size_t out_stride, const float *in, int32_t count) {
    const float largest = 65504.0F;
    uint16_t halves[KL_MAX_HEAD_SIZE];
    for (int32_t i = 0; i < count; i += LANES) {
        const vec value = v_load_up_to(in + i, count - i);
        v_store_f16(halves + i, v_at_most(v_at_least(value, -largest), largest));
    }
    if (out_stride == 1) {
        memcpy(out, halves, (size_t)count * sizeof *out);
    } else {
        for (int32_t i = 0; i < count; i++) out[(size_t)i * out_stride] = halves[i];
    }
}

#endif
