#include "backends/gpu/hopper_tiling.h"

#include <assert.h>
#include <math.h>

#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/kernels/variants.h"

#define VARIANT(kind, file, type, types, KIND, chunk, height, groups)                              \
    {#kind "_" #file, #kind "_" #type "_" #chunk "_" #height, KIND, types, chunk, groups, 0},
#define NARROW(type, chunk, groups)                                                                \
    VARIANT(narrow, floats, type, 1 << KL_##type, KL_NARROW, chunk, groups, groups)
#define WIDE(type, chunk, rows)                                                                    \
    VARIANT(wide, floats, type, 1 << KL_##type, KL_WIDE, chunk, rows, (rows) / 8)
#define NARROW_QUANTIZED(family, chunk, groups)                                                    \
    VARIANT(narrow, quantized, family, KL_##family##_TYPES, KL_NARROW, chunk, groups, groups)
#define WIDE_QUANTIZED(family, chunk, rows)                                                        \
    VARIANT(wide, quantized, family, KL_##family##_TYPES, KL_WIDE, chunk, rows, (rows) / 8)
#define DIRECT(chunk, strips)                                                                      \
    {"direct_floats", "direct_" #chunk "_" #strips, KL_DIRECT, 1 << KL_BF16, chunk, 8, strips},

/* clang-format off */
static const kl_matmul_variant HOPPER_VARIANTS[] = {
    KL_HOPPER_NARROW_FLOAT_MATMULS(NARROW) KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, NARROW_QUANTIZED)
    KL_HOPPER_WIDE_FLOAT_MATMULS(WIDE) KL_FOR_EACH_FAMILY(KL_HOPPER_WIDE_QUANTIZED_MATMULS, WIDE_QUANTIZED)
    KL_DIRECT_MATMULS(DIRECT)
    {"direct_heads", "direct_heads", KL_DIRECT_HEADS, 1 << KL_BF16, 64, 8, 2 * KL_DIRECT_HEAD / KL_GPU_STRIP},
    {0}};
static const kl_matmul_variant MMA_VARIANTS[] = {
    KL_MMA_NARROW_FLOAT_MATMULS(NARROW) KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, NARROW_QUANTIZED)
    KL_MMA_WIDE_FLOAT_MATMULS(WIDE) KL_FOR_EACH_FAMILY(KL_MMA_WIDE_QUANTIZED_MATMULS, WIDE_QUANTIZED)
    {0}};
/* clang-format on */
_Static_assert(KL_MAX(KL_COUNT(HOPPER_VARIANTS), KL_COUNT(MMA_VARIANTS)) <= KL_MAX_MATMUL_VARIANTS,
               "raise the limit");

/* The sizes come from searching whole steps of five models' shapes on an H100. */
enum {
    KIB = 1024,
    NARROW_GROUPS = 4,
    NARROW_STRIPS = 5,
    QUANTIZED_STRIPS = 10,
    MMA_QUANTIZED_STRIPS = 8, /* of which two stages fit */
    LONG_CHAIN = 4096,        /* inputs */
    LONG_CHUNK = 512,
    MAX_STAGES = 32,
    MAILBOX_BYTES = 512, /* the sums of a strip and a group */
    WHOLE_RING = 216 * KIB,
    HALF_RING = 110 * KIB, /* leaves room for another block */
    THIRD_RING = 72 * KIB, /* and for two */
    WIDE_THREADS = 384,
    BAND_BYTES = 12 << 20,
    PREFETCH_BYTES = 4 << 20,
    LARGE_MATRIX_BYTES = 32 << 20,
    LEAST_HEADS_ROWS = 100
};

/* The model of a wide or direct matmul's time. Bytes are for each multiprocessor. */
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

const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set) {
    return set == KL_HOPPER_KERNELS ? HOPPER_VARIANTS : MMA_VARIANTS;
}

bool kl_variant_takes(const kl_matmul_variant *variant, const kl_gpu_weights *weights) {
    uint32_t types = 0;
    for (int32_t i = 0; i < weights->part_count; i++) types |= 1U << weights->parts[i].dtype;
    const bool has_smaller_family =
        variant->types == KL_BLOCK256_TYPES && !(types & ~(uint32_t)KL_K456_TYPES);
    return !(types & ~variant->types) && !has_smaller_family;
}

static kl_dtype first_type(const kl_matmul_arguments *matmul) {
    return (kl_dtype)matmul->weights.parts[0].dtype;
}

static int32_t row_tiles(const kl_matmul_arguments *matmul, int32_t groups) {
    return matmul->experts.tiles ? matmul->experts.expected_count
                                 : KL_CEIL_DIV(matmul->rows, 8 * groups);
}

static int32_t tile_count(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling) {
    return KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips) *
           row_tiles(matmul, tiling->groups);
}

static void describe_stage(kl_matmul_tiling *tiling, const kl_matmul_arguments *matmul,
                           int32_t chunk) {
    const bool quantized = kl_dtype_is_quantized(first_type(matmul));
    tiling->unit = quantized ? kl_hopper_layout(first_type(matmul)).unit : chunk;
    tiling->chunk = KL_MIN(chunk, tiling->unit);
    for (int32_t i = 0; i < matmul->weights.part_count; i++) {
        const kl_fragment_layout layout =
            kl_hopper_layout((kl_dtype)matmul->weights.parts[i].dtype);
        tiling->header_bytes[i] = layout.header_bytes;
        tiling->code_bytes[i] = tiling->chunk / KL_SLICE * layout.slice_bytes;
        /* wgmma and ldmatrix read the inputs that follow the weights in lines of 128 bytes. */
        tiling->strip_bytes = KL_MAX(tiling->strip_bytes,
                                     KL_ROUND_UP(layout.header_bytes + tiling->code_bytes[i], 128));
    }
}

/* Whether L2 should hold the weights as long as anything else, for the tiles that read them again.
 * In a short prompt those run together, and the room is better left to the activations. */
static bool keeps_weights(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling) {
    if (matmul->experts.tiles) return tiling->groups > NARROW_GROUPS;
    if (matmul->rows > 256) return matmul->rows > 1024;
    return row_tiles(matmul, tiling->groups) > 1 || matmul->rows > 8 * NARROW_GROUPS;
}

/* Gives every block the same number of tiles, and as many stages as fit and can be used. */
static void fill_in_launch(kl_matmul_choice *choice, const kl_matmul_arguments *matmul,
                           kl_kernel_set set, int32_t most_blocks, int32_t ring_bytes) {
    assert(choice->variant); /* variants.h has one for every type */
    kl_matmul_tiling *tiling = &choice->tiling;
    describe_stage(tiling, matmul, choice->variant->chunk);
    const int32_t cluster = tiling->cluster_across * tiling->cluster_down;
    const int32_t tiles = tile_count(matmul, tiling), passes = KL_CEIL_DIV(tiles, most_blocks);
    const int32_t stage_bytes = tiling->strips * tiling->strip_bytes +
                                tiling->groups * KL_MIN(matmul->rows, 8) * tiling->chunk * 2;
    const int32_t mailboxes =
        tiling->relays > 1 ? tiling->strips * tiling->groups * MAILBOX_BYTES : 0;
    if (set == KL_MMA_KERNELS)
        ring_bytes = KL_MIN(ring_bytes, KL_MMA_SHARED_BYTES - KL_GPU_RING_HEADER - mailboxes);
    const int32_t usable = KL_MIN(passes * (matmul->inputs / tiling->chunk), MAX_STAGES);
    tiling->stages = KL_MAX(KL_MIN(ring_bytes / stage_bytes, usable), KL_MAX(tiling->relays, 2));
    choice->blocks =
        matmul->experts.tiles ? KL_MIN(tiles, most_blocks) : KL_CEIL_DIV(tiles, passes);
    choice->blocks = KL_ROUND_UP(choice->blocks, cluster);
    tiling->across =
        KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips) / tiling->cluster_across;
    tiling->down = matmul->experts.tiles ? matmul->experts.count
                                         : row_tiles(matmul, tiling->groups) / tiling->cluster_down;
    tiling->keeps_weights = keeps_weights(matmul, tiling);
    choice->shared_bytes = KL_GPU_RING_HEADER + tiling->stages * stage_bytes + mailboxes;
}

/* The longest chunk up to `chunk` that divides the inputs. A quantized type has no choice. */
static const kl_matmul_variant *find_narrow(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                            int32_t chunk, int32_t groups) {
    const kl_dtype dtype = first_type(matmul);
    const kl_matmul_variant *best = NULL;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (variant->kind != KL_NARROW || !kl_variant_takes(variant, &matmul->weights) ||
            variant->groups != groups)
            continue;
        if (kl_dtype_is_quantized(dtype)) return variant;
        if (variant->chunk > chunk || matmul->inputs % variant->chunk) continue;
        if (!best || variant->chunk > best->chunk) best = variant;
    }
    return best;
}

/* `block_bytes` are a block's weights. A lone strip may have more bytes of inputs than of those. */
static int32_t narrow_ring_bytes(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                                 int64_t block_bytes) {
    const bool is_tall = tiling->groups == NARROW_GROUPS, is_small = block_bytes <= THIRD_RING;
    if (block_bytes > WHOLE_RING) return is_tall ? 170 * KIB : WHOLE_RING;
    if (tiling->strips > 1) return is_tall && block_bytes <= HALF_RING ? THIRD_RING : HALF_RING;
    if (matmul->rows == 1) return HALF_RING;
    if (tiling->groups == 1) return is_small ? 56 * KIB : 84 * KIB;
    const int64_t all_bytes = block_bytes + (int64_t)tiling->groups * 16 * matmul->inputs;
    return all_bytes > WHOLE_RING ? WHOLE_RING : all_bytes > 160 * KIB ? 140 * KIB : HALF_RING;
}

/* Few rows only have to stream the weights, so this spreads the strips evenly over the GPU. A short
 * matmul takes half rings, so that the next one starts to load beside it as its blocks end. */
static kl_matmul_choice choose_narrow(const kl_matmul_arguments *matmul, int32_t groups,
                                      kl_kernel_set set, int32_t multiprocessors) {
    const bool has_experts = matmul->experts.tiles;
    const int32_t all_strips = matmul->outputs / KL_GPU_STRIP * row_tiles(matmul, groups);
    const int32_t passes = KL_CEIL_DIV(all_strips, multiprocessors * NARROW_STRIPS);
    kl_matmul_tiling tiling = {.strips = KL_CEIL_DIV(all_strips, multiprocessors * passes),
                               .groups = groups <= 2 ? groups : NARROW_GROUPS,
                               .relays = 1,
                               .cluster_across = 1,
                               .cluster_down = 1};
    const int64_t block_bytes =
        (int64_t)passes * tiling.strips * matmul->weights.parts[0].strip_bytes;
    const bool is_long = block_bytes > (tiling.groups == 4 ? 400 : 800) * KIB;
    /* Blocks that end after one tile even out, which a second pass over their own tiles does not.
     */
    const bool in_waves = set == KL_HOPPER_KERNELS && passes == 2 && !has_experts &&
                          matmul->rows > 1 && groups <= 2 && first_type(matmul) == KL_BF16 &&
                          matmul->inputs % LONG_CHUNK == 0;
    const bool halves = set == KL_HOPPER_KERNELS && !is_long && !in_waves &&
                        block_bytes > HALF_RING && tiling.strips > 1 &&
                        (tiling.groups == 1 || (tiling.strips == 2 && !has_experts));
    /* Fewer blocks leave some multiprocessors to the next kernel's. */
    const bool gathers = set == KL_HOPPER_KERNELS && !has_experts && matmul->rows > 1 &&
                         groups == 1 && tiling.strips > 1 && block_bytes <= HALF_RING &&
                         first_type(matmul) == KL_BF16 && matmul->inputs % LONG_CHUNK == 0;
    if (gathers) tiling.strips = KL_MAX(tiling.strips, 4);
    if (halves && tiling.groups == 4) {
        tiling.groups = 2;
    } else if (halves) {
        tiling.strips = KL_CEIL_DIV(tiling.strips, 2);
    }
    tiling.band = has_experts ? 1 : row_tiles(matmul, tiling.groups);
    const int32_t warp_groups = tiling.groups == 4 && tiling.strips > 1 ? 2 : 1;
    const int32_t chunk = in_waves || gathers                    ? LONG_CHUNK
                          : tiling.strips > 3 || warp_groups > 1 ? 128
                                                                 : 256;
    kl_matmul_choice choice = {
        .variant = find_narrow(matmul, set, chunk, warp_groups),
        .tiling = tiling,
        .threads = 32 * (tiling.strips * tiling.groups / warp_groups + 3),
    };
    const int32_t ring_bytes =
        !halves ? narrow_ring_bytes(matmul, &tiling, block_bytes)
        : matmul->rows == 1 && tiling.strips == 1 && matmul->inputs <= LONG_CHAIN ? THIRD_RING
                                                                                  : HALF_RING;
    fill_in_launch(&choice, matmul, set, halves || in_waves ? 2 * multiprocessors : multiprocessors,
                   ring_bytes);
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

/* Here the warps' instructions count as much as the bytes, so a multiprocessor has about a dozen at
 * work. A relay takes its weights slowly, and leaves the room for the next matmul's ring. A long
 * chain's ring is only large enough to keep three of its blocks off one multiprocessor. */
static kl_matmul_choice choose_narrow_quantized(const kl_matmul_arguments *matmul, int32_t groups,
                                                kl_kernel_set set, int32_t multiprocessors) {
    kl_matmul_tiling tiling = {
        .groups = groups <= 2 ? groups : NARROW_GROUPS, .cluster_across = 1, .cluster_down = 1};
    const int32_t down = row_tiles(matmul, tiling.groups),
                  all_strips = matmul->outputs / KL_GPU_STRIP * down;
    const bool is_long_chain = groups == 1 && all_strips <= 2 * multiprocessors;
    const int32_t most_strips = set == KL_MMA_KERNELS ? MMA_QUANTIZED_STRIPS : QUANTIZED_STRIPS;
    const int32_t passes = KL_CEIL_DIV(all_strips, multiprocessors * most_strips);
    tiling.strips = is_long_chain ? 1 : KL_CEIL_DIV(all_strips, multiprocessors * passes);
    tiling.relays = tiling.strips == 1 ? 4 : tiling.strips <= 3 ? 3 : tiling.strips <= 5 ? 2 : 1;
    tiling.band = matmul->experts.tiles ? 1 : down;
    const int32_t warp_groups = tiling.groups == 2 && tiling.strips == 2 ? 1 : tiling.groups;
    const int32_t chains = tiling.strips * tiling.groups / warp_groups;
    kl_matmul_choice choice = {.variant = find_narrow(matmul, set, 0, warp_groups),
                               .tiling = tiling,
                               .threads = 32 * (chains * tiling.relays + 3)};
    const int32_t ring_bytes = tiling.groups == NARROW_GROUPS ? WHOLE_RING - 24 * KIB
                               : tiling.relays == 1           ? 140 * KIB
                               : !is_long_chain               ? (tiling.groups > 1  ? 88
                                                                 : matmul->rows > 1 ? 56
                                                                                    : 44) *
                                                      KIB
                               : matmul->inputs > LONG_CHAIN ? 84 * KIB
                                                             : 66 * KIB;
    fill_in_launch(&choice, matmul, set, is_long_chain ? 2 * multiprocessors : multiprocessors,
                   ring_bytes);
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

/* Clusters of four do not fill every group of multiprocessors. */
static int32_t usable_multiprocessors(const kl_matmul_tiling *tiling, int32_t multiprocessors) {
    const int32_t cluster = tiling->cluster_across * tiling->cluster_down;
    assert(cluster > 0);
    return (cluster == 4 ? multiprocessors * 10 / 11 : multiprocessors) / cluster * cluster;
}

static bool clusters_fit(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                         int32_t multiprocessors) {
    return KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips) % tiling->cluster_across ==
               0 &&
           (matmul->experts.tiles ? 1 : row_tiles(matmul, tiling->groups)) % tiling->cluster_down ==
               0 &&
           usable_multiprocessors(tiling, multiprocessors) > 0;
}

static bool is_direct(const kl_matmul_variant *variant) {
    return variant->kind == KL_DIRECT || variant->kind == KL_DIRECT_HEADS;
}

static int32_t passes_of(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                         int32_t multiprocessors) {
    return KL_CEIL_DIV(tile_count(matmul, tiling), usable_multiprocessors(tiling, multiprocessors));
}

/* A wide warpgroup makes its next fragments only while the other one multiplies. */
static double multiplying_cycles(const kl_matmul_variant *variant, const kl_matmul_tiling *tiling) {
    const double rows = 8.0 * tiling->groups, products = tiling->strips * rows / 8;
    if (is_direct(variant)) return products;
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
    const double busy = (double)tile_count(matmul, tiling) / passes / multiprocessors;
    const int32_t readers = matmul->experts.tiles ? 1 : row_tiles(matmul, tiling->groups);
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
    kl_matmul_tiling tiling = {.strips = is_direct(variant) ? variant->strips : 4 * warpgroups,
                               .groups = variant->groups * (is_direct(variant) ? warpgroups : 1),
                               .relays = 1,
                               .cluster_across = 1 + shape / 2 % 2,
                               .cluster_down = 1 + shape / 4};
    tiling.band = KL_MAX(BAND_BYTES / (16 * tiling.groups) / inputs, 4) / tiling.cluster_down;
    return tiling;
}

/* `kinds` has a bit for each kind of variant to choose from. */
static kl_matmul_choice choose_wide(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                    int32_t multiprocessors, unsigned kinds) {
    kl_matmul_choice best = {.threads = WIDE_THREADS};
    const int32_t shapes = set == KL_HOPPER_KERNELS ? 8 : 2; /* the others are clusters */
    double least_cycles = INFINITY;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (!(kinds >> variant->kind & 1) || !kl_variant_takes(variant, &matmul->weights) ||
            variant->groups < matmul->experts.most_groups) {
            continue;
        }
        for (int32_t shape = 0; shape < shapes; shape++) {
            const kl_matmul_tiling tiling = tiling_of(variant, shape, matmul->inputs);
            if (!clusters_fit(matmul, &tiling, multiprocessors)) continue;
            const double cycles = wide_cycles(matmul, variant, &tiling, multiprocessors);
            if (cycles >= least_cycles) continue;
            least_cycles = cycles;
            best.variant = variant;
            best.tiling = tiling;
        }
    }
    if (!best.variant) return best;
    if (is_direct(best.variant) &&
        best.variant->strips * best.variant->groups <= 8 * KL_DIRECT_LIGHT_STRIPS)
        best.threads = 64 + 128 * best.tiling.groups / best.variant->groups;
    fill_in_launch(&best, matmul, set, usable_multiprocessors(&best.tiling, multiprocessors),
                   WHOLE_RING);
    return best;
}

kl_matmul_choice kl_choose_matmul(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                  int32_t multiprocessors) {
    const int32_t groups =
        matmul->experts.tiles ? matmul->experts.most_groups : KL_CEIL_DIV(matmul->rows, 8);
    if (!kl_dtype_is_quantized(first_type(matmul))) {
        return groups <= NARROW_GROUPS
                   ? choose_narrow(matmul, groups, set, multiprocessors)
                   : choose_wide(matmul, set, multiprocessors,
                                 1U << KL_WIDE | (matmul->experts.tiles ? 0 : 1U << KL_DIRECT));
    }
    return groups <= (matmul->experts.tiles ? NARROW_GROUPS : KL_MOST_NARROW_ROWS / 8)
               ? choose_narrow_quantized(matmul, groups, set, multiprocessors)
               : choose_wide(matmul, set, multiprocessors, 1U << KL_WIDE);
}

kl_matmul_prefetch kl_choose_prefetch(const kl_matmul_arguments *matmul,
                                      const kl_matmul_choice *choice) {
    const kl_matmul_tiling *tiling = &choice->tiling;
    const kl_gpu_weights *weights = &matmul->weights;
    const int32_t stride = weights->parts[0].strip_bytes;
    const int32_t held = tiling->stages * (tiling->header_bytes[0] + tiling->code_bytes[0]);
    const int32_t count =
        KL_MIN((int32_t)(weights->expert_bytes / (size_t)stride), choice->blocks * tiling->strips);
    /* Only a widening matrix gains from more, and only while the rows leave L2 room for it. */
    const int32_t share =
        matmul->outputs <= 4 * matmul->inputs || kl_dtype_is_quantized(first_type(matmul)) ? 0
        : tiling->groups == 1 && matmul->rows > 1                                          ? 6
                                                                                           : 12;
    const int32_t wanted = share ? (int32_t)(weights->expert_bytes / (size_t)share) : 0;
    const int32_t total = KL_MIN(KL_MAX(wanted, PREFETCH_BYTES), 4 * PREFETCH_BYTES);
    const int32_t bytes = KL_MIN(stride - held, total / count / 512 * 512);
    if (!share &&
        weights->expert_bytes >
            LARGE_MATRIX_BYTES / (tiling->groups == 1 && matmul->rows > 1 ? 2U : 1U) &&
        matmul->inputs > matmul->outputs)
        return (kl_matmul_prefetch){0};
    if (choice->variant->kind != KL_NARROW ||
        (tiling->relays > 1 && (tiling->strips == 1 || tiling->groups > 1)) || bytes <= 0)
        return (kl_matmul_prefetch){0};
    return (kl_matmul_prefetch){
        .first = weights->data + held, .count = count, .stride = stride, .bytes = bytes};
}

kl_matmul_choice kl_choose_heads_matmul(const kl_matmul_arguments *matmul,
                                        int32_t multiprocessors) {
    if (matmul->rows < LEAST_HEADS_ROWS) return (kl_matmul_choice){0};
    return choose_wide(matmul, KL_HOPPER_KERNELS, multiprocessors, 1U << KL_DIRECT_HEADS);
}

/* Twice the average, since a tile that is too high costs less than reading the weights again. */
int32_t kl_choose_expert_tile_groups(int32_t rows) {
    int32_t groups = 1;
    while (groups < 16 && 8 * groups < 2 * rows) groups *= 2;
    return groups;
}
