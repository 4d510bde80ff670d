/* For the kernels that treat each element alike. A thread has a "quad": the columns c, c + 8, c + 1
 * and c + 9 of a row, which is how a blocked buffer holds them. Four neighbouring lanes so have a
 * group of 16 columns. A block has 8 rows by KL_GPU_PADDING columns. The grid is one
 * line of them, since the experts' places can be too many for its second dimension. */
#pragma once

#include "backends/gpu/kernels/common.cuh"

typedef struct kl_quad_place {
    int row, column;
    int exists; /* or else it repeats the last row, and stores nothing */
} kl_quad_place;

/* The first column of a row's quad. */
KL_INLINE int kl_quad_column(int quad) {
    return quad / 4 * 16 + quad % 4 * 2;
}

KL_INLINE int kl_column_in_quad(int first_column, int i) {
    return first_column + i % 2 * 8 + i / 2;
}

/* A warp has 64 columns of two rows, which fill whole sectors in every layout. */
KL_INLINE kl_quad_place kl_own_quad(int rows, int width) {
    const uint32_t block = KL_BLOCK_X, across = KL_CEIL_DIV((uint32_t)width, KL_GPU_PADDING);
    const int row = block / across * 8 + KL_WARP / 2 * 2 + KL_LANE / 4 % 2;
    const int quad = block % across * 32 + KL_WARP % 2 * 16 + KL_LANE / 8 * 4 + KL_LANE % 4;
    const kl_quad_place place = {KL_MIN(row, rows - 1), kl_quad_column(quad), row < rows};
    return place;
}

/* `first` is the quad's first column in a row whose columns lie in order. */
KL_INLINE kl_four_floats kl_load_quad_at(const float *first) {
    const kl_two_floats low = *(const kl_two_floats *)first,
                        high = *(const kl_two_floats *)(first + 8);
    const kl_four_floats quad = {{low.at[0], high.at[0], low.at[1], high.at[1]}};
    return quad;
}

KL_INLINE void kl_store_quad_at(float *first, kl_four_floats quad) {
    FOR_UNROLLED (int i = 0; i < 2; i++) {
        const kl_two_floats pair = {{quad.at[i], quad.at[i + 2]}};
        *(kl_two_floats *)(first + 8 * i) = pair;
    }
}

KL_INLINE kl_four_floats kl_load_quad(kl_gpu_buffer buffer, int row, int column) {
    const float *first = kl_element(buffer, row, column);
    return buffer.blocked ? *(const kl_four_floats *)first : kl_load_quad_at(first);
}

KL_INLINE void kl_store_quad(kl_gpu_buffer buffer, kl_quad_place place, kl_four_floats quad) {
    float *first = kl_element(buffer, place.row, place.column);
    if (!place.exists) return;
    if (buffer.blocked) {
        *(kl_four_floats *)first = quad;
    } else {
        kl_store_quad_at(first, quad);
    }
}

KL_INLINE kl_four_floats kl_load_gain(const kl_gpu_result *result, int column) {
    const kl_four_floats ones = {{1, 1, 1, 1}};
    return result->gain ? kl_load_quad_at(result->gain + column) : ones;
}

KL_INLINE kl_four_floats kl_times_gain(kl_four_floats quad, kl_four_floats gain) {
    FOR_UNROLLED (int i = 0; i < 4; i++) quad.at[i] *= gain.at[i];
    return quad;
}

/* kl_group_squares, which each of the group's four lanes gets. */
KL_INLINE float kl_quad_squares(kl_four_floats quad) {
    float sum = (quad.at[0] * quad.at[0] + quad.at[1] * quad.at[1]) +
                (quad.at[2] * quad.at[2] + quad.at[3] * quad.at[3]);
    sum += kl_swap_floats(sum, 1);
    return sum + kl_swap_floats(sum, 2);
}

KL_INLINE void kl_stage_quad(const kl_gpu_result *result, kl_quad_place place,
                             kl_four_floats quad) {
    if (!result->to_bf16) {
        kl_store_quad_at((float *)result->staged + (size_t)place.row * result->width + place.column,
                         quad);
        return;
    }
    FOR_UNROLLED (int i = 0; i < 2; i++) {
        const size_t index = kl_staged_index(place.row, place.column + 8 * i, result->rows);
        ((uint32_t *)result->staged)[index / 2] = kl_pack_bf16(quad.at[i], quad.at[i + 2]);
    }
}

/* The whole warp calls this. */
KL_INLINE void kl_store_quad_result(const kl_gpu_result *result, kl_quad_place place,
                                    kl_four_floats quad, kl_four_floats gain) {
    if (result->out.data) kl_store_quad(result->out, place, quad);
    if (result->staged && place.exists) kl_stage_quad(result, place, kl_times_gain(quad, gain));
    if (!result->squares) return;
    const float squares = kl_quad_squares(quad);
    if (!place.exists || place.column % KL_SQUARES_GROUP) return;
    result->squares[kl_squares_index(place.row, place.column / KL_SQUARES_GROUP,
                                     result->width / KL_SQUARES_GROUP)] = squares;
}
