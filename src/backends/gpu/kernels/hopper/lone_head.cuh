// kl_norm_and_rotate for a warp with one head, whose whole block waits for the result. All that
// does not depend on the previous kernel is done on construction. A lane also loads the elements
// that its own are turned with, which saves it an exchange. With a prompt's many rows, that way
// takes a quarter longer.
#pragma once

#include "backends/gpu/kernels/heads.cuh"
#include "backends/gpu/kernels/hopper/instructions.cuh"

// The same value, but ptxas cannot put off making it until its use.
template <class Type>
DEVICE Type made_now(Type value) {
    return __shfl_sync(~0U, value, KL_LANE);
}

// Where this lane's elements of a head lie. Those past its end stand for the last one.
template <int PARTS>
struct HeadSource {
    const float *at[PARTS];

    template <class Element>
    DEVICE HeadSource(kl_gpu_buffer buffer, int row, int head, int size, Element element) {
        FOR_UNROLLED (int j = 0; j < PARTS; j++) {
            const float *own = kl_element(buffer, row, head * size + min(element(j), size - 1));
            at[j] = pinned((const float *)made_now((uint64_t)own));
        }
    }
    DEVICE void load(float *mine) const {
        FOR_UNROLLED (int j = 0; j < PARTS; j++) mine[j] = *at[j];
    }
};

DEVICE int own_element(int part) {
    return KL_LANE + 32 * part;
}

template <int PARTS>
DEVICE void zero_past_head(float *mine, int size) {
    FOR_UNROLLED (int j = 0; j < PARTS; j++) mine[j] = own_element(j) < size ? mine[j] : 0.0F;
}

template <int PARTS>
struct LoneHead {
    const kl_gpu_heads &heads;
    const int size;
    const HeadSource<PARTS> own_source, partner_source;
    float gain[PARTS], partner_gain[PARTS], cosine[PARTS], signed_sine[PARTS];

    DEVICE int partner_of(int part) const {
        const int own = own_element(part), pairs = heads.rotary_width / 2;
        return own < pairs ? own + pairs : own - pairs;
    }

    DEVICE LoneHead(const kl_attention_arguments &p, const kl_gpu_heads &heads, int row, int head,
                    int position)
        : heads(heads), size(p.head_size), own_source(heads.buffer, row, head, size, own_element),
          partner_source(heads.buffer, row, head, size,
                         [&](int part) { return partner_of(part); }) {
        FOR_UNROLLED (int j = 0; j < PARTS; j++) {
            const int own = own_element(j), partner = partner_of(j);
            const int pair = own < heads.rotary_width ? min(own, partner) : 0;
            const kl_turn turn = kl_rotary_turn(position, p.frequencies[pair], p.amplitude);
            gain[j] = heads.gain && own < size ? heads.gain[own] : 0.0F;
            partner_gain[j] = heads.gain && partner < size ? heads.gain[partner] : 0.0F;
            cosine[j] = made_now(turn.cosine);
            signed_sine[j] = made_now(own < partner ? -turn.sine : turn.sine);
        }
    }

    DEVICE void finish(float *mine) const {
        float partners[PARTS];
        own_source.load(mine);
        partner_source.load(partners);
        zero_past_head<PARTS>(mine, size);
        if (heads.gain) {
            const float inverse_rms =
                kl_inverse_rms(kl_head_squares(mine, PARTS), size, heads.epsilon);
            FOR_UNROLLED (int j = 0; j < PARTS; j++) {
                mine[j] = mine[j] * inverse_rms * gain[j];
                partners[j] = partners[j] * inverse_rms * partner_gain[j];
            }
        }
        FOR_UNROLLED (int j = 0; j < PARTS; j++) {
            const float turned = fmaf(mine[j], cosine[j], partners[j] * signed_sine[j]);
            mine[j] = own_element(j) < heads.rotary_width ? turned : mine[j];
        }
    }
};
