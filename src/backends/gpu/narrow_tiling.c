/* The tiles of a matmul of few rows. A ring's size also decides which blocks of neighbouring
 * kernels can share a multiprocessor. */
#include "backends/gpu/tiling_rules.h"

enum {
    FLOAT_STRIPS = 5,
    QUANTIZED_STRIPS = 12,
    MMA_QUANTIZED_STRIPS = 7, /* of which two stages fit */
    LONG_CHAIN = 4096,        /* inputs */
    SHORT_CHAIN = 1280,       /* of five quantized stages */
    MOST_RELAYS = 4,
    RELAYED_STRIPS = 5,
    LONG_CHUNK = 512,
    HALF_RING = 110 * KL_KIB, /* leaves room for another block */
    THIRD_RING = 72 * KL_KIB  /* and for two */
};

/* With the longest chunk up to `chunk` that divides the inputs, where there is a choice. */
static const kl_matmul_variant *find_narrow(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                            int32_t chunk, int32_t groups, kl_matmul_kind kind) {
    const kl_dtype dtype = kl_first_type(matmul);
    const kl_matmul_variant *best = NULL;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (variant->kind != kind || !kl_variant_takes(variant, &matmul->weights) ||
            variant->groups != groups)
            continue;
        if (kl_dtype_is_quantized(dtype)) return variant;
        if (variant->chunk > chunk || matmul->inputs % variant->chunk) continue;
        if (!best || variant->chunk > best->chunk) best = variant;
    }
    return best;
}

/* Two warps feed, and one finishes the norm. */
static int32_t threads_for(const kl_matmul_arguments *matmul, int32_t chain_warps) {
    return 32 * (chain_warps + (matmul->norm.squares ? 3 : 2));
}

/* ---- Floats ---- */

/* How the strips, once spread evenly over the GPU, are dealt to blocks. */
typedef enum dealing {
    EVENLY,   /* a block for each multiprocessor */
    HALVED,   /* two, so that the next matmul starts to load beside a short one as its blocks end */
    IN_WAVES, /* a block for each tile, which evens out better than a second pass */
    GATHERED, /* fewer, which leaves some multiprocessors to the next kernel */
    PAIRED    /* two strips to a block, which leaves room for attention before it */
} dealing;

/* `block_bytes` are the weights that a block would have if dealt evenly. */
static dealing choose_dealing(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                              int32_t passes, int64_t block_bytes, int32_t multiprocessors) {
    const bool has_experts = matmul->experts.tiles;
    const bool has_long_chunks =
        !has_experts && kl_first_type(matmul) == KL_BF16 && matmul->inputs % LONG_CHUNK == 0;
    const int32_t strips = matmul->outputs / KL_GPU_STRIP;
    if (matmul->adds_to_output && matmul->rows <= 4 && matmul->inputs <= LONG_CHAIN &&
        2 * strips > multiprocessors && strips <= 2 * multiprocessors)
        return PAIRED;
    if (has_long_chunks && passes == 2 && tiling->groups <= 2) return IN_WAVES;
    if (tiling->strips == 1) return EVENLY;
    if (block_bytes <= HALF_RING)
        return has_long_chunks && matmul->rows > 1 && tiling->groups == 1 ? GATHERED : EVENLY;
    if (block_bytes > (int64_t)(tiling->groups == KL_NARROW_GROUPS ? 400 : 800) * KL_KIB)
        return EVENLY;
    return tiling->groups == 1 || (tiling->strips == 2 && !has_experts) ? HALVED : EVENLY;
}

/* A lone strip may have more bytes of inputs than of weights. */
static int32_t float_ring_bytes(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                                dealing how, int64_t block_bytes) {
    if (how == PAIRED) return (matmul->inputs > LONG_CHAIN / 2 ? 146 : 76) * KL_KIB;
    if (how == HALVED) {
        const bool is_least =
            matmul->rows == 1 && tiling->strips == 1 && matmul->inputs <= LONG_CHAIN;
        return is_least ? THIRD_RING : HALF_RING;
    }
    const bool is_tall = tiling->groups == KL_NARROW_GROUPS, is_small = block_bytes <= THIRD_RING;
    if (block_bytes > KL_WHOLE_RING) return is_tall ? 170 * KL_KIB : KL_WHOLE_RING;
    if (tiling->strips > 1) return is_tall && block_bytes <= HALF_RING ? THIRD_RING : HALF_RING;
    if (tiling->groups == 1)
        return is_small ? 56 * KL_KIB : matmul->rows == 1 ? HALF_RING : 84 * KL_KIB;
    const int64_t all_bytes = block_bytes + (int64_t)tiling->groups * 16 * matmul->inputs;
    return all_bytes > KL_WHOLE_RING  ? KL_WHOLE_RING
           : all_bytes > 160 * KL_KIB ? 140 * KL_KIB
                                      : HALF_RING;
}

/* These only have to stream the weights. */
static kl_matmul_choice choose_for_floats(const kl_matmul_arguments *matmul, int32_t groups,
                                          kl_kernel_set set, int32_t multiprocessors) {
    const int32_t all_strips = matmul->outputs / KL_GPU_STRIP * kl_row_tiles(matmul, groups);
    const int32_t passes = KL_CEIL_DIV(all_strips, multiprocessors * FLOAT_STRIPS);
    kl_matmul_tiling tiling = {.strips = KL_CEIL_DIV(all_strips, multiprocessors * passes),
                               .groups = groups <= 2 ? groups : KL_NARROW_GROUPS,
                               .relays = 1,
                               .cluster_across = 1,
                               .cluster_down = 1};
    const int64_t block_bytes =
        (int64_t)passes * tiling.strips * matmul->weights.parts[0].strip_bytes;
    const dealing how = set == KL_HOPPER_KERNELS
                            ? choose_dealing(matmul, &tiling, passes, block_bytes, multiprocessors)
                            : EVENLY;
    const bool halves_passes = matmul->experts.tiles && passes == 2; /* in place of the tiles */
    if (how == GATHERED) {
        tiling.strips = KL_MAX(tiling.strips, 4);
    } else if (how == PAIRED) {
        tiling.strips = 2;
    } else if (how == HALVED && tiling.groups == KL_NARROW_GROUPS) {
        tiling.groups /= 2;
    } else if (how == HALVED && !halves_passes) {
        tiling.strips = KL_CEIL_DIV(tiling.strips, 2);
    } else if (how == HALVED && matmul->out.data) {
        /* The experts' last matmul leaves room for what follows. */
        tiling.strips += tiling.strips / 2;
    }
    tiling.band = matmul->experts.tiles ? 1 : kl_row_tiles(matmul, tiling.groups);
    const int32_t ring_bytes = float_ring_bytes(matmul, &tiling, how, block_bytes);
    const int32_t warp_groups = tiling.groups == KL_NARROW_GROUPS && tiling.strips > 1 ? 2 : 1;
    const int32_t usual_chunk = tiling.strips > 3 || warp_groups > 1 ? 128 : 256;
    const int32_t chunk = how == IN_WAVES || how == GATHERED ? LONG_CHUNK : usual_chunk;
    kl_matmul_choice choice = {
        .variant = find_narrow(matmul, set, chunk, warp_groups, KL_NARROW),
        .tiling = tiling,
        .threads = threads_for(matmul, tiling.strips * tiling.groups / warp_groups)};
    const int32_t most_blocks = (how == HALVED || how == IN_WAVES ? 2 : 1) * multiprocessors;
    kl_fill_in_launch(&choice, matmul, set, most_blocks, ring_bytes);
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

/* ---- Quantized types ---- */

/* A matrix with few outputs gets two low tiles instead of a tall one, which makes more chains. */
static int32_t quantized_groups(const kl_matmul_arguments *matmul, int32_t groups,
                                int32_t multiprocessors) {
    const bool has_few_outputs =
        !matmul->experts.tiles && matmul->outputs <= 2 * KL_GPU_STRIP * multiprocessors;
    if (groups <= 2) return groups;
    return groups <= KL_NARROW_GROUPS && has_few_outputs ? 2 : KL_NARROW_GROUPS;
}

/* A relay's warps fill the registers, so the next kernel can start only beside a small one. */
static int32_t relays_for(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                          int32_t groups, kl_kernel_set set) {
    if (tiling->strips == 1) return MOST_RELAYS;
    if (tiling->strips > RELAYED_STRIPS) return 1;
    if (matmul->inputs <= SHORT_CHAIN) return 2;
    if (tiling->strips == 2) return groups == 1 ? MOST_RELAYS : 2;
    const bool has_room = set == KL_HOPPER_KERNELS; /* for three stages of four strips */
    return tiling->strips <= (groups > 2 && has_room ? 4 : 3) ? 3 : 2;
}

/* `tiling` comes with an even share of the strips. Fewer than that make two blocks for each
 * multiprocessor. */
static void shape_quantized_block(kl_matmul_tiling *tiling, const kl_matmul_arguments *matmul,
                                  int32_t groups, int32_t passes, kl_kernel_set set) {
    const bool has_short_tiles =
        matmul->experts.tiles || (matmul->inputs <= SHORT_CHAIN && groups > 2);
    if (matmul->adds_to_output) {
        tiling->strips = KL_MAX(tiling->strips, groups > 2 ? 2 : 1);
        tiling->relays = relays_for(matmul, tiling, groups, set);
    } else if (tiling->strips == 3 && groups <= 2) {
        tiling->strips = tiling->relays = 2;
    } else if (tiling->strips == 3 && tiling->groups == KL_NARROW_GROUPS) {
        tiling->strips = 4;
    } else if (tiling->strips > 4 && passes == 1 && has_short_tiles) {
        tiling->strips = KL_CEIL_DIV(tiling->strips, 2);
    } else {
        tiling->relays = relays_for(matmul, tiling, groups, set);
    }
}

/* A relay takes its weights slowly, and leaves the room for the next matmul's ring. */
static int32_t quantized_ring_bytes(const kl_matmul_arguments *matmul,
                                    const kl_matmul_tiling *tiling, int32_t blocks) {
    const int32_t rows = matmul->rows;
    const bool has_tall_batch = rows > 8 * KL_NARROW_GROUPS;
    if (tiling->relays == 1)
        return (rows == 1 || has_tall_batch ? KL_WHOLE_RING : 140 * KL_KIB) / blocks;
    if (tiling->groups == KL_NARROW_GROUPS)
        return (matmul->adds_to_output && has_tall_batch ? 196 : 140) * KL_KIB;
    if (rows > 16) return matmul->adds_to_output && tiling->strips == 2 ? 165 * KL_KIB : HALF_RING;
    if (matmul->adds_to_output) return (rows == 1 ? 78 : rows <= 4 ? 100 : 126) * KL_KIB;
    return (rows <= 4 && matmul->inputs > SHORT_CHAIN ? 56 : 90) * KL_KIB;
}

/* Here the warps' instructions count as much as the bytes, so a multiprocessor has about a dozen at
 * work. */
static kl_matmul_choice choose_for_quantized(const kl_matmul_arguments *matmul, int32_t groups,
                                             kl_kernel_set set, int32_t multiprocessors) {
    kl_matmul_tiling tiling = {.groups = quantized_groups(matmul, groups, multiprocessors),
                               .relays = 1,
                               .cluster_across = 1,
                               .cluster_down = 1};
    const int32_t down = kl_row_tiles(matmul, tiling.groups),
                  all_strips = matmul->outputs / KL_GPU_STRIP * down;
    const int32_t most_strips = set == KL_MMA_KERNELS ? MMA_QUANTIZED_STRIPS : QUANTIZED_STRIPS;
    const int32_t passes = KL_CEIL_DIV(all_strips, multiprocessors * most_strips);
    const int32_t even_strips = KL_CEIL_DIV(all_strips, multiprocessors * passes);
    tiling.strips = even_strips;
    tiling.band = matmul->experts.tiles ? 1 : down;
    shape_quantized_block(&tiling, matmul, groups, passes, set);
    kl_matmul_choice choice = {.variant = find_narrow(matmul, set, 0, tiling.groups,
                                                      tiling.relays > 1 ? KL_RELAY : KL_NARROW),
                               .tiling = tiling,
                               .threads = threads_for(matmul, tiling.strips * tiling.relays)};
    const int32_t blocks = tiling.strips < even_strips ? 2 : 1;
    kl_fill_in_launch(&choice, matmul, set, blocks * multiprocessors,
                      quantized_ring_bytes(matmul, &tiling, blocks));
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

kl_matmul_choice kl_choose_narrow(const kl_matmul_arguments *matmul, int32_t groups,
                                  kl_kernel_set set, int32_t multiprocessors) {
    return kl_dtype_is_quantized(kl_first_type(matmul))
               ? choose_for_quantized(matmul, groups, set, multiprocessors)
               : choose_for_floats(matmul, groups, set, multiprocessors);
}
