/* Sampling without a sort. Vector passes find the top logit, add up masses and collect the few
 * tokens above a floor; a radix selection among those finds the rank at which a filter cuts. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_SAMPLER_H
#define KEEL_BACKENDS_CPU_KERNELS_SAMPLER_H

#include <float.h>

#include "backends/cpu/kernels/vector.h"

enum { TOKENS_PER_BLOCK = 1024, RADIX_BITS = 8, RADIX = 1 << RADIX_BITS, HALF_MASS_BITS = 20 };

/* One row of logits, and the tokens that are still candidates. */
typedef struct distribution {
    const float *logits;
    int32_t vocabulary;
    float top, scale;
    uint64_t least_mass;
    uint64_t *ranks, *spare; /* the candidates by rising token, and room for as many */
    int32_t count;
} distribution;

/* Gives NaN unless every logit is finite. */
static float top_logit(const float *logits, int32_t count) {
    vec top = v_splat(-INFINITY), poison = v_splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        const vec value = v_load_up_to(logits + i, count - i);
        top = v_max(count - i >= LANES ? value : v_first(value, count - i, -INFINITY), top);
        poison = v_fma(value, v_splat(0), poison);
    }
    return v_largest(top) + v_sum(poison);
}

/* ---- Masses ---- */

static inline uint64_t mass_of_logit(const distribution *row, float logit) {
    const uint64_t mass = kl_token_mass(logit, row->top, row->scale);
    return mass >= row->least_mass ? mass : 0;
}

static inline uint64_t mass_of_rank(const distribution *row, uint64_t rank) {
    return mass_of_logit(row, kl_rank_logit(rank));
}

/* A mass has 41 bits, and its two halves each add up in 32-bit lanes over a block. */
static uint64_t mass_of_block(const distribution *row, int32_t first) {
    const int32_t end = KL_MIN(first + TOKENS_PER_BLOCK, row->vocabulary);
    const float unit = 1 << HALF_MASS_BITS, nearest = (float)row->least_mass;
    const float least = kl_from_bits(kl_bits(nearest) + ((uint64_t)nearest < row->least_mass));
    vec_whole highs = {0}, lows = {0};
    int32_t token = first;
    for (; token + LANES <= end; token += LANES) {
        const vec x = v_at_least((v_load(row->logits + token) - row->top) * row->scale, -64.0F);
        const vec mass = v_where_at_least(v_exp2(x) * KL_MASS_ONE, least);
        const vec_whole high = __builtin_convertvector(mass * (1 / unit), vec_whole);
        const vec rest = v_fma(__builtin_convertvector(high, vec), v_splat(-unit), mass);
        highs += high;
        lows += __builtin_convertvector(rest, vec_whole);
    }
    uint64_t total = 0;
    for (int32_t i = 0; i < LANES; i++) {
        total += ((uint64_t)highs[i] << HALF_MASS_BITS) + (uint64_t)lows[i];
    }
    for (; token < end; token++) total += mass_of_logit(row, row->logits[token]);
    return total;
}

/* Leaves the mass of each block in `spare`. */
static uint64_t mass_of_all(const distribution *row) {
    uint64_t total = 0;
    for (int32_t first = 0; first < row->vocabulary; first += TOKENS_PER_BLOCK) {
        total += row->spare[first / TOKENS_PER_BLOCK] = mass_of_block(row, first);
    }
    return total;
}

static uint64_t mass_of_candidates(const distribution *row) {
    uint64_t total = 0;
    for (int32_t i = 0; i < row->count; i++) total += mass_of_rank(row, row->ranks[i]);
    return total;
}

/* ---- Filters ---- */

/* Adds to the candidates the tokens from `first` to before `end` whose logits reach `floor`. */
static void collect(distribution *row, int32_t first, int32_t end, float floor) {
    const float *logits = row->logits;
    uint64_t *next = row->ranks + row->count;
    for (int32_t start = first; start < end; start += LANES) {
        uint32_t lanes = v_lanes_at_least(v_load_up_to(logits + start, end - start), floor);
        for (; lanes; lanes &= lanes - 1) {
            const int32_t token = start + __builtin_ctz(lanes);
            if (token < end) *next++ = kl_token_rank(logits[token], token);
        }
    }
    row->count = (int32_t)(next - row->ranks);
}

/* The lowest rank among the fewest best candidates whose number, or mass, reaches `needed`. */
static uint64_t find_cut(const distribution *row, uint64_t needed, bool by_mass) {
    const uint64_t *ranks = row->ranks;
    for (int32_t count = row->count; count > 1; ranks = row->spare) {
        uint64_t differing = 0, sums[RADIX] = {0};
        for (int32_t i = 0; i < count; i++) differing |= ranks[i] ^ ranks[0];
        const int32_t shift = KL_MAX(0, 64 - RADIX_BITS - __builtin_clzll(differing));
        for (int32_t i = 0; i < count; i++) {
            sums[(ranks[i] >> shift) % RADIX] += by_mass ? mass_of_rank(row, ranks[i]) : 1;
        }
        uint64_t digit = RADIX - 1;
        while (sums[digit] < needed) needed -= sums[digit--];
        int32_t kept = 0;
        for (int32_t i = 0; i < count; i++) {
            const uint64_t rank = ranks[i];
            row->spare[kept] = rank;
            kept += (rank >> shift) % RADIX == digit;
        }
        count = kept;
    }
    return ranks[0];
}

/* Drops the candidates below find_cut's rank, and gives that rank. */
static uint64_t keep_best(distribution *row, uint64_t needed, bool by_mass) {
    const uint64_t cut = find_cut(row, needed, by_mass);
    const int32_t count = row->count;
    int32_t kept = 0;
    for (int32_t i = 0; i < count; i++) {
        const uint64_t rank = row->ranks[i];
        row->ranks[kept] = rank;
        kept += rank >= cut;
    }
    row->count = kept;
    return cut;
}

/* The floor rises whenever the list has doubled, so few tokens ever join it. Masked tokens
 * never do. */
static void collect_best(distribution *row, int32_t count) {
    float floor = -FLT_MAX;
    row->count = 0;
    for (int32_t first = 0; first < row->vocabulary; first += TOKENS_PER_BLOCK) {
        collect(row, first, KL_MIN(first + TOKENS_PER_BLOCK, row->vocabulary), floor);
        if (row->count >= 2 * count) floor = kl_rank_logit(keep_best(row, (uint64_t)count, false));
    }
    keep_best(row, (uint64_t)KL_MIN(count, row->count), false);
}

/* Collects the best tokens, enough of them to have `needed` mass. */
static void collect_mass(distribution *row, uint64_t needed) {
    static const float HALVINGS[] = {6, 12, 18, INFINITY}; /* below the top token's mass */
    for (size_t i = 0; i < KL_COUNT(HALVINGS); i++) {
        row->count = 0;
        collect(row, 0, row->vocabulary, row->top - HALVINGS[i] / row->scale);
        if (mass_of_candidates(row) >= needed) return;
    }
}

/* ---- Drawing ---- */

static int32_t first_top_token(distribution *row) {
    row->count = 0;
    for (int32_t first = 0; !row->count; first += TOKENS_PER_BLOCK) {
        collect(row, first, KL_MIN(first + TOKENS_PER_BLOCK, row->vocabulary), row->top);
    }
    return kl_rank_token(row->ranks[0]);
}

static int32_t draw_from_all(const distribution *row, uint64_t random) {
    uint64_t target = kl_share_of(mass_of_all(row), random);
    int32_t block = 0;
    while (row->spare[block] <= target) target -= row->spare[block++];
    for (int32_t token = block * TOKENS_PER_BLOCK;; token++) {
        const uint64_t mass = mass_of_logit(row, row->logits[token]);
        if (mass > target) return token;
        target -= mass;
    }
}

static int32_t draw_from_candidates(const distribution *row, uint64_t random) {
    uint64_t target = kl_share_of(mass_of_candidates(row), random);
    for (const uint64_t *rank = row->ranks;; rank++) {
        const uint64_t mass = mass_of_rank(row, *rank);
        if (mass > target) return kl_rank_token(*rank);
        target -= mass;
    }
}

static int32_t draw(distribution *row, const kl_sampling *how) {
    if (how->scale == 0) return first_top_token(row);
    row->scale = how->scale;
    row->least_mass = how->min_mass;
    if (!how->top_k && how->top_p == UINT64_MAX) return draw_from_all(row, how->random);
    if (how->top_k) collect_best(row, how->top_k);
    if (how->top_p != UINT64_MAX) {
        const uint64_t total = how->top_k ? mass_of_candidates(row) : mass_of_all(row);
        const uint64_t share = kl_share_of(total, how->top_p), needed = share ? share : 1;
        if (!how->top_k) collect_mass(row, needed);
        keep_best(row, needed, true);
    }
    return draw_from_candidates(row, how->random);
}

static void list_top_tokens(uint64_t *top, distribution *row, int32_t count) {
    collect_best(row, count);
    for (int32_t i = 0; i < count; i++) {
        int32_t place = i;
        for (; place && top[place - 1] < row->ranks[i]; place--) top[place] = top[place - 1];
        top[place] = row->ranks[i];
    }
}

/* Turns the logits that the mask lacks into -infinity, and gives the largest that is left. */
static float apply_mask(float *logits, int32_t count, const uint32_t *mask) {
    const vec lowest = v_splat(-INFINITY);
    vec top = lowest;
    vec_bits lane_bits;
    for (int32_t i = 0; i < LANES; i++) lane_bits[i] = 1U << i;
    for (int32_t i = 0; i < count; i += LANES) {
        const vec_bits kept = (vec_bits)((lane_bits & mask[i / 32] >> i % 32) != 0);
        const vec_bits raw = (vec_bits)v_load_up_to(logits + i, count - i);
        const vec value = (vec)((raw & kept) | ((vec_bits)lowest & ~kept));
        v_store_up_to(logits + i, value, count - i);
        top = v_max(count - i >= LANES ? value : v_first(value, count - i, -INFINITY), top);
    }
    return v_largest(top);
}

static void apply_edits(distribution *row, float *edited, const kl_sampling *how,
                        const kl_logit_edit *edits, const uint32_t *mask) {
    memcpy(edited, row->logits, (size_t)row->vocabulary * sizeof *edited);
    for (int32_t i = 0; i < how->edit_count; i++) {
        edited[edits[i].token] = kl_edited_logit(row->logits[edits[i].token], &edits[i], how);
    }
    row->logits = edited;
    row->top =
        mask ? apply_mask(edited, row->vocabulary, mask) : top_logit(edited, row->vocabulary);
}

static void sample(kl_sample *result, const float *logits, void *scratch, int32_t vocabulary,
                   const kl_sampling *how, const kl_logit_edit *edits, const uint32_t *mask) {
    uint64_t *lists = scratch;
    distribution row = {.logits = logits,
                        .vocabulary = vocabulary,
                        .top = top_logit(logits, vocabulary),
                        .scale = KL_LOG2_E,
                        .ranks = lists,
                        .spare = lists + vocabulary};
    *result = (kl_sample){.token = how->token};
    if (isnan(row.top)) return;
    result->finite = 1;
    result->top_logit = row.top + 0.0F;
    if (how->wants_logprobs) {
        result->total_mass = mass_of_all(&row);
        if (how->top_count) list_top_tokens(result->top, &row, how->top_count);
    }
    if (how->token == KL_DRAW_TOKEN) {
        float *edited = (float *)(row.spare + vocabulary);
        if (how->edit_count || mask) apply_edits(&row, edited, how, edits, mask);
        result->token = draw(&row, how);
    }
    result->logit = logits[result->token] + 0.0F;
}

#endif
