/* kl_reference_sample, one cluster for each readout. Every profile uses it. Each block has a range
 * of the tokens, and edits no other logits. Masses are integers, so their sums do not depend on
 * how the tokens are shared out. */
#include "backends/gpu/kernels/cluster.cuh"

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
    uint64_t of_warp[WARPS], of_block[KL_GPU_SAMPLE_BLOCKS];
    uint32_t low[BUCKETS], high[BUCKETS]; /* 64-bit counters; only 32-bit atomics are quick */
    uint32_t listed_count;
    int found_bucket;
    int listed[MOST_LISTED];
    uint64_t tops[KL_GPU_SAMPLE_BLOCKS * KL_MAX_TOP_TOKENS]; /* of each block */
    kl_sample result;
} sample_shared;

typedef struct candidates {
    float *logits;
    int vocabulary;
    int first, end; /* this block's tokens; `first` is a multiple of 4 */
    float top, scale;
    uint64_t least_key, least_mass;
    const uint32_t *mask; /* NULL for every token */
} candidates;

KL_INLINE int is_own(const candidates *set, int token) {
    return token >= set->first && token < set->end;
}

/* The mask's bits from `token` to the end of its word. */
KL_INLINE uint32_t mask_from(const candidates *set, int token) {
    return set->mask ? set->mask[token / 32] >> token % 32 : ~0U;
}

KL_INLINE float masked(float logit, uint32_t bits) {
    return bits & 1 ? logit : -__builtin_inff();
}

KL_INLINE kl_four_floats four_from(const candidates *set, int first) {
    const kl_four_floats none = {};
    return first < set->end ? *(const kl_four_floats *)(set->logits + first) : none;
}

/* Runs a block for this thread's tokens, with two more loads in flight. A row is padded, so whole
 * loads of four stay inside it. */
#define FOR_EACH_TOKEN(set, ...)                                                                   \
    {                                                                                              \
        int first = (set)->first + KL_THREAD * 4;                                                  \
        kl_four_floats next = four_from(set, first), later = four_from(set, first + THREADS * 4);  \
        _Pragma("unroll 1") for (; first < (set)->end; first += THREADS * 4) {                     \
            const kl_four_floats four = next;                                                      \
            next = later, later = four_from(set, first + THREADS * 8);                             \
            const uint32_t bits = mask_from(set, first);                                           \
            FOR_UNROLLED (int i = 0; i < 4; i++) {                                                 \
                const int token = first + i;                                                       \
                const float raw = four.at[i], logit = masked(raw, bits >> i);                      \
                if (token < (set)->end) __VA_ARGS__                                                \
            }                                                                                      \
        }                                                                                          \
    }

KL_INLINE uint64_t swap_sums(uint64_t sum, int mask) {
    return (uint64_t)kl_swap_lanes((uint32_t)(sum >> 32), mask) << 32 |
           kl_swap_lanes((uint32_t)sum, mask);
}

/* Every thread gets the sum or the maximum; each warp's own stays in shared->of_warp. */
KL_INLINE uint64_t reduce_block(sample_shared *shared, uint64_t value, int by_sum) {
    value = kl_reduce_warp(value, by_sum);
    kl_sync_block();
    if (KL_LANE == 0) shared->of_warp[KL_WARP] = value;
    kl_sync_block();
    return kl_reduce_warp(shared->of_warp[KL_LANE], by_sum);
}

/* The same for a value from each block of the cluster, which stays in shared->of_block. */
KL_INLINE uint64_t reduce_blocks(sample_shared *shared, uint64_t value, int by_sum) {
    if (kl_cluster_size() == 1) return value;
    kl_sync_cluster();
    if (KL_THREAD < kl_cluster_size())
        *(uint64_t *)kl_in_block(&shared->of_block[KL_BLOCK_IN_CLUSTER], KL_THREAD) = value;
    kl_sync_cluster();
    return kl_reduce_warp(KL_LANE < kl_cluster_size() ? shared->of_block[KL_LANE] : 0, by_sum);
}

KL_INLINE uint64_t reduce_cluster(sample_shared *shared, uint64_t value, int by_sum) {
    return reduce_blocks(shared, reduce_block(shared, value, by_sum), by_sum);
}

/* The first lane at which the running sum of the warp's values passes *target, which becomes
 * relative to that lane. */
KL_INLINE int find_lane(uint64_t value, uint64_t *target) {
    uint64_t lower_halves[5];
    FOR_UNROLLED (int level = 0; level < 5; level++) {
        const uint64_t other = swap_sums(value, 1 << level);
        lower_halves[level] = KL_LANE >> level & 1 ? other : value;
        value += other;
    }
    int lane = 0;
    FOR_UNROLLED (int level = 4; level >= 0; level--) {
        const uint64_t lower = swap_sums(lower_halves[level], lane ^ KL_LANE);
        if (*target >= lower) *target -= lower, lane += 1 << level;
    }
    return lane;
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
    return reduce_cluster(shared, total, 1);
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

/* Gives the highest ranks of each block to all of them. After each winner only its owner needs a
 * new best, and the owner's warp looks for that. */
KL_INLINE void share_own_top(sample_shared *shared, const candidates *set, uint64_t own_best,
                             int count) {
#pragma unroll 1
    for (int place = 0; place < count; place++) {
        const uint64_t winner = reduce_block(shared, own_best, 0);
        const int exists = is_own(set, kl_rank_token(winner));
        const int owner = (kl_rank_token(winner) - set->first) / 4 % THREADS;
        uint64_t *slot = &shared->tops[KL_BLOCK_IN_CLUSTER * count + place];
        if (KL_THREAD < kl_cluster_size())
            *(uint64_t *)kl_in_block(slot, KL_THREAD) = exists ? winner : 0;
        if (!exists || KL_WARP != owner / 32 || place + 1 == count) continue;
        uint64_t next = 0;
#pragma unroll 2
        for (int token = set->first + (KL_LANE / 4 * THREADS + owner) * 4 + KL_LANE % 4;
             token < set->end; token += THREADS * 32) {
            const uint64_t rank = kl_token_rank(set->logits[token], token);
            if (rank < winner && rank > next) next = rank;
        }
        next = kl_reduce_warp(next, 0);
        if (KL_THREAD == owner) own_best = next;
    }
}

KL_INLINE void list_top(sample_shared *shared, const candidates *set, uint64_t own_best,
                        int count) {
    share_own_top(shared, set, own_best, count);
    kl_sync_cluster();
    if (KL_THREAD >= kl_cluster_size() * count) return;
    int place = 0;
#pragma unroll 1
    for (int i = 0; i < kl_cluster_size() * count; i++)
        place += shared->tops[i] > shared->tops[KL_THREAD];
    if (place < count) shared->result.top[place] = shared->tops[KL_THREAD];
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

typedef struct __attribute__((aligned(8))) two_words {
    uint32_t at[2];
} two_words;

/* Gives every block the buckets of the whole cluster, and empties the list. */
KL_INLINE void merge_buckets(sample_shared *shared) {
    const int own = KL_BLOCK_IN_CLUSTER; /* each starts with its own, to spread the loads */
    uint64_t totals[2] = {0, 0};
    kl_sync_cluster();
    if (KL_THREAD == 0) shared->listed_count = 0;
#pragma unroll 4
    for (int i = 0; i < kl_cluster_size(); i++) {
        const int block = own + i - (own + i < kl_cluster_size() ? 0 : kl_cluster_size());
        const sample_shared *other = (const sample_shared *)kl_in_block(shared, block);
        const two_words low = ((const two_words *)other->low)[KL_THREAD];
        const two_words high = ((const two_words *)other->high)[KL_THREAD];
        FOR_UNROLLED (int j = 0; j < 2; j++) totals[j] += (uint64_t)high.at[j] << 32 | low.at[j];
    }
    kl_sync_cluster();
    FOR_UNROLLED (int j = 0; j < 2; j++) {
        shared->low[2 * KL_THREAD + j] = (uint32_t)totals[j];
        shared->high[2 * KL_THREAD + j] = (uint32_t)(totals[j] >> 32);
    }
}

KL_INLINE uint64_t pair_total(const sample_shared *shared, int first) {
    return bucket_total(shared, first) + bucket_total(shared, first + 1);
}

KL_INLINE uint64_t sum_buckets(sample_shared *shared) {
    kl_sync_block();
    return reduce_block(shared, pair_total(shared, 2 * KL_THREAD), 1);
}

/* As find_lane, for the buckets that have just been summed. Only the first warp's target moves. */
KL_INLINE int find_bucket(sample_shared *shared, uint64_t *target) {
    if (KL_WARP == 0) {
        int bucket = find_lane(shared->of_warp[KL_LANE], target) * BUCKETS_PER_WARP;
        bucket += 2 * find_lane(pair_total(shared, bucket + 2 * KL_LANE), target);
        if (*target >= bucket_total(shared, bucket)) *target -= bucket_total(shared, bucket++);
        if (KL_LANE == 0) shared->found_bucket = bucket;
    }
    kl_sync_block();
    return shared->found_bucket;
}

/* Bands keep the order of the logits, and spread them more evenly than their first bits do. */
KL_INLINE int band_of(const candidates *set, float logit) {
    return (int)fminf((set->top - logit) * set->scale * BANDS_PER_OCTAVE, BUCKETS - 1);
}

/* Gives the number of tokens in a band. If there is room for them, the first block now lists them.
 */
KL_INLINE int list_band(sample_shared *shared, const candidates *set, int band) {
    sample_shared *keeper = (sample_shared *)kl_in_block(shared, 0);
    FOR_EACH_TOKEN(set, {
        const uint32_t place =
            band_of(set, logit) == band ? kl_atomic_add(&keeper->listed_count, 1) : ~0U;
        if (place < MOST_LISTED) keeper->listed[place] = token;
    })
    kl_sync_cluster();
    return (int)keeper->listed_count;
}

/* The key of the token at which a band's running mass, or else its count, passes `target`. Every
 * block finds it, a digit at a time. Buckets run from the best digit to the worst. */
KL_INLINE uint64_t find_key(sample_shared *shared, const candidates *set, int by_mass, int band,
                            uint64_t target) {
    const int count = list_band(shared, set, band), is_listed = count <= MOST_LISTED;
    const int *listed = (const int *)kl_in_block(shared->listed, 0);
    uint64_t prefix = 0;
#pragma unroll 1
    for (int shift = 4 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        clear_buckets(shared);
#pragma unroll 1
        for (int i = KL_THREAD; i < (is_listed ? count : set->vocabulary); i += THREADS) {
            const int token = is_listed ? listed[i] : i;
            const float logit = masked(set->logits[token], mask_from(set, token));
            const uint64_t digits = key_of(logit, token) >> shift;
            if (digits >> DIGIT_BITS != prefix || band_of(set, logit) != band) continue;
            add_to_bucket(shared, (int)(~digits % BUCKETS),
                          by_mass ? mass_of(set, logit, token) : 1);
        }
        sum_buckets(shared);
        const int bucket = find_bucket(shared, &target);
        prefix = prefix << DIGIT_BITS | (uint64_t)(BUCKETS - 1 - bucket);
        if (shift != TOKEN_BITS) continue;
        /* The logit is known. Unless another token shares it, no more digits are needed. */
        const uint64_t one =
            by_mass ? kl_token_mass(kl_rank_logit(prefix << 32), set->top, set->scale) : 1;
        if (bucket_total(shared, bucket) == one)
            return KL_MAX(prefix << TOKEN_BITS, set->least_key);
    }
    return prefix;
}

/* Top-p if `by_mass`, or else top-k. That does not count the last band, where most tokens may lie,
 * but takes it to hold enough. */
KL_INLINE void keep_best(sample_shared *shared, candidates *set, const kl_sampling *how,
                         int by_mass) {
    clear_buckets(shared);
    if (!by_mass && KL_THREAD == 0) shared->low[BUCKETS - 1] = (uint32_t)how->top_k;
    FOR_EACH_TOKEN(set, {
        const int band = band_of(set, logit);
        add_to_bucket(shared, band, by_mass ? mass_of(set, logit, token) : band < BUCKETS - 1);
    })
    merge_buckets(shared);
    const uint64_t total = sum_buckets(shared);
    const uint64_t needed = by_mass ? kl_share_of(total, how->top_p) : (uint64_t)how->top_k;
    uint64_t target = needed ? needed - 1 : 0;
    const int band = find_bucket(shared, &target);
    set->least_key = find_key(shared, set, by_mass, band, target);
}

/* This thread's share of the mass of its warp's part of `count` tokens. */
KL_INLINE uint64_t mass_in_part(const candidates *set, int first, int count) {
    enum { LOADS = 8 }; /* in flight */
    const int part = KL_CEIL_DIV(count, WARPS), end = first + KL_MIN((KL_WARP + 1) * part, count);
    uint64_t mass = 0;
#pragma unroll 1
    for (int token = first + KL_WARP * part + KL_LANE; token < end; token += 32 * LOADS) {
        float logits[LOADS];
        FOR_UNROLLED (int i = 0; i < LOADS; i++) {
            const int own = KL_MIN(token + 32 * i, end - 1);
            logits[i] = masked(set->logits[own], mask_from(set, own));
        }
        FOR_UNROLLED (int i = 0; i < LOADS; i++) {
            if (token + 32 * i >= end) break;
            mass += mass_of(set, logits[i], token + 32 * i);
        }
    }
    return mass;
}

/* Narrows the range of token ids to one warp's part of it, until one token is left. Only the block
 * that owns the token learns it; the others get -1. */
KL_INLINE int pick(sample_shared *shared, const candidates *set, uint64_t random) {
    int first = set->first, count = set->end - first;
    uint64_t target = 0;
#pragma unroll 1
    for (int level = 0; !level || count > 1; level++) {
        const uint64_t total = reduce_block(shared, mass_in_part(set, first, count), 1);
        if (!level) {
            target = kl_share_of(reduce_blocks(shared, total, 1), random);
            const uint64_t of_block = KL_LANE < kl_cluster_size() ? shared->of_block[KL_LANE] : 0;
            if (kl_cluster_size() > 1 && find_lane(of_block, &target) != KL_BLOCK_IN_CLUSTER)
                return -1;
        }
        const int part = KL_CEIL_DIV(count, WARPS);
        const int skipped = find_lane(shared->of_warp[KL_LANE], &target) * part;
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
#pragma unroll 1
    for (int by_mass = !how->top_k; by_mass <= (how->top_p != UINT64_MAX); by_mass++)
        keep_best(shared, set, how, by_mass);
    return pick(shared, set, how->random);
}

/* Edits the row in place. Each raw logit waits in its edit's `bias` until the draw is over. */
KL_INLINE int draw_edited(sample_shared *shared, candidates *set, const kl_sampling *how,
                          kl_logit_edit *edits, uint64_t best) {
    if (how->edit_count || set->mask) {
#pragma unroll 1
        for (int i = KL_THREAD; i < how->edit_count; i += THREADS) {
            if (!is_own(set, edits[i].token)) continue;
            const float raw = set->logits[edits[i].token];
            set->logits[edits[i].token] = kl_edited_logit(raw, &edits[i], how);
            edits[i].bias = raw;
        }
        kl_sync_block();
        best = reduce_cluster(shared, own_best_rank(set), 0);
    }
    const int token = draw(shared, set, how, best);
#pragma unroll 1
    for (int i = KL_THREAD; i < how->edit_count; i += THREADS) {
        if (is_own(set, edits[i].token)) set->logits[edits[i].token] = edits[i].bias;
    }
    kl_sync_block();
    return token;
}

KL_INLINE void deliver(const sample_shared *shared, kl_sample *to) {
    kl_sync_block();
    if (to && KL_THREAD < (int)(sizeof *to / sizeof(uint64_t)))
        memcpy((uint64_t *)to + KL_THREAD, (const uint64_t *)&shared->result + KL_THREAD,
               sizeof(uint64_t));
}

KL_KERNEL(THREADS) sample(const kl_sample_arguments p) {
    KL_SHARED sample_shared shared;
    const kl_gpu_readout readout = p.readouts[KL_CLUSTER];
    const kl_sampling *how = &readout.sampling;
    const int share = KL_ROUND_UP(KL_CEIL_DIV(p.vocabulary, kl_cluster_size()), 4);
    const int first = KL_BLOCK_IN_CLUSTER * share;
    candidates set = {p.logits.data + (size_t)KL_CLUSTER * p.logits.stride,
                      p.vocabulary,
                      first,
                      first + KL_MAX(KL_MIN(p.vocabulary - first, share), 0),
                      0,
                      KL_LOG2_E,
                      0,
                      0,
                      NULL};
    if (KL_THREAD < KL_MAX_TOP_TOKENS) shared.result.top[KL_THREAD] = 0;
    kl_wait_for_previous_kernel();

    const uint64_t own_best = own_best_rank(&set), best = reduce_cluster(&shared, own_best, 0);
    const int finite = best != UINT64_MAX;
    set.top = kl_rank_logit(best);
    const uint64_t mass = finite && how->wants_logprobs ? total_mass(&shared, &set) : 0;
    if (finite && how->top_count) list_top(&shared, &set, own_best, how->top_count);
    int token = finite ? how->token : 0;
    if (token == KL_DRAW_TOKEN) {
        kl_logit_edit *edits = (kl_logit_edit *)((char *)p.readouts + readout.edits_offset);
        if (readout.mask_offset) set.mask = (uint32_t *)((char *)p.readouts + readout.mask_offset);
        token = draw_edited(&shared, &set, how, edits, best);
    }
    if (!is_own(&set, token)) return;
    if (KL_THREAD == 0) {
        shared.result.finite = finite;
        shared.result.token = token;
        shared.result.logit = set.logits[token] + 0.0F;
        shared.result.top_logit = kl_rank_logit(best);
        shared.result.total_mass = mass;
    }
    deliver(&shared, &p.samples[KL_CLUSTER]);
    deliver(&shared, readout.host_sample);
}
