#include "backends/gpu/hopper_tiling.h"

#include <assert.h>

#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/tiling_rules.h"

enum {
    MAX_STAGES = 32,
    MAILBOX_BYTES = 512, /* the sums of a strip and a group */
    NARROW_OUTPUTS = 96, /* for a multiprocessor, whose two tiles of rows still take one pass */
    LEAST_HEADS_ROWS = 100,
    PREFETCH_BYTES = 4 << 20,
    LARGE_MATRIX_BYTES = 32 << 20
};

static void describe_stage(kl_matmul_tiling *tiling, const kl_matmul_arguments *matmul,
                           int32_t chunk) {
    const int32_t unit = kl_hopper_layout(kl_first_type(matmul)).unit;
    tiling->chunk = chunk;
    tiling->unit = KL_MAX(chunk, unit);
    for (int32_t i = 0; i < matmul->weights.part_count; i++) {
        const kl_fragment_layout layout =
            kl_hopper_layout((kl_dtype)matmul->weights.parts[i].dtype);
        tiling->header_bytes[i] = tiling->unit / unit * layout.header_bytes;
        tiling->code_bytes[i] = chunk / KL_SLICE * layout.slice_bytes;
        /* wgmma and ldmatrix read the inputs that follow the weights in lines of 128 bytes. */
        tiling->strip_bytes = KL_MAX(
            tiling->strip_bytes, KL_ROUND_UP(tiling->header_bytes[i] + tiling->code_bytes[i], 128));
    }
}

/* Whether L2 should hold the weights as long as anything else, for the tiles that read them again.
 * In a short prompt, or a large batch with a large matrix, those run together, and the room is
 * better left to the activations. */
static bool keeps_weights(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling) {
    if (matmul->experts.tiles) return tiling->groups > KL_NARROW_GROUPS;
    if (matmul->rows > 256) return matmul->rows > 1024;
    if (matmul->rows > 128 && matmul->weights.expert_bytes > LARGE_MATRIX_BYTES) return false;
    return kl_row_tiles(matmul, tiling->groups) > 1 || matmul->rows > 8 * KL_NARROW_GROUPS;
}

void kl_fill_in_launch(kl_matmul_choice *choice, const kl_matmul_arguments *matmul,
                       kl_kernel_set set, int32_t most_blocks, int32_t ring_bytes) {
    assert(choice->variant); /* variants.h has one for every type */
    kl_matmul_tiling *tiling = &choice->tiling;
    describe_stage(tiling, matmul, choice->variant->chunk);
    const int32_t cluster = tiling->cluster_across * tiling->cluster_down;
    const int32_t tiles = kl_tile_count(matmul, tiling), passes = KL_CEIL_DIV(tiles, most_blocks);
    const int32_t stage_bytes = tiling->strips * tiling->strip_bytes +
                                tiling->groups * KL_MIN(matmul->rows, 8) * tiling->chunk * 2;
    const int32_t mailboxes =
        tiling->relays > 1 ? tiling->strips * tiling->groups * MAILBOX_BYTES : 0;
    if (set == KL_MMA_KERNELS)
        ring_bytes = KL_MIN(ring_bytes, KL_MMA_SHARED_BYTES - KL_GPU_RING_HEADER - mailboxes);
    const int32_t usable = KL_MIN(passes * KL_CEIL_DIV(matmul->inputs, tiling->chunk), MAX_STAGES);
    tiling->stages = KL_MAX(KL_MIN(ring_bytes / stage_bytes, usable), KL_MAX(tiling->relays, 2));
    choice->blocks =
        matmul->experts.tiles ? KL_MIN(tiles, most_blocks) : KL_CEIL_DIV(tiles, passes);
    choice->blocks = KL_ROUND_UP(choice->blocks, cluster);
    tiling->across =
        KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips * tiling->cluster_across);
    tiling->down = matmul->experts.tiles
                       ? matmul->experts.count
                       : kl_row_tiles(matmul, tiling->groups) / tiling->cluster_down;
    tiling->keeps_weights = keeps_weights(matmul, tiling);
    choice->shared_bytes = KL_GPU_RING_HEADER + tiling->stages * stage_bytes + mailboxes;
}

kl_matmul_choice kl_choose_matmul(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                  int32_t multiprocessors) {
    const bool has_experts = matmul->experts.tiles;
    const int32_t groups = has_experts ? matmul->experts.most_groups : KL_CEIL_DIV(matmul->rows, 8);
    const bool stays_narrow = kl_dtype_is_quantized(kl_first_type(matmul)) && !has_experts &&
                              matmul->outputs <= NARROW_OUTPUTS * multiprocessors;
    if (groups <= (stays_narrow ? KL_MOST_NARROW_ROWS / 8 : KL_NARROW_GROUPS))
        return kl_choose_narrow(matmul, groups, set, multiprocessors);
    return kl_choose_wide(matmul, set, multiprocessors, 1U << KL_WIDE | 1U << KL_DIRECT);
}

kl_matmul_choice kl_choose_heads_matmul(const kl_matmul_arguments *matmul,
                                        int32_t multiprocessors) {
    if (matmul->rows < LEAST_HEADS_ROWS) return (kl_matmul_choice){0};
    return kl_choose_wide(matmul, KL_HOPPER_KERNELS, multiprocessors, 1U << KL_DIRECT_HEADS);
}

/* A widening matrix gains from more, while the rows leave L2 room for it; a quantized one only with
 * one row. A large narrowing one gains nothing, since the memory is still busy with the matrix
 * before it. */
static int32_t bytes_to_prefetch(const kl_matmul_arguments *matmul,
                                 const kl_matmul_tiling *tiling) {
    const size_t all = matmul->weights.expert_bytes;
    const bool few_rows = tiling->groups == 1 && matmul->rows > 1;
    if (kl_dtype_is_quantized(kl_first_type(matmul))) {
        if (matmul->outputs > matmul->inputs && matmul->rows == 1) return 2 * PREFETCH_BYTES;
    } else if (matmul->outputs > 4 * matmul->inputs) {
        const size_t share = all / (few_rows ? 6 : 12);
        return (int32_t)KL_MIN(KL_MAX(share, (size_t)PREFETCH_BYTES), (size_t)4 * PREFETCH_BYTES);
    }
    const size_t large = few_rows ? LARGE_MATRIX_BYTES / 2 : LARGE_MATRIX_BYTES;
    return matmul->inputs > matmul->outputs && all > large ? 0 : PREFETCH_BYTES;
}

kl_matmul_prefetch kl_choose_prefetch(const kl_matmul_arguments *matmul,
                                      const kl_matmul_choice *choice) {
    const kl_matmul_tiling *tiling = &choice->tiling;
    const bool is_slow_relay = tiling->relays > 1 && (tiling->strips == 1 || tiling->groups > 1);
    if (!kl_variant_is_narrow(choice->variant) || is_slow_relay) return (kl_matmul_prefetch){0};
    const kl_gpu_weights *weights = &matmul->weights;
    const int32_t stride = weights->parts[0].strip_bytes;
    const int32_t held = tiling->stages * (tiling->header_bytes[0] + tiling->code_bytes[0]);
    const int32_t count =
        KL_MIN((int32_t)(weights->expert_bytes / (size_t)stride), choice->blocks * tiling->strips);
    const int32_t bytes = KL_MIN(KL_MIN(stride - held, KL_GPU_MAX_PREFETCH),
                                 bytes_to_prefetch(matmul, tiling) / count / 512 * 512);
    if (bytes <= 0) return (kl_matmul_prefetch){0};
    return (kl_matmul_prefetch){
        .first = weights->data + held, .count = count, .stride = stride, .bytes = bytes};
}

/* Twice the average, since a tile that is too high costs less than reading the weights again. */
int32_t kl_choose_expert_tile_groups(int32_t rows, bool may_pair) {
    int32_t groups = 1;
    while (groups < (may_pair ? 2 : 1) * KL_EXPERT_GROUPS && 8 * groups < 2 * rows) groups *= 2;
    return groups;
}
