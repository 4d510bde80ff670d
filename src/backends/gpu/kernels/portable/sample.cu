/* kl_reference_sample, one block for each readout. Every profile uses it. */
#include "backends/gpu/kernels/common.cuh"

enum {
    THREADS = KL_GPU_SAMPLE_THREADS,
    WARPS = THREADS / 32,
    TOKEN_BITS = 22, /* of KL_MAX_VOCABULARY */
    DIGIT_BITS = 11,
    BUCKETS = 1 << DIGIT_BITS,
    BUCKETS_PER_WARP = BUCKETS / WARPS,
    BANDS_PER_OCTAVE = 48, /* the last band then has no mass */
    MOST_LISTED = 4096
};

typedef struct sample_shared {
    uint64_t of_warp[WARPS];
    uint32_t low[BUCKETS], high[BUCKETS]; /* 64-bit counters; only 32-bit atomics are quick */
    uint32_t listed_count;
    int listed[MOST_LISTED];
} sample_shared;

typedef struct candidates {
    float *logits;
    int vocabulary;
    float top, scale;
    uint64_t least_key, least_mass;
    const uint32_t *mask; /* NULL for every token */
} candidates;

/* The mask's bits from `token` to the end of its word. */
KL_INLINE uint32_t mask_from(const candidates *set, int token) {
    return set->mask ? set->mask[token / 32] >> token % 32 : ~0U;
}

KL_INLINE float masked(float logit, uint32_t bits) {
    return bits & 1 ? logit : -__builtin_inff();
}

/* Runs a block for this thread's tokens. A row is padded, so whole loads of four stay inside it. */
#define FOR_EACH_TOKEN(set, ...)                                                                   \
    _Pragma("unroll 4") for (int first = KL_THREAD * 4; first < (set)->vocabulary;                 \
                             first += THREADS * 4) {                                               \
        const kl_four_floats four = *(const kl_four_floats *)((set)->logits + first);              \
        const uint32_t bits = mask_from(set, first);                                               \
        FOR_UNROLLED (int i = 0; i < 4; i++) {                                                     \
            const int token = first + i;                                                           \
            const float raw = four.at[i], logit = masked(raw, bits >> i);                          \
            if (token < (set)->vocabulary) __VA_ARGS__                                             \
        }                                                                                          \
    }

/* Every thread gets the sum or the maximum; each warp's own stays in shared->of_warp. */
KL_INLINE uint64_t reduce_block(sample_shared *shared, uint64_t value, int by_sum) {
    value = kl_reduce_warp(value, by_sum);
    kl_sync_block();
    if (KL_LANE == 0) shared->of_warp[KL_WARP] = value;
    kl_sync_block();
    return kl_reduce_warp(shared->of_warp[KL_LANE], by_sum);
}

/* The first warp at which the last reduction's running sum passes *target, which becomes relative
 * to that warp. */
KL_INLINE int find_warp(const sample_shared *shared, uint64_t *target) {
    int warp = 0;
    for (; *target >= shared->of_warp[warp]; warp++) *target -= shared->of_warp[warp];
    return warp;
}

/* kl_token_rank without the bits that no token uses. */
KL_INLINE uint64_t key_of(float logit, int token) {
    const uint64_t rank = kl_token_rank(logit, token);
    return rank >> 32 << TOKEN_BITS | (rank & (KL_MAX_VOCABULARY - 1));
}

KL_INLINE uint64_t mass_of(const candidates *set, float logit, int token) {
    const uint64_t mass = kl_token_mass(logit, set->top, set->scale);
    return mass >= set->least_mass && key_of(logit, token) >= set->least_key ? mass : 0;
}

KL_INLINE uint64_t total_mass(sample_shared *shared, const candidates *set) {
    uint64_t total = 0;
    FOR_EACH_TOKEN(set, { total += mass_of(set, logit, token); })
    return reduce_block(shared, total, 1);
}

/* The best rank among this thread's tokens, or UINT64_MAX if one of them is not finite. */
KL_INLINE uint64_t own_best_rank(const candidates *set) {
    float best = -__builtin_inff(), poison = 0;
    int best_token = KL_MAX_VOCABULARY;
    FOR_EACH_TOKEN(set, {
        poison = fmaf(raw, 0.0F, poison);
        if (logit > best) best = logit, best_token = token;
    })
    return poison == 0 ? kl_token_rank(best, best_token) : UINT64_MAX;
}

/* After each winner only its owner needs a new best, and the whole block looks for that. */
KL_INLINE void list_top(sample_shared *shared, const candidates *set, uint64_t own_best,
                        uint64_t *top, int count) {
    for (int place = 0; place < count; place++) {
        const uint64_t winner = reduce_block(shared, own_best, 0);
        if (KL_THREAD == 0) top[place] = winner;
        const int owner = kl_rank_token(winner) / 4 % THREADS;
        uint64_t next = 0;
        for (int token = (KL_THREAD / 4 * THREADS + owner) * 4 + KL_THREAD % 4;
             token < set->vocabulary; token += THREADS * THREADS) {
            const uint64_t rank = kl_token_rank(set->logits[token], token);
            if (rank < winner && rank > next) next = rank;
        }
        next = reduce_block(shared, next, 0);
        if (KL_THREAD == owner) own_best = next;
    }
}

KL_INLINE void add_to_bucket(sample_shared *shared, int bucket, uint64_t amount) {
    if (!amount) return;
    const uint64_t low = (uint32_t)amount;
    const uint64_t carry = (kl_atomic_add(&shared->low[bucket], (uint32_t)low) + low) >> 32;
    const uint32_t high = (uint32_t)((amount >> 32) + carry);
    if (high) kl_atomic_add(&shared->high[bucket], high);
}

KL_INLINE uint64_t bucket_total(const sample_shared *shared, int bucket) {
    return (uint64_t)shared->high[bucket] << 32 | shared->low[bucket];
}

KL_INLINE void clear_buckets(sample_shared *shared) {
    kl_sync_block();
    for (int bucket = KL_THREAD; bucket < BUCKETS; bucket += THREADS)
        shared->low[bucket] = shared->high[bucket] = 0;
    kl_sync_block();
}

KL_INLINE uint64_t sum_buckets(sample_shared *shared) {
    kl_sync_block();
    const int first = 2 * KL_THREAD;
    return reduce_block(shared, bucket_total(shared, first) + bucket_total(shared, first + 1), 1);
}

/* As find_warp, for the buckets that have just been summed. */
KL_INLINE int find_bucket(const sample_shared *shared, uint64_t *target) {
    int bucket = find_warp(shared, target) * BUCKETS_PER_WARP;
    for (; *target >= bucket_total(shared, bucket); bucket++)
        *target -= bucket_total(shared, bucket);
    return bucket;
}

/* Bands keep the order of the logits, and spread them more evenly than their first bits do. */
KL_INLINE int band_of(const candidates *set, float logit) {
    return (int)fminf((set->top - logit) * set->scale * BANDS_PER_OCTAVE, BUCKETS - 1);
}

/* Gives the number of tokens in a band. If there is room for them, they are now listed. */
KL_INLINE uint32_t list_band(sample_shared *shared, const candidates *set, int band) {
    if (KL_THREAD == 0) shared->listed_count = 0;
    kl_sync_block();
    FOR_EACH_TOKEN(set, {
        const uint32_t place =
            band_of(set, logit) == band ? kl_atomic_add(&shared->listed_count, 1) : ~0U;
        if (place < MOST_LISTED) shared->listed[place] = token;
    })
    kl_sync_block();
    return shared->listed_count;
}

/* The key of the token at which a band's running mass, or else its count, passes `target`. It is
 * found a digit at a time. Buckets run from the best digit to the worst. */
KL_INLINE uint64_t find_key(sample_shared *shared, const candidates *set, int by_mass, int band,
                            uint64_t target) {
    const int count = (int)list_band(shared, set, band), is_listed = count <= MOST_LISTED;
    uint64_t prefix = 0;
    for (int shift = 4 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        clear_buckets(shared);
        for (int i = KL_THREAD; i < (is_listed ? count : set->vocabulary); i += THREADS) {
            const int token = is_listed ? shared->listed[i] : i;
            const float logit = masked(set->logits[token], mask_from(set, token));
            const uint64_t digits = key_of(logit, token) >> shift;
            if (digits >> DIGIT_BITS != prefix || band_of(set, logit) != band) continue;
            add_to_bucket(shared, (int)(~digits % BUCKETS),
                          by_mass ? mass_of(set, logit, token) : 1);
        }
        sum_buckets(shared);
        prefix = prefix << DIGIT_BITS | (uint64_t)(BUCKETS - 1 - find_bucket(shared, &target));
    }
    return prefix;
}

/* The last band, where most tokens may lie, is not counted but taken to hold enough. */
KL_INLINE void keep_top_k(sample_shared *shared, candidates *set, int count) {
    clear_buckets(shared);
    if (KL_THREAD == 0) shared->low[BUCKETS - 1] = (uint32_t)count;
    FOR_EACH_TOKEN(set, {
        const int band = band_of(set, logit);
        if (band < BUCKETS - 1) kl_atomic_add(&shared->low[band], 1);
    })
    sum_buckets(shared);
    uint64_t target = (uint64_t)count - 1;
    const int band = find_bucket(shared, &target);
    set->least_key = find_key(shared, set, 0, band, target);
}

KL_INLINE void keep_top_p(sample_shared *shared, candidates *set, uint64_t fraction) {
    clear_buckets(shared);
    FOR_EACH_TOKEN(set, { add_to_bucket(shared, band_of(set, logit), mass_of(set, logit, token)); })
    const uint64_t needed = kl_share_of(sum_buckets(shared), fraction);
    uint64_t target = needed ? needed - 1 : 0;
    const int band = find_bucket(shared, &target);
    set->least_key = find_key(shared, set, 1, band, target);
}

/* Narrows the range of token ids to one warp's part of it, until one token is left. */
KL_INLINE int pick(sample_shared *shared, const candidates *set, uint64_t random) {
    int first = 0, count = set->vocabulary;
    uint64_t target = 0;
    while (count > 1) {
        const int part = KL_CEIL_DIV(count, WARPS);
        const int end = first + KL_MIN((KL_WARP + 1) * part, count);
        uint64_t mass = 0;
#pragma unroll 8
        for (int token = first + KL_WARP * part + KL_LANE; token < end; token += 32) {
            mass += mass_of(set, masked(set->logits[token], mask_from(set, token)), token);
        }
        const uint64_t total = reduce_block(shared, mass, 1);
        if (count == set->vocabulary) target = kl_share_of(total, random);
        const int skipped = find_warp(shared, &target) * part;
        first += skipped;
        count = KL_MIN(part, count - skipped);
    }
    return first;
}

KL_INLINE int draw(sample_shared *shared, candidates *set, const kl_sampling *how, uint64_t best) {
    if (how->scale == 0) return kl_rank_token(best);
    set->top = kl_rank_logit(best);
    set->scale = how->scale;
    set->least_mass = how->min_mass;
    if (how->top_k) keep_top_k(shared, set, how->top_k);
    if (how->top_p != UINT64_MAX) keep_top_p(shared, set, how->top_p);
    return pick(shared, set, how->random);
}

/* Edits the row in place. Each raw logit waits in its edit's `bias` until the draw is over. */
KL_INLINE int draw_edited(sample_shared *shared, candidates *set, const kl_sampling *how,
                          kl_logit_edit *edits, uint64_t best) {
    if (how->edit_count || set->mask) {
        for (int i = KL_THREAD; i < how->edit_count; i += THREADS) {
            const float raw = set->logits[edits[i].token];
            set->logits[edits[i].token] = kl_edited_logit(raw, &edits[i], how);
            edits[i].bias = raw;
        }
        kl_sync_block();
        best = reduce_block(shared, own_best_rank(set), 0);
    }
    const int token = draw(shared, set, how, best);
    for (int i = KL_THREAD; i < how->edit_count; i += THREADS)
        set->logits[edits[i].token] = edits[i].bias;
    kl_sync_block();
    return token;
}

KL_KERNEL(THREADS) sample(const kl_sample_arguments p) {
    KL_SHARED sample_shared shared;
    const kl_gpu_readout readout = p.readouts[KL_BLOCK_X];
    const kl_sampling *how = &readout.sampling;
    kl_sample *result = &p.samples[KL_BLOCK_X];
    candidates set = {p.logits.data + (size_t)KL_BLOCK_X * p.logits.stride,
                      p.vocabulary,
                      0,
                      KL_LOG2_E,
                      0,
                      0,
                      NULL};
    kl_wait_for_previous_kernel();

    const uint64_t own_best = own_best_rank(&set), best = reduce_block(&shared, own_best, 0);
    if (KL_THREAD == 0) result->finite = best != UINT64_MAX;
    if (best == UINT64_MAX) return;
    set.top = kl_rank_logit(best);
    const uint64_t mass = how->wants_logprobs ? total_mass(&shared, &set) : 0;
    list_top(&shared, &set, own_best, result->top, how->top_count);
    int token = how->token;
    if (token == KL_DRAW_TOKEN) {
        kl_logit_edit *edits = (kl_logit_edit *)((char *)p.readouts + readout.edits_offset);
        if (readout.mask_offset) set.mask = (uint32_t *)((char *)p.readouts + readout.mask_offset);
        token = draw_edited(&shared, &set, how, edits, best);
    }
    if (KL_THREAD >= how->top_count && KL_THREAD < KL_MAX_TOP_TOKENS) result->top[KL_THREAD] = 0;
    if (KL_THREAD != 0) return;
    result->token = token;
    result->logit = set.logits[token] + 0.0F;
    result->top_logit = kl_rank_logit(best);
    result->total_mass = mass;
}
