/* Writes the layout that kernels/portable/matmul_arguments.h describes. */
#include "backends/gpu/portable_packer.h"

#include <assert.h>

#include "backends/gpu/kernels/portable/matmul_arguments.h"

enum { PIECE_BYTES = 16 };

static kl_packed_form form_of(kl_dtype dtype, int32_t columns) {
    return kl_packed_form_of(*kl_dtype_quantization(dtype), kl_gpu_padded(columns) / KL_MATMUL_RUN);
}

static size_t strip_bytes(kl_dtype dtype, int32_t columns) {
    const size_t bytes = (size_t)form_of(dtype, columns).strip_bytes;
    assert(bytes == KL_GPU_STRIP * kl_dtype_bytes(dtype, (size_t)kl_gpu_padded(columns)));
    return bytes;
}

/* One run of one row, unpacked. */
typedef struct unpacked_run {
    uint8_t codes[KL_MATMUL_RUN];
    uint64_t scales, mins;
} unpacked_run;

/* Copies the part of `block` that lies in the run. Both start at the columns given. */
static void take_block(unpacked_run *run, int32_t run_start, const kl_block *block,
                       int32_t block_start, const kl_packed_form *form) {
    const kl_quantization *type = &form->type;
    const int32_t start = KL_MAX(run_start, block_start),
                  count = KL_MIN(type->block, KL_MATMUL_RUN);
    memcpy(run->codes + (start - run_start), block->codes + (start - block_start), (size_t)count);
    const int32_t first_field = (start - run_start) / type->group;
    const int32_t first_group = (start - block_start) / type->group;
    for (int32_t i = 0; i < count / type->group; i++) {
        const int32_t shift = (first_field + i) * form->field_bits, group = first_group + i;
        run->scales |= (uint64_t)(type->scale_bits ? block->scales[group] : block->scale_unit)
                       << shift;
        run->mins |= (uint64_t)(type->scale_bits ? block->mins[group] : block->min_unit) << shift;
    }
}

/* Takes `bits` bits of each code, from bit `lowest` on. `pieces` is this row's first. */
static void pack_plane(char *pieces, const uint8_t *codes, int32_t lowest, int32_t bits) {
    const uint32_t mask = ((1U << bits) - 1) * 0x01010101U;
    for (int32_t index = 0; index < 4 * bits; index++) {
        uint32_t word = 0, four;
        for (int32_t shift = 0; shift < 8; shift += bits, codes += sizeof four) {
            memcpy(&four, codes, sizeof four);
            word |= (four >> lowest & mask) << shift;
        }
        memcpy(pieces + index / 4 * KL_GPU_STRIP * PIECE_BYTES + index % 4 * 4, &word, sizeof word);
    }
}

static void pack_run(char *tile, int32_t row, const unpacked_run *run, const kl_packed_form *form) {
    const int32_t bits = form->type.code_bits, low = kl_low_plane(bits);
    pack_plane(tile + row * PIECE_BYTES, run->codes, 0, low);
    pack_plane(tile + (low * KL_GPU_STRIP + row) * PIECE_BYTES, run->codes, low, bits - low);
    char *scales = tile + bits * KL_GPU_STRIP * PIECE_BYTES + row * form->field_bytes;
    memcpy(scales, &run->scales, (size_t)form->field_bytes);
    if (form->type.has_min)
        memcpy(scales + KL_GPU_STRIP * form->field_bytes, &run->mins, (size_t)form->field_bytes);
}

static void pack_units(uint16_t *units, int32_t index, int32_t row, const kl_block *block,
                       bool has_min) {
    units += index * KL_GPU_STRIP * (1 + has_min) + row;
    units[0] = block->scale_unit;
    if (has_min) units[KL_GPU_STRIP] = block->min_unit;
}

static void pack_row(char *packed, const kl_gpu_strip *strip, int32_t row,
                     const kl_packed_form *form) {
    const kl_quantization *type = &form->type;
    const char *stored = strip->rows[row];
    kl_block block = {0};
    int32_t next_block = 0; /* the column that it starts at */
    for (int32_t start = 0; start < strip->columns; start += KL_MATMUL_RUN) {
        unpacked_run run = {0};
        if (next_block > start) take_block(&run, start, &block, next_block - type->block, form);
        for (; next_block < KL_MIN(start + KL_MATMUL_RUN, strip->columns);
             next_block += type->block) {
            kl_unpack_block(&block, strip->dtype, stored);
            stored += kl_dtype_size(strip->dtype);
            take_block(&run, start, &block, next_block, form);
            if (!type->scale_bits) continue;
            pack_units((void *)(packed + form->units_offset), next_block / type->block, row, &block,
                       type->has_min);
        }
        pack_run(packed + start / KL_MATMUL_RUN * form->tile_bytes, row, &run, form);
    }
}

static void pack(void *packed, const kl_gpu_strip *strip) {
    const kl_packed_form form = form_of(strip->dtype, strip->columns);
    for (int32_t row = 0; row < KL_GPU_STRIP; row++) {
        if (strip->rows[row]) pack_row(packed, strip, row, &form);
    }
}

const kl_gpu_packer kl_portable_packer = {strip_bytes, pack};
