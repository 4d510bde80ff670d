// What the two `hopper` attention kernels share. Their ring's stages hold a split's keys, then its
// values, in the cache's tiles. HEAD is the padded head size.
#pragma once

#include "backends/gpu/kernels/hopper/ring.cuh"

constexpr int SPLIT_TILES = KL_SPLIT_KEYS / KL_GPU_TILE_KEYS;
template <int HEAD>
constexpr int TILE_BYTES = KL_GPU_TILE_KEYS *HEAD * 2;

// Fills the ring's next stage with the first `all` bytes of its tiles. Lane i knows the address of
// tile i's keys.
template <int HEAD>
DEVICE void load_split(Ring &ring, const uint16_t *keys, bool values, int all, uint64_t policy) {
    const int offset = KL_LANE * TILE_BYTES<HEAD>;
    ring.begin_fill(all);
    copy(offset < all, ring.data() + offset, keys + values * KL_GPU_TILE_KEYS * HEAD,
         min(all - offset, TILE_BYTES<HEAD>), ring.filled(), policy);
    ring.advance();
}

// The keys of this lane's tile of a split. Past the last position, it is the last tile again.
DEVICE const uint16_t *lane_tile(const kl_attention_arguments &p, int first_page, int kv_head,
                                 int split, int last_position) {
    const int position = split * KL_SPLIT_KEYS + KL_LANE % SPLIT_TILES * KL_GPU_TILE_KEYS;
    return kl_key_tile(&p, first_page, kv_head, min(position, last_position));
}

DEVICE float key_weight(float score, float scale, float exponent) {
    return kl_exp2_coarse(kl_key_exponent(score, scale, exponent));
}

DEVICE void write_output(const kl_attention_arguments &p, int row, int column, float value) {
    if (p.staged) {
        p.staged[kl_staged_index(row, column, p.step.row_count)] = kl_pack_bf16(value, 0);
    } else {
        *kl_element(p.out, row, column) = value;
    }
}

// `column` is even.
DEVICE void write_outputs(const kl_attention_arguments &p, int row, int column, float first,
                          float second) {
    if (p.staged) {
        *(uint32_t *)(p.staged + kl_staged_index(row, column, p.step.row_count)) =
            kl_pack_bf16(first, second);
    } else {
        *kl_element(p.out, row, column) = first;
        *kl_element(p.out, row, column + 1) = second;
    }
}

// The next matmul reads whole multiples of KL_GPU_PADDING. `step` threads share the work.
DEVICE void zero_staged_padding(const kl_attention_arguments &p, int row, int first, int step) {
#pragma unroll 1
    for (int column = p.heads * p.head_size + first; column < p.staged_width; column += step) {
        p.staged[kl_staged_index(row, column, p.step.row_count)] = 0;
    }
}
