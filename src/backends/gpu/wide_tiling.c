/* The tiles of a matmul of many rows: those that a model of its time finds quickest. */
#include <assert.h>
#include <math.h>

#include "backends/gpu/kernels/variants.h"
#include "backends/gpu/tiling_rules.h"

enum { WIDE_THREADS = 384, BAND_BYTES = 12 << 20 };

/* The model's constants. Bytes are for each multiprocessor. */
enum {
    START_CYCLES = 2500, /* if it needs all of them, since some are still busy */
    CLUSTER_CYCLES = 400,
    FINISH_CYCLES = 2500,
    FRAGMENT_CYCLES = 32,   /* for one step of a float type */
    EXPANSION_CYCLES = 115, /* and of a quantized one */
    PORT_BYTES_PER_CYCLE = 57,
    L2_BYTES_PER_CYCLE = 27,
    MEMORY_BYTES_PER_CYCLE = 13
};

/* Clusters of four do not fill every group of multiprocessors. */
static int32_t usable_multiprocessors(const kl_matmul_tiling *tiling, int32_t multiprocessors) {
    const int32_t cluster = tiling->cluster_across * tiling->cluster_down;
    assert(cluster > 0);
    return (cluster == 4 ? multiprocessors * 10 / 11 : multiprocessors) / cluster * cluster;
}

/* A direct kernel can fill its last cluster with a tile past the outputs. Experts lose by clusters
 * of four. */
static bool clusters_fit(const kl_matmul_arguments *matmul, const kl_matmul_variant *variant,
                         const kl_matmul_tiling *tiling, int32_t multiprocessors) {
    const int32_t across = KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips);
    const int32_t down = tiling->cluster_down;
    if (variant->kind != KL_DIRECT && across % tiling->cluster_across) return false;
    if (usable_multiprocessors(tiling, multiprocessors) < 1) return false;
    if (!matmul->experts.tiles) return kl_row_tiles(matmul, tiling->groups) % down == 0;
    assert(!matmul->adds_to_output); /* two blocks may both make a group */
    return down == kl_blocks_down_an_expert(matmul) && down * tiling->cluster_across < 4;
}

/* A direct kernel multiplies from two stages at once, and needs as many on their way. */
static bool is_starved(const kl_matmul_variant *variant, const kl_matmul_tiling *tiling) {
    const int32_t values = variant->chunk * (KL_GPU_STRIP * tiling->strips + 8 * tiling->groups);
    return kl_variant_is_direct(variant) && 4 * 2 * values > KL_WHOLE_RING;
}

static int32_t passes_of(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                         int32_t multiprocessors) {
    return KL_CEIL_DIV(kl_tile_count(matmul, tiling),
                       usable_multiprocessors(tiling, multiprocessors));
}

/* A wide warpgroup makes its next fragments only while the other one multiplies. */
static double multiplying_cycles(const kl_matmul_variant *variant, const kl_matmul_tiling *tiling) {
    const double rows = 8.0 * tiling->groups, products = tiling->strips * rows / 8;
    if (kl_variant_is_direct(variant)) return products;
    const bool is_quantized = variant->types >> KL_FLOAT_TYPE_COUNT;
    const double making =
        is_quantized ? EXPANSION_CYCLES * (8 + tiling->strips) / 16.0 : FRAGMENT_CYCLES;
    return KL_MAX(1.25 * products, making + rows / 2);
}

/* Work overlaps less well, the closer several limits are. */
static double soft_maximum(const double *limits, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += limits[i] * limits[i] * limits[i] * limits[i];
    return sqrt(sqrt(sum));
}

/* A step of 16 inputs waits for the tensor cores, the multiprocessor's port, L2 or the memory. */
static double wide_cycles(const kl_matmul_arguments *matmul, const kl_matmul_variant *variant,
                          const kl_matmul_tiling *tiling, int32_t multiprocessors) {
    const int32_t passes = passes_of(matmul, tiling, multiprocessors);
    const double steps = matmul->inputs / 16.0, rows = 8.0 * tiling->groups, inputs = 32 * rows;
    const double weights = tiling->strips * (matmul->weights.parts[0].strip_bytes / steps);
    const double busy = (double)kl_tile_count(matmul, tiling) / passes / multiprocessors;
    const int32_t readers =
        matmul->experts.tiles ? tiling->cluster_down : kl_row_tiles(matmul, tiling->groups);
    const double limits[] = {
        multiplying_cycles(variant, tiling), (weights + inputs) / PORT_BYTES_PER_CYCLE,
        busy * (weights / tiling->cluster_down + inputs / tiling->cluster_across) /
            L2_BYTES_PER_CYCLE,
        busy * weights / readers / MEMORY_BYTES_PER_CYCLE};
    const bool is_cluster = tiling->cluster_across * tiling->cluster_down > 1;
    const double starting = busy * START_CYCLES + (is_cluster ? CLUSTER_CYCLES : 0);
    const double finishing = FINISH_CYCLES + 4 * rows * tiling->strips;
    return starting + passes * (steps * soft_maximum(limits, KL_COUNT(limits)) + finishing);
}

/* `shape` has a bit each for a second warpgroup and for a cluster either way. */
static kl_matmul_tiling tiling_of(const kl_matmul_variant *variant, int32_t shape, int32_t inputs) {
    const int32_t warpgroups = 1 + shape % 2;
    kl_matmul_tiling tiling = {
        .strips = kl_variant_is_direct(variant) ? variant->strips : 4 * warpgroups,
        .groups = variant->groups * (kl_variant_is_direct(variant) ? warpgroups : 1),
        .relays = 1,
        .cluster_across = 1 + shape / 2 % 2,
        .cluster_down = 1 + shape / 4};
    tiling.band = KL_MAX(BAND_BYTES / (16 * tiling.groups) / inputs, 4) / tiling.cluster_down;
    return tiling;
}

kl_matmul_choice kl_choose_wide(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                int32_t multiprocessors, unsigned kinds) {
    kl_matmul_choice best = {.threads = WIDE_THREADS};
    const int32_t shapes = set == KL_HOPPER_KERNELS ? 8 : 2; /* the others are clusters */
    double least_cycles = INFINITY;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (!(kinds >> variant->kind & 1) || !kl_variant_takes(variant, &matmul->weights) ||
            (kl_variant_is_tall(variant) && matmul->out.data)) {
            continue;
        }
        for (int32_t shape = 0; shape < shapes; shape++) {
            const kl_matmul_tiling tiling = tiling_of(variant, shape, matmul->inputs);
            if (tiling.groups * tiling.cluster_down < matmul->experts.most_groups ||
                !clusters_fit(matmul, variant, &tiling, multiprocessors) ||
                is_starved(variant, &tiling))
                continue;
            const double cycles = wide_cycles(matmul, variant, &tiling, multiprocessors);
            if (cycles >= least_cycles) continue;
            least_cycles = cycles;
            best.variant = variant;
            best.tiling = tiling;
        }
    }
    if (!best.variant) return best;
    kl_fill_in_launch(&best, matmul, set, usable_multiprocessors(&best.tiling, multiprocessors),
                      KL_WHOLE_RING);
    return best;
}
