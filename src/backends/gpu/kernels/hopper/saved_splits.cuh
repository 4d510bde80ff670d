// How the blocks that share a lone row's keys hand their splits' results to the one that folds
// them. Between kernels every word of `partials` is KL_GPU_UNSAVED, so a word shows by itself that
// it has arrived, with no fence or counter. The folding block has the row's highest number, and so
// waits only for blocks that started before it.
#pragma once

#include "backends/gpu/kernels/hopper/attention.cuh"

// A split of a head is its values, its exponent and its weight. A row has [head][split].
template <int HEAD>
constexpr int SAVED_WORDS = HEAD + 4;

DEVICE uint32_t split_count_of(const kl_gpu_span &span) {
    return (uint32_t)span.position / KL_SPLIT_KEYS + 1;
}

template <int HEAD>
DEVICE uint32_t *saved_splits(const kl_attention_arguments &p, const kl_gpu_span &span,
                              uint32_t head) {
    return (uint32_t *)p.partials +
           (size_t)(span.first_partial * p.heads + head * split_count_of(span)) * SAVED_WORDS<HEAD>;
}

DEVICE void save_if(bool wanted, uint32_t *to, float value) {
    PTX("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.relaxed.gpu.global.b32 [%1], %2;}",
        "r"((int)wanted), "l"(to), "r"(min(kl_bits(value), KL_GPU_UNSAVED - 1)));
}

// Two or four neighbouring words, which may not have arrived yet.
template <int COUNT>
DEVICE void load_saved_if(bool wanted, uint32_t *to, const uint32_t *from) {
#define LOAD(text, ...)                                                                            \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " text ";}"                                        \
                 : __VA_ARGS__                                                                     \
                 : "r"((int)wanted), "l"(from)                                                     \
                 : "memory")
    if constexpr (COUNT == 2)
        LOAD("%2, 0; @p ld.relaxed.gpu.global.v2.b32 {%0,%1}, [%3]", "+r"(to[0]), "+r"(to[1]));
    if constexpr (COUNT == 4)
        LOAD("%4, 0; @p ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%5]", "+r"(to[0]), "+r"(to[1]),
             "+r"(to[2]), "+r"(to[3]));
#undef LOAD
}

template <int COUNT>
DEVICE void clear_saved_if(bool wanted, uint32_t *at) {
    if constexpr (COUNT == 2)
        PTX("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2,%2};}",
            "r"((int)wanted), "l"(at), "r"(KL_GPU_UNSAVED));
    if constexpr (COUNT == 4)
        PTX("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%2,%2,%2};}",
            "r"((int)wanted), "l"(at), "r"(KL_GPU_UNSAVED));
}

// What a warp needs to fold a head. It waits in shared memory, since the registers are all in use.
struct alignas(16) FoldPlan {
    uint32_t *first;
    int split_count, row, first_column;

    template <int HEAD>
    DEVICE void make(const kl_attention_arguments &p, const kl_gpu_span &span, int head) {
        if (KL_LANE == 0)
            *this = {saved_splits<HEAD>(p, span, head), (int)split_count_of(span), span.row,
                     head * p.head_size};
    }
};

// A warp folds one head. A lane has WIDTH neighbouring dimensions of each band of 128.
template <int HEAD>
struct SplitFolder {
    static constexpr int PARTS = HEAD / 32, WIDTH = KL_MIN(PARTS, 4), WORDS = SAVED_WORDS<HEAD>;
    static constexpr uint32_t MINUS_ZERO = 0x80000000;
    float values[PARTS] = {}, weight = 0, exponent = KL_NO_SCORE;

    // Lane i works out the scales for split i of a batch.
    template <int BATCH>
    DEVICE kl_fold scales_of_batch(float own_exponent) {
        float highest = own_exponent;
        FOR_UNROLLED (int distance = 1; distance < BATCH; distance *= 2)
            highest = fmaxf(highest, __shfl_up_sync(~0U, highest, distance));
        highest = fmaxf(highest, exponent);
        const float before = __shfl_up_sync(~0U, highest, 1);
        const kl_fold fold = kl_fold_scales(KL_LANE ? before : exponent, own_exponent);
        exponent = __shfl_sync(~0U, highest, BATCH - 1);
        return fold;
    }

    // The batch is filled up with splits that change no bit.
    template <int BATCH>
    DEVICE void fold_batch(uint32_t *first, int count) {
        uint32_t *own_values = pinned(first + WIDTH * KL_LANE),
                 *own_factors = pinned(first + (KL_LANE * WORDS + HEAD));
        uint32_t parts[BATCH][PARTS], factors[2] = {kl_bits(KL_NO_SCORE), MINUS_ZERO};
        FOR_UNROLLED (int i = 0; i < BATCH * PARTS; i++) parts[i / PARTS][i % PARTS] = MINUS_ZERO;
        for (;;) {
            load_saved_if<2>(KL_LANE < count, factors, own_factors);
            FOR_UNROLLED (int i = 0; i < BATCH * PARTS; i += WIDTH) {
                load_saved_if<WIDTH>(i / PARTS < count, parts[i / PARTS] + i % PARTS,
                                     own_values + i / PARTS * WORDS + i % PARTS * 32);
            }
            uint32_t highests[2] = {factors[0], factors[1]};
            FOR_UNROLLED (int i = 0; i < BATCH * PARTS; i++)
                highests[i / 2 % 2] = max(highests[i / 2 % 2], parts[i / PARTS][i % PARTS]);
            if (!__any_sync(~0U, max(highests[0], highests[1]) == KL_GPU_UNSAVED)) break;
        }
        clear_saved_if<2>(KL_LANE < count, own_factors);
        FOR_UNROLLED (int i = 0; i < BATCH * PARTS; i += WIDTH)
            clear_saved_if<WIDTH>(i / PARTS < count,
                                  own_values + i / PARTS * WORDS + i % PARTS * 32);
        const kl_fold scales = scales_of_batch<BATCH>(kl_from_bits(factors[0]));
        FOR_UNROLLED (int i = 0; i < BATCH; i++) {
            const kl_fold fold = {0, __shfl_sync(~0U, scales.total_scale, i),
                                  __shfl_sync(~0U, scales.part_scale, i)};
            weight = kl_fold_in(weight, kl_from_bits(__shfl_sync(~0U, factors[1], i)), fold);
            FOR_UNROLLED (int j = 0; j < PARTS; j++)
                values[j] = kl_fold_in(values[j], kl_from_bits(parts[i][j]), fold);
        }
    }

    static DEVICE int dimension_of(int part) {
        return part / WIDTH * 128 + WIDTH * KL_LANE + part % WIDTH;
    }

    // A short batch takes less time, and a long one has more loads in flight. Unlike write_outputs,
    // this makes its addresses before the last wait.
    DEVICE void run(const kl_attention_arguments &p, const FoldPlan plan) {
        constexpr int LONG = KL_GPU_FOLDED_SPLITS, SHORT = LONG / 2;
        int left = uniform(plan.split_count);
        uint32_t *first = plan.first, *staged[PARTS / 2];
#pragma unroll 1
        for (; left > SHORT; left -= LONG, first += LONG * WORDS)
            fold_batch<LONG>(first, min(left, LONG));
        FOR_UNROLLED (int j = 0; j < PARTS; j += 2) {
            staged[j / 2] =
                pinned((uint32_t *)(p.staged + kl_staged_index(plan.row,
                                                               plan.first_column + dimension_of(j),
                                                               p.step.row_count)));
        }
        if (left > 0) fold_batch<SHORT>(first, left);
        const float inverse = 1.0F / weight;
        FOR_UNROLLED (int j = 0; j < PARTS; j += 2) {
            store_if(p.staged && dimension_of(j) < p.head_size, staged[j / 2],
                     kl_pack_bf16(values[j] * inverse, values[j + 1] * inverse));
        }
        FOR_UNROLLED (int j = 0; !p.staged && j < PARTS; j++) {
            if (dimension_of(j) < p.head_size)
                *kl_element(p.out, plan.row, plan.first_column + dimension_of(j)) =
                    values[j] * inverse;
        }
    }
};
