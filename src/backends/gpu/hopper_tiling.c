#include "backends/gpu/hopper_tiling.h"

#include <assert.h>

#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/kernels/variants.h"

#define VARIANT(kind, file, type, dtype, wide, chunk, height, groups)                              \
    {#kind "_" #file, #kind "_" #type "_" #chunk "_" #height, wide, dtype, chunk, groups},
#define NARROW(type, chunk, groups)                                                                \
    VARIANT(narrow, floats, type, KL_##type, false, chunk, groups, groups)
#define WIDE(type, chunk, rows)                                                                    \
    VARIANT(wide, floats, type, KL_##type, true, chunk, rows, (rows) / 8)
#define NARROW_QUANTIZED(chunk, groups)                                                            \
    VARIANT(narrow, quantized, quantized, KL_DTYPE_COUNT, false, chunk, groups, groups)
#define WIDE_QUANTIZED(chunk, rows)                                                                \
    VARIANT(wide, quantized, quantized, KL_DTYPE_COUNT, true, chunk, rows, (rows) / 8)

/* clang-format off */
static const kl_matmul_variant HOPPER_VARIANTS[] = {
    KL_NARROW_FLOAT_MATMULS(NARROW) KL_NARROW_QUANTIZED_MATMULS(NARROW_QUANTIZED)
    KL_HOPPER_WIDE_FLOAT_MATMULS(WIDE) KL_HOPPER_WIDE_QUANTIZED_MATMULS(WIDE_QUANTIZED)
    {0}};
static const kl_matmul_variant MMA_VARIANTS[] = {
    KL_NARROW_FLOAT_MATMULS(NARROW) KL_NARROW_QUANTIZED_MATMULS(NARROW_QUANTIZED)
    KL_MMA_WIDE_FLOAT_MATMULS(WIDE) KL_MMA_WIDE_QUANTIZED_MATMULS(WIDE_QUANTIZED)
    {0}};
/* clang-format on */
_Static_assert(KL_MAX(KL_COUNT(HOPPER_VARIANTS), KL_COUNT(MMA_VARIANTS)) <= KL_MAX_MATMUL_VARIANTS,
               "raise the limit");

/* The sizes come from searching whole steps of three Qwen3 shapes on an H100. */
enum {
    KIB = 1024,
    NARROW_GROUPS = 4,
    NARROW_STRIPS = 5,
    QUANTIZED_STRIPS = 10,
    MMA_QUANTIZED_STRIPS = 8, /* of which two stages fit */
    CLUSTER_CYCLES = 1000,    /* to start and end one */
    LONG_CHAIN = 4096,        /* inputs */
    EXPANSION_CYCLES = 120,   /* for one step of a quantized type, in the wide kernel */
    MAX_STAGES = 32,
    MAILBOX_BYTES = 512, /* the sums of a strip and a group */
    WHOLE_RING = 216 * KIB,
    HALF_RING = 110 * KIB, /* leaves room for another block */
    WIDE_THREADS = 384,
    BAND_BYTES = 12 << 20,
    PREFETCH_BYTES = 4 << 20,
    LOAD_BYTES_PER_CYCLE = 30 /* from L2 to one multiprocessor */
};

const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set) {
    return set == KL_HOPPER_KERNELS ? HOPPER_VARIANTS : MMA_VARIANTS;
}

bool kl_variant_takes(const kl_matmul_variant *variant, kl_dtype dtype) {
    return variant->dtype == (kl_dtype_is_quantized(dtype) ? KL_DTYPE_COUNT : dtype);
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
    choice->shared_bytes = KL_GPU_RING_HEADER + tiling->stages * stage_bytes + mailboxes;
}

/* The longest chunk up to `chunk` that divides the inputs. A quantized type has no choice. */
static const kl_matmul_variant *find_narrow(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                            int32_t chunk, int32_t groups) {
    const kl_dtype dtype = first_type(matmul);
    const kl_matmul_variant *best = NULL;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (variant->wide || !kl_variant_takes(variant, dtype) || variant->groups != groups)
            continue;
        if (kl_dtype_is_quantized(dtype)) return variant;
        if (variant->chunk > chunk || matmul->inputs % variant->chunk) continue;
        if (!best || variant->chunk > best->chunk) best = variant;
    }
    return best;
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
    const bool halves = set == KL_HOPPER_KERNELS && !is_long && block_bytes > HALF_RING &&
                        tiling.strips > 1 &&
                        (tiling.groups == 1 || (tiling.strips == 2 && !has_experts));
    if (halves && tiling.groups == 4) {
        tiling.groups = 2;
    } else if (halves) {
        tiling.strips = KL_CEIL_DIV(tiling.strips, 2);
    }
    tiling.band = has_experts ? 1 : row_tiles(matmul, tiling.groups);
    const int32_t warp_groups = tiling.groups == 4 && tiling.strips > 1 ? 2 : 1;
    kl_matmul_choice choice = {
        .variant =
            find_narrow(matmul, set, tiling.strips > 3 || warp_groups > 1 ? 128 : 256, warp_groups),
        .tiling = tiling,
        .threads = 32 * (tiling.strips * tiling.groups / warp_groups + 3),
    };
    fill_in_launch(&choice, matmul, set, halves ? 2 * multiprocessors : multiprocessors,
                   halves || block_bytes <= WHOLE_RING ? HALF_RING : WHOLE_RING);
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

/* Here the warps' instructions count as much as the bytes, so a multiprocessor has about a dozen at
 * work. A relay takes its weights slowly, and leaves the room for the next matmul's ring. */
static kl_matmul_choice choose_narrow_quantized(const kl_matmul_arguments *matmul, int32_t groups,
                                                kl_kernel_set set, int32_t multiprocessors) {
    kl_matmul_tiling tiling = {
        .groups = groups <= 2 ? groups : NARROW_GROUPS, .cluster_across = 1, .cluster_down = 1};
    const int32_t down = row_tiles(matmul, tiling.groups),
                  all_strips = matmul->outputs / KL_GPU_STRIP * down;
    const bool is_long_chain = groups == 1 && all_strips <= 2 * multiprocessors &&
                               (matmul->inputs > LONG_CHAIN || matmul->rows > 1);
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
                                                              : tiling.groups * 44 * KIB;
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
    return matmul->outputs / KL_GPU_STRIP % (tiling->strips * tiling->cluster_across) == 0 &&
           (matmul->experts.tiles ? 1 : row_tiles(matmul, tiling->groups)) % tiling->cluster_down ==
               0 &&
           usable_multiprocessors(tiling, multiprocessors) > 0;
}

/* A tile's step takes as long as its tensor cores or its loads need, whichever is more. A
 * warpgroup expands its next weights only while the other one multiplies. */
static double wide_cycles(const kl_matmul_arguments *matmul, const kl_matmul_tiling *tiling,
                          int32_t multiprocessors) {
    const int32_t passes =
        KL_CEIL_DIV(tile_count(matmul, tiling), usable_multiprocessors(tiling, multiprocessors));
    const double steps = matmul->inputs / 16.0, rows = 8.0 * tiling->groups;
    const double expanding = kl_dtype_is_quantized(first_type(matmul))
                                 ? EXPANSION_CYCLES * (8 + tiling->strips) / 16.0
                                 : 0;
    const double multiplying = KL_MAX(tiling->strips * rows / 8, expanding + rows / 2);
    const double loading =
        (tiling->strips * (matmul->weights.parts[0].strip_bytes / steps) / tiling->cluster_down +
         32 * rows / tiling->cluster_across) /
        LOAD_BYTES_PER_CYCLE;
    const double finishing = 1000 + 30 * rows;
    const double gathering = tiling->cluster_across * tiling->cluster_down > 1 ? CLUSTER_CYCLES : 0;
    return gathering + passes * (steps * KL_MAX(multiplying, loading) + finishing);
}

static kl_matmul_choice choose_wide(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                    int32_t multiprocessors) {
    kl_matmul_choice best = {.threads = WIDE_THREADS};
    const int32_t shapes = set == KL_HOPPER_KERNELS ? 8 : 2; /* the others are clusters */
    double least_cycles = INFINITY;
    for (const kl_matmul_variant *variant = kl_matmul_variants(set); variant->name; variant++) {
        if (!variant->wide || !kl_variant_takes(variant, first_type(matmul)) ||
            variant->groups < matmul->experts.most_groups) {
            continue;
        }
        for (int32_t shape = 0; shape < shapes; shape++) {
            const int32_t band = BAND_BYTES / (16 * variant->groups) / matmul->inputs;
            kl_matmul_tiling tiling = {.strips = shape % 2 ? 8 : 4,
                                       .groups = variant->groups,
                                       .relays = 1,
                                       .cluster_across = 1 + shape / 2 % 2,
                                       .cluster_down = 1 + shape / 4};
            tiling.band = KL_MAX(band, 4) / tiling.cluster_down;
            if (!clusters_fit(matmul, &tiling, multiprocessors)) continue;
            const double cycles = wide_cycles(matmul, &tiling, multiprocessors);
            if (cycles >= least_cycles) continue;
            least_cycles = cycles;
            best.variant = variant;
            best.tiling = tiling;
        }
    }
    fill_in_launch(&best, matmul, set, usable_multiprocessors(&best.tiling, multiprocessors),
                   WHOLE_RING);
    return best;
}

kl_matmul_choice kl_choose_matmul(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                  int32_t multiprocessors) {
    const int32_t groups =
        matmul->experts.tiles ? matmul->experts.most_groups : KL_CEIL_DIV(matmul->rows, 8);
    if (!kl_dtype_is_quantized(first_type(matmul))) {
        return groups <= NARROW_GROUPS ? choose_narrow(matmul, groups, set, multiprocessors)
                                       : choose_wide(matmul, set, multiprocessors);
    }
    return groups <= (matmul->experts.tiles ? 1 : 3) * NARROW_GROUPS
               ? choose_narrow_quantized(matmul, groups, set, multiprocessors)
               : choose_wide(matmul, set, multiprocessors);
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
    const int32_t share = matmul->outputs <= 4 * matmul->inputs ? 0 : tiling->groups == 1 ? 6 : 12;
    const int32_t wanted = share ? (int32_t)(weights->expert_bytes / (size_t)share) : 0;
    const int32_t total = KL_MIN(KL_MAX(wanted, PREFETCH_BYTES), 4 * PREFETCH_BYTES);
    const int32_t bytes = KL_MIN(stride - held, total / count / 512 * 512);
    if (choice->variant->wide || tiling->relays > 1 || bytes <= 0) return (kl_matmul_prefetch){0};
    return (kl_matmul_prefetch){weights->data + held, count, stride, bytes};
}

/* Twice the average, since a tile that is too high costs less than reading the weights again. */
int32_t kl_choose_expert_tile_groups(int32_t rows) {
    int32_t groups = 1;
    while (groups < 16 && 8 * groups < 2 * rows) groups *= 2;
    return groups;
}
