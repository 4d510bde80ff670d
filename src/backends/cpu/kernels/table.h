/* The initializer of a kl_cpu_kernels, for the instruction set that the file is compiled for. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_TABLE_H
#define KEEL_BACKENDS_CPU_KERNELS_TABLE_H

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/experts.h"
#include "backends/cpu/kernels/float_matmul.h"
#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/peaks.h"
#include "backends/cpu/kernels/quantized_matmul.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/replay.h"
#include "backends/cpu/kernels/sampler.h"

_Static_assert(KL_WIDEST_PANEL % PANEL == 0, "a panel must fit the scratch space");
_Static_assert(WIDEST_TILE *LANES <= KL_CACHE_OVERREAD,
               "a tile must fit the slack after the pages");

static const kl_product_kernels FLOAT_PRODUCTS = {stage_floats, multiply_floats, rehearse_floats};
static const kl_product_kernels QUANTIZED_PRODUCTS = {stage_levels, multiply_quantized,
                                                      rehearse_quantized};
static const kl_product_kernels HOPPER_PRODUCTS = {stage_operands, hopper_matmul, NULL};
static const kl_product_kernels AMPERE_PRODUCTS = {stage_operands, ampere_matmul, NULL};

#define KERNEL_TABLE(quantized_products)                                                           \
    {                                                                                              \
        .panel_width = PANEL, .tile_height = TILE_HEIGHT, .pack_panel = pack_panel,                \
        .unpack_row = unpack_row,                                                                  \
        .profiles =                                                                                \
            {[KL_PORTABLE] = {&FLOAT_PRODUCTS, (quantized_products), to_cache, attend_split},      \
             [KL_HOPPER] = {&HOPPER_PRODUCTS, &HOPPER_PRODUCTS, replay_to_cache, hopper_split},    \
             [KL_AMPERE] = {&AMPERE_PRODUCTS, &AMPERE_PRODUCTS, replay_to_cache, ampere_split}},   \
        .swiglu = swiglu, .head_norm = head_norm, .find_turns = find_turns, .rotate = rotate,      \
        .fold_split = fold_split, .split_gate = split_gate, .apply_gate = apply_gate,              \
        .convolve = convolve, .delta_rule = delta_rule, .route = route, .combine = combine,        \
        .sample = sample, .read_through = read_through                                             \
    }

#endif
