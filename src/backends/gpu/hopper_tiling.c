#include "backends/gpu/hopper_tiling.h"

#include <assert.h>

#include "backends/gpu/kernels/variants.h"
#include "base/sizes.h"

#define NARROW(type, chunk, groups)                                                                \
    {"hopper_narrow_" #type "_" #chunk "_" #groups, false, KL_##type, chunk, groups},
#define WIDE(type, chunk, rows)                                                                    \
    {"hopper_wide_" #type "_" #chunk "_" #rows, true, KL_##type, chunk, (rows) / 8},

const kl_matmul_variant kl_matmul_variants[] = {KL_NARROW_MATMULS(NARROW) KL_WIDE_MATMULS(WIDE){0}};
_Static_assert(KL_COUNT(kl_matmul_variants) <= KL_MAX_MATMUL_VARIANTS, "raise the limit");

/* The sizes come from searching whole steps of three Qwen3 shapes on an H100. */
enum {
    KIB = 1024,
    NARROW_ROWS = 32,
    NARROW_STRIPS = 5,
    MAX_STAGES = 32,
    WHOLE_RING = 216 * KIB,
    HALF_RING = 110 * KIB, /* leaves room for another block */
    WIDE_THREADS = 384,
    BAND_BYTES = 12 << 20,
    PREFETCH_BYTES = 4 << 20,
    LOAD_BYTES_PER_CYCLE = 44 /* from L2 to one multiprocessor */
};

static int32_t strip_bytes(kl_dtype dtype, int32_t inputs) {
    return inputs * KL_GPU_STRIP * (int32_t)kl_dtype_size(dtype);
}

static int32_t row_tiles(kl_matmul_sizes sizes, int32_t groups) {
    return KL_CEIL_DIV(sizes.rows, 8 * groups);
}

static int32_t tile_count(kl_matmul_sizes sizes, kl_matmul_tiling tiling) {
    return KL_CEIL_DIV(sizes.outputs / KL_GPU_STRIP, tiling.strips) *
           row_tiles(sizes, tiling.groups);
}

/* Gives every block the same number of tiles, and as many stages as fit and can be used. */
static void fill_in_launch(kl_matmul_choice *choice, kl_matmul_sizes sizes, int32_t most_blocks,
                           int32_t ring_bytes) {
    assert(choice->variant); /* variants.h has one for every type */
    kl_matmul_tiling *tiling = &choice->tiling;
    const int32_t chunk = choice->variant->chunk, tiles = tile_count(sizes, *tiling);
    const int32_t passes = KL_CEIL_DIV(tiles, most_blocks);
    const int32_t stage_bytes = tiling->strips * strip_bytes(sizes.dtype, chunk) +
                                tiling->groups * KL_MIN(sizes.rows, 8) * chunk * 2;
    const int32_t usable = KL_MIN(passes * (sizes.inputs / chunk), MAX_STAGES);
    tiling->stages = KL_MAX(KL_MIN(ring_bytes / stage_bytes, usable), 2);
    choice->blocks = KL_CEIL_DIV(tiles, passes);
    choice->shared_bytes = KL_GPU_RING_HEADER + tiling->stages * stage_bytes;
}

/* The longest chunk up to `chunk` that divides the inputs. */
static const kl_matmul_variant *find_narrow(kl_matmul_sizes sizes, int32_t chunk, int32_t groups) {
    const kl_matmul_variant *best = NULL;
    for (const kl_matmul_variant *variant = kl_matmul_variants; variant->name; variant++) {
        if (variant->wide || variant->dtype != sizes.dtype || variant->groups != groups) continue;
        if (variant->chunk > chunk || sizes.inputs % variant->chunk) continue;
        if (!best || variant->chunk > best->chunk) best = variant;
    }
    return best;
}

/* Few rows only have to stream the weights, so this spreads the strips evenly over the GPU. A short
 * matmul takes half rings, so that the next one starts to load beside it as its blocks end. */
static kl_matmul_choice choose_narrow(kl_matmul_sizes sizes, int32_t multiprocessors) {
    const int32_t all_strips = sizes.outputs / KL_GPU_STRIP;
    const int32_t passes = KL_CEIL_DIV(all_strips, multiprocessors * NARROW_STRIPS);
    kl_matmul_tiling tiling = {.strips = KL_CEIL_DIV(all_strips, multiprocessors * passes),
                               .groups = sizes.rows <= 8    ? 1
                                         : sizes.rows <= 16 ? 2
                                                            : 4};
    const int64_t block_bytes =
        (int64_t)passes * tiling.strips * strip_bytes(sizes.dtype, sizes.inputs);
    const bool is_long = block_bytes > (tiling.groups == 4 ? 400 : 800) * KIB;
    const bool halves = !is_long && block_bytes > HALF_RING && tiling.strips > 1 &&
                        (tiling.groups == 1 || tiling.strips == 2);
    if (halves && tiling.groups == 4) {
        tiling.groups = 2;
    } else if (halves) {
        tiling.strips = KL_CEIL_DIV(tiling.strips, 2);
    }
    tiling.band = row_tiles(sizes, tiling.groups);
    const int32_t warp_groups = tiling.groups == 4 && tiling.strips > 1 ? 2 : 1;
    kl_matmul_choice choice = {
        .variant =
            find_narrow(sizes, tiling.strips > 3 || warp_groups > 1 ? 128 : 256, warp_groups),
        .tiling = tiling,
        .threads = 32 * (tiling.strips * tiling.groups / warp_groups + 2),
    };
    fill_in_launch(&choice, sizes, halves ? 2 * multiprocessors : multiprocessors,
                   halves || block_bytes <= WHOLE_RING ? HALF_RING : WHOLE_RING);
    choice.blocks = KL_ROUND_UP(choice.blocks, tiling.band);
    return choice;
}

/* A tile's step takes as long as its tensor cores or its loads need, whichever is more. */
static double wide_cycles(kl_matmul_sizes sizes, kl_matmul_tiling tiling, int32_t multiprocessors) {
    const int32_t passes = KL_CEIL_DIV(tile_count(sizes, tiling), multiprocessors);
    const double rows = 8.0 * tiling.groups, multiplying = tiling.strips * rows / 8;
    const double loading =
        (tiling.strips * strip_bytes(sizes.dtype, 16) + 32 * rows) / LOAD_BYTES_PER_CYCLE;
    const double finishing = 1000 + 30 * rows;
    return passes * (sizes.inputs / 16.0 * KL_MAX(multiplying, loading) + finishing);
}

static kl_matmul_choice choose_wide(kl_matmul_sizes sizes, int32_t multiprocessors) {
    kl_matmul_choice best = {.threads = WIDE_THREADS};
    double least_cycles = INFINITY;
    for (const kl_matmul_variant *variant = kl_matmul_variants; variant->name; variant++) {
        for (int32_t strips = 4; variant->wide && variant->dtype == sizes.dtype && strips <= 8;
             strips += 4) {
            const int32_t band = BAND_BYTES / (16 * variant->groups) / sizes.inputs;
            const kl_matmul_tiling tiling = {
                .strips = strips, .groups = variant->groups, .band = KL_MAX(band, 4)};
            const double cycles = wide_cycles(sizes, tiling, multiprocessors);
            if (cycles >= least_cycles) continue;
            least_cycles = cycles;
            best.variant = variant;
            best.tiling = tiling;
        }
    }
    fill_in_launch(&best, sizes, multiprocessors, WHOLE_RING);
    return best;
}

kl_matmul_choice kl_choose_matmul(kl_matmul_sizes sizes, int32_t multiprocessors) {
    return sizes.rows <= NARROW_ROWS ? choose_narrow(sizes, multiprocessors)
                                     : choose_wide(sizes, multiprocessors);
}

kl_matmul_prefetch kl_choose_prefetch(const void *weights, kl_matmul_sizes sizes,
                                      const kl_matmul_choice *choice) {
    const int32_t stride = strip_bytes(sizes.dtype, sizes.inputs);
    const int32_t held = choice->tiling.stages * strip_bytes(sizes.dtype, choice->variant->chunk);
    const int32_t count =
        KL_MIN(sizes.outputs / KL_GPU_STRIP, choice->blocks * choice->tiling.strips);
    const int32_t bytes = KL_MIN(stride - held, PREFETCH_BYTES / count / 512 * 512);
    if (choice->variant->wide || bytes <= 0) return (kl_matmul_prefetch){0};
    return (kl_matmul_prefetch){(const char *)weights + held, count, stride, bytes};
}
