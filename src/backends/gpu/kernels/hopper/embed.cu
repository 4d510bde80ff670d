// The exact rows of a quantized embedding, from the layout that a tied head multiplies by. It is a
// step's first kernel.
#include "backends/gpu/kernels/hopper/fragments.h"
#include "backends/gpu/kernels/hopper/instructions.cuh"
#include "backends/gpu/kernels/quads.cuh"

static __constant__ uint8_t LEVELS[] = KL_LEVEL_TABLE;

struct Place {
    kl_quantization form;
    kl_fragment_layout layout;
    const uint8_t *header;
    int first_lane, side, column;

    // The scale (0) or the min (1).
    __device__ float factor(int which) const {
        const int group = column / form.group, lane = first_lane + group % 4;
        const float unit = kl_native_from_f16(
            *(const uint16_t *)(header + kl_unit_offset(layout, lane, side, which)));
        if (!form.scale_bits) return unit;
        const int bit = kl_string_index(layout, side, which, group) * form.scale_bits;
        const int low = header[kl_string_offset(layout, lane, bit / 8)];
        const int high = header[kl_string_offset(layout, lane, (bit + form.scale_bits - 1) / 8)];
        const int code = (low | high << 8) >> bit % 8 & (1 << form.scale_bits) - 1;
        return unit * (float)(code - (which ? 0 : form.scale_zero));
    }
    __device__ int level() const {
        const int lane = first_lane + column % 8 / 2, field = column % KL_SLICE / 16 * 2 + side;
        const uint8_t *bytes = header + layout.header_bytes +
                               column / KL_SLICE * layout.slice_bytes +
                               kl_code_byte(form.has_table, column % 2, column / 8 % 2);
        int code = 0, done = 0;
        FOR_UNROLLED (int i = 0; i < KL_MOST_CODE_PIECES; i++) {
            const kl_code_piece piece = kl_piece_of(layout, kl_field_word(layout, field), done);
            const int byte = piece.bits ? bytes[kl_word_offset(layout, lane, piece.word)] : 0;
            code |= (byte >> kl_field_shift(layout, field) + piece.shift & (1 << piece.bits) - 1)
                    << done;
            done += piece.bits;
        }
        return form.has_table ? LEVELS[kl_exchanged_codes(code)] : code;
    }
};

KL_KERNEL(KL_GPU_QUAD_THREADS) IN_SET(embed)(const kl_embed_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.row_count, p.width);
    const kl_fragment_layout layout = kl_fragment_layout_of(p.form);
    const int token = kl_embedded_token(&p, own.row);
    const int unit_bytes = layout.header_bytes + layout.unit / KL_SLICE * layout.slice_bytes;
    const char *header = p.table.data +
                         (size_t)(token / KL_GPU_STRIP) * p.table.parts[0].strip_bytes +
                         own.column / layout.unit * unit_bytes;
    const int first = own.column % layout.unit;
    Place place = {p.form, layout, (const uint8_t *)header, token % 8 * 4, token / 8 % 2, first};
    const float scale = place.factor(0), least = p.form.has_min ? place.factor(1) : 0.0F;
    kl_four_floats quad;
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        place.column = kl_column_in_quad(first, i);
        quad.at[i] = scale * (float)(place.level() - p.form.level_zero) - least;
    }
    kl_store_quad(p.out, own, quad);
}
