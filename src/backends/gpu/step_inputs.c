#include "backends/gpu/step_inputs.h"

#include <assert.h>

#include "base/sizes.h"

enum { MANY_SPANS = 12 }; /* of a row, which can spare one */

typedef struct offsets {
    size_t rows, segments, spans, query_tiles, pages;
} offsets;

static offsets offsets_for(kl_gpu_shape shape) {
    offsets at;
    at.rows = (size_t)shape.readouts * sizeof(kl_gpu_readout);
    at.segments = at.rows + (size_t)shape.rows * sizeof(kl_gpu_row);
    at.spans = at.segments + (size_t)shape.segments * sizeof(kl_gpu_segment);
    at.query_tiles = at.spans + (size_t)shape.spans * sizeof(kl_gpu_span);
    at.pages = at.query_tiles + (size_t)shape.query_tiles * sizeof(kl_gpu_query_tile);
    return at;
}

/* Spans beyond one a row. Unused ones still cost a block each, so a batch that fills the GPU by
 * itself gets only enough to cut a row that is far longer than the others. A single row gets
 * one wave of blocks. */
static int32_t spare_spans(const kl_gpu_packing *packing, int32_t lone_rows) {
    if (lone_rows == 1) return KL_MAX(packing->busy_spans / 2 - 1, 1);
    return 2 * lone_rows > packing->busy_spans ? KL_CEIL_DIV(packing->busy_spans, 4)
                                               : packing->busy_spans;
}

static int32_t span_capacity(const kl_gpu_packing *packing, int32_t lone_rows) {
    return lone_rows ? lone_rows + spare_spans(packing, lone_rows) : 0;
}

static int32_t query_tiles_in(const kl_gpu_packing *packing, int32_t rows) {
    return rows > 1 ? KL_CEIL_DIV(rows * packing->group, KL_GPU_TILE_QUERIES) : 0;
}

static size_t mask_bytes(const kl_gpu_packing *packing) {
    return (size_t)packing->mask_words * sizeof(uint32_t);
}

size_t kl_gpu_input_capacity(const kl_gpu_packing *packing, const keel_runtime_info *limits) {
    const int32_t rows = limits->max_num_batched_tokens,
                  segments = KL_MIN(limits->max_num_seqs, rows);
    const kl_gpu_shape largest = {packing->readout_capacity, rows, segments,
                                  segments + packing->busy_spans,
                                  query_tiles_in(packing, rows) + segments};
    const size_t pages =
        (size_t)segments * (size_t)KL_CEIL_DIV(limits->max_model_len, packing->page_size);
    return offsets_for(largest).pages + pages * sizeof(int32_t) +
           (size_t)packing->edit_capacity * sizeof(kl_logit_edit) +
           (size_t)KL_MIN(segments, packing->readout_capacity) * mask_bytes(packing);
}

static int32_t edits_of(const kl_readout *readout) {
    return readout->sampling.token == KL_DRAW_TOKEN ? readout->sampling.edit_count : 0;
}

int32_t kl_gpu_readouts_that_fit(const kl_gpu_packing *packing, const kl_readout *readouts,
                                 int32_t count) {
    int32_t taken = 0;
    for (int32_t edits = 0; taken < KL_MIN(count, packing->readout_capacity); taken++) {
        edits += edits_of(&readouts[taken]);
        if (edits > packing->edit_capacity) break;
    }
    assert(taken || !count);
    return taken;
}

kl_gpu_shape kl_gpu_exact_shape(const kl_gpu_packing *packing, const kl_step *step) {
    int32_t lone_rows = 0, query_tiles = 0;
    for (int32_t i = 0; i < step->segment_count; i++) {
        lone_rows += step->segments[i].row_count == 1;
        query_tiles += query_tiles_in(packing, step->segments[i].row_count);
    }
    return (kl_gpu_shape){step->readout_count, step->row_count,
                          packing->recurrent ? step->segment_count : 0,
                          span_capacity(packing, lone_rows), query_tiles};
}

kl_gpu_shape kl_gpu_graph_shape(const kl_gpu_packing *packing, int32_t rows) {
    return (kl_gpu_shape){rows, rows, packing->recurrent ? rows : 0, span_capacity(packing, rows),
                          0};
}

kl_gpu_step kl_gpu_locate_inputs(void *base, kl_gpu_shape shape) {
    const offsets at = offsets_for(shape);
    char *bytes = base;
    return (kl_gpu_step){
        .readouts = base,
        .rows = (void *)(bytes + at.rows),
        .segments = (void *)(bytes + at.segments),
        .spans = (void *)(bytes + at.spans),
        .query_tiles = (void *)(bytes + at.query_tiles),
        .pages = (void *)(bytes + at.pages),
        .readout_count = shape.readouts,
        .row_count = shape.rows,
        .segment_count = shape.segments,
        .span_count = shape.spans,
        .query_tile_count = shape.query_tiles,
    };
}

/* Gives the number of page table entries. */
static int32_t pack_rows(kl_gpu_row *rows, int32_t *pages, int32_t page_size, const kl_step *step) {
    int32_t page_count = 0;
    for (const kl_segment *segment = step->segments; segment < step->segments + step->segment_count;
         segment++) {
        for (int32_t i = 0; i < segment->row_count; i++) {
            const int32_t row = segment->first_row + i;
            const kl_row_role role = segment->row_count == 1       ? KL_ROW_ALONE
                                     : i + 1 == segment->row_count ? KL_ROW_LAST
                                                                   : KL_ROW_INNER;
            rows[row] = (kl_gpu_row){step->tokens[row], segment->first_position + i, (int32_t)role,
                                     page_count, (int32_t)(segment - step->segments)};
        }
        const int32_t used = KL_CEIL_DIV(segment->first_position + segment->row_count, page_size);
        memcpy(pages + page_count, segment->pages, (size_t)used * sizeof *pages);
        page_count += used;
    }
    return page_count;
}

static void pack_segments(kl_gpu_segment *packed, const kl_step *step) {
    for (int32_t i = 0; i < step->segment_count; i++) {
        const kl_segment *segment = &step->segments[i];
        packed[i] = (kl_gpu_segment){segment->first_row, segment->row_count,
                                     segment->first_position ? segment->state_source : -1,
                                     segment->state_destination};
    }
}

static int32_t splits_of(const kl_gpu_row *row) {
    return row->role == KL_ROW_ALONE ? row->position / KL_SPLIT_KEYS + 1 : 0;
}

/* The spans take the splits in turn, so that these are ready in about the order of their folding.
 * If there are many of both, the last span only folds, while the others work. */
static void deal_splits(kl_gpu_span *spans, int32_t count, const kl_gpu_row *rows, int32_t row,
                        int32_t first_partial) {
    const int32_t splits = splits_of(&rows[row]);
    const int32_t takers = count - (splits > KL_GPU_FOLDED_SPLITS && count > MANY_SPANS);
    for (int32_t i = 0; i < count; i++) {
        spans[i] = (kl_gpu_span){.row = row,
                                 .position = rows[row].position,
                                 .first_page = rows[row].first_page,
                                 .first_split = i,
                                 .split_count = i < takers ? KL_CEIL_DIV(splits - i, takers) : 0,
                                 .split_step = takers,
                                 .first_partial = first_partial,
                                 .folds = i && i + 1 == count};
    }
}

/* Cuts any row that is longer than an even share of the work. An exact division into `spare` shares
 * and one more span for each row's remainder fill `spans` at most. */
static void pack_spans(kl_gpu_span *spans, int32_t span_count, const kl_gpu_packing *packing,
                       const kl_gpu_row *rows, int32_t row_count) {
    int32_t all_splits = 0, spare = span_count, used = 0, saved = 0;
    for (int32_t row = 0; row < row_count; row++) {
        all_splits += splits_of(&rows[row]);
        spare -= rows[row].role == KL_ROW_ALONE;
    }
    const int32_t share = KL_MAX(KL_CEIL_DIV(all_splits, KL_MIN(spare, packing->busy_spans)), 1);
    for (int32_t row = 0; row < row_count; row++) {
        const int32_t splits = splits_of(&rows[row]);
        int32_t count = KL_CEIL_DIV(splits, share);
        if (count > 1 && saved + splits > packing->partial_capacity) count = 1;
        deal_splits(spans + used, count, rows, row, saved);
        used += count;
        if (count > 1) saved += splits;
    }
}

/* A segment's later tiles have more keys to read, so they come first. */
static void pack_query_tiles(kl_gpu_query_tile *tiles, const kl_gpu_packing *packing,
                             const kl_step *step) {
    for (const kl_segment *segment = step->segments; segment < step->segments + step->segment_count;
         segment++) {
        const int32_t queries = segment->row_count * packing->group;
        for (int32_t tile = query_tiles_in(packing, segment->row_count) - 1; tile >= 0; tile--) {
            const int32_t first = tile * KL_GPU_TILE_QUERIES;
            *tiles++ = (kl_gpu_query_tile){segment->first_row, first,
                                           KL_MIN(queries - first, KL_GPU_TILE_QUERIES)};
        }
    }
}

/* The edits and masks go from `offset` on. Gives the offset after them. */
static size_t pack_readouts(char *block, size_t offset, const kl_gpu_packing *packing,
                            const kl_step *step) {
    kl_gpu_readout *packed = (void *)block;
    for (int32_t i = 0; i < step->readout_count; i++) {
        const kl_readout *readout = &step->readouts[i];
        const size_t bytes = (size_t)edits_of(readout) * sizeof(kl_logit_edit);
        packed[i] = (kl_gpu_readout){readout->sampling, readout->row, (int32_t)offset, 0, NULL};
        if (bytes) memcpy(block + offset, readout->edits, bytes);
        offset += bytes;
        if (!readout->mask || readout->sampling.token != KL_DRAW_TOKEN) continue;
        packed[i].mask_offset = (int32_t)offset;
        memcpy(block + offset, readout->mask, mask_bytes(packing));
        offset += mask_bytes(packing);
    }
    return offset;
}

size_t kl_gpu_pack_inputs(void *block, const kl_gpu_packing *packing, kl_gpu_shape shape,
                          const kl_step *step) {
    const offsets at = offsets_for(shape);
    char *bytes = block;
    /* Zeros are padding: rows that cache nothing, empty segments and spans, and readouts that score
     * token 0. */
    memset(bytes, 0, at.pages);
    kl_gpu_row *rows = (void *)(bytes + at.rows);
    const int32_t pages = pack_rows(rows, (void *)(bytes + at.pages), packing->page_size, step);
    if (shape.segments) pack_segments((void *)(bytes + at.segments), step);
    if (shape.spans)
        pack_spans((void *)(bytes + at.spans), shape.spans, packing, rows, step->row_count);
    pack_query_tiles((void *)(bytes + at.query_tiles), packing, step);
    return pack_readouts(bytes, at.pages + (size_t)pages * sizeof(int32_t), packing, step);
}
