#include "backends/gpu/hopper_packing.h"

kl_fragment_layout kl_hopper_layout(kl_dtype dtype) {
    if (kl_dtype_is_quantized(dtype)) return kl_fragment_layout_of(*kl_dtype_quantization(dtype));
    return (kl_fragment_layout){
        .unit = KL_SLICE, .slice_bytes = (int32_t)kl_dtype_bytes(dtype, KL_SLICE) * KL_GPU_STRIP};
}

int32_t kl_hopper_strip_bytes(kl_dtype dtype, int32_t inputs) {
    const kl_fragment_layout layout = kl_hopper_layout(dtype);
    return KL_CEIL_DIV(inputs, layout.unit) * layout.header_bytes +
           inputs / KL_SLICE * layout.slice_bytes;
}

static size_t strip_bytes(kl_dtype dtype, int32_t columns) {
    return (size_t)kl_hopper_strip_bytes(dtype, kl_gpu_padded(columns));
}

/* One row's place in a unit. */
typedef struct unit_row {
    const kl_quantization *form;
    kl_fragment_layout layout;
    uint8_t *header;
    int32_t first_lane, side;
} unit_row;

static void pack_scale_code(const unit_row *to, int32_t factor, int32_t group, uint32_t code) {
    const int32_t lane = to->first_lane + group % 4;
    const int32_t bit = kl_string_index(to->layout, to->side, factor, group) * to->form->scale_bits;
    code <<= bit % 8;
    for (int32_t byte = bit / 8; code; byte++, code >>= 8)
        to->header[kl_string_offset(to->layout, lane, byte)] |= (uint8_t)code;
}

static void pack_factors(const unit_row *to, const kl_block *block, int32_t first_group) {
    for (int32_t factor = 0; factor < to->layout.factors; factor++) {
        const int32_t lane = to->first_lane + first_group;
        memcpy(to->header + kl_unit_offset(to->layout, lane, to->side, factor),
               factor ? &block->min_unit : &block->scale_unit, sizeof block->scale_unit);
        for (int32_t group = 0; to->form->scale_bits && group < to->layout.groups; group++)
            pack_scale_code(to, factor, group, factor ? block->mins[group] : block->scales[group]);
    }
}

/* A lane's four codes, one in the low bits of each byte. */
static uint32_t field_codes(const uint8_t *codes, bool has_table) {
    const uint32_t four = codes[0] | (uint32_t)codes[1] << 8 * kl_code_byte(has_table, 1, 0) |
                          (uint32_t)codes[8] << 8 * kl_code_byte(has_table, 0, 1) |
                          (uint32_t)codes[9] << 24;
    return has_table ? kl_exchanged_codes(four) : four;
}

static void pack_step(const unit_row *to, const uint8_t *codes, int32_t step) {
    const kl_fragment_layout layout = to->layout;
    uint8_t *slice = to->header + layout.header_bytes + step / 4 * layout.slice_bytes;
    const int32_t field = step % 4 * 2 + to->side;
    uint32_t fours[4];
    for (int32_t i = 0; i < 4; i++) fours[i] = field_codes(codes + 2 * i, to->form->has_table);
    for (int32_t done = 0; done < layout.code_bits;) {
        const kl_code_piece piece = kl_piece_of(layout, kl_field_word(layout, field), done);
        const uint32_t mask = 0x01010101U * ((1U << piece.bits) - 1);
        for (int32_t i = 0; i < 4; i++) {
            uint32_t *word =
                (void *)(slice + kl_word_offset(layout, to->first_lane + i, piece.word));
            *word |= (fours[i] >> done & mask) << (kl_field_shift(layout, field) + piece.shift);
        }
        done += piece.bits;
    }
}

static void pack(void *packed, const kl_gpu_strip *strip) {
    unit_row to = {.form = kl_dtype_quantization(strip->dtype),
                   .layout = kl_hopper_layout(strip->dtype)};
    const int32_t unit_bytes = kl_hopper_strip_bytes(strip->dtype, to.layout.unit);
    for (int32_t column = 0; column < strip->columns; column += to.form->block) {
        const int32_t within = column % to.layout.unit;
        const size_t offset = kl_dtype_bytes(strip->dtype, (size_t)column);
        to.header = (uint8_t *)packed + (size_t)(column / to.layout.unit) * (size_t)unit_bytes;
        for (int32_t row = 0; row < KL_GPU_STRIP; row++) {
            if (!strip->rows[row]) continue;
            kl_block block;
            kl_unpack_block(&block, strip->dtype, (const char *)strip->rows[row] + offset);
            to.first_lane = row % 8 * 4;
            to.side = row / 8;
            pack_factors(&to, &block, within / to.form->group);
            for (int32_t i = 0; i < to.form->block; i += 16)
                pack_step(&to, block.codes + i, (within + i) / 16);
        }
    }
}

const kl_gpu_packer kl_hopper_packer = {strip_bytes, pack};
