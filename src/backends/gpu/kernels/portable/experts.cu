/* The kernels around the expert matmuls. Both profiles use them. Which place a slot gets depends on
 * the order of atomic additions, but no result depends on its place. */
#include "backends/gpu/kernels/quads.cuh"

enum { THREADS = KL_GPU_ROUTE_THREADS, WARPS = THREADS / 32, HELD = 8, EARLY_SLOTS = 8 };

/* The best first, by Batcher's network. */
KL_INLINE void sort_held(uint64_t *held) {
    FOR_UNROLLED (int run = 1; run < HELD; run *= 2) {
        FOR_UNROLLED (int gap = run; gap; gap /= 2) {
            FOR_UNROLLED (int i = 0; i + gap < HELD; i++) {
                const int is_pair =
                    (i & gap) == gap % run && i / (2 * run) == (i + gap) / (2 * run);
                if (!is_pair) continue;
                const uint64_t first = held[i], second = held[i + gap];
                held[i] = KL_MAX(first, second);
                held[i + gap] = KL_MIN(first, second);
            }
        }
    }
}

/* One warp does a row. Lane l ranks the experts l, l + 32 and so on, holding the first few in
 * registers, and ends up with slot l, whose expert it returns, or -1. */
KL_INLINE int route_row(const kl_route_arguments *p, int row) {
    const int experts = p->routing.experts, used = p->routing.used;
    const float *logits = p->logits.data + (size_t)row * p->logits.stride;
    uint64_t held[HELD], ceiling = ~(uint64_t)0, own = 0;
    float poison = 0, top = 0, total = 0;
    FOR_UNROLLED (int i = 0; i < HELD; i++) {
        const int expert = KL_LANE + 32 * i;
        const float logit = logits[KL_MIN(expert, experts - 1)];
        held[i] = expert < experts ? kl_token_rank(logit, expert) : 0;
        poison = fmaf(logit, 0.0F, poison);
    }
    sort_held(held);
#pragma unroll 1
    for (int expert = KL_LANE + 32 * HELD; expert < experts; expert += 32)
        poison = fmaf(logits[expert], 0.0F, poison);
#pragma unroll 1
    for (int slot = 0; slot < used; slot++) {
        uint64_t best = held[0];
#pragma unroll 1
        for (int expert = KL_LANE + 32 * HELD; expert < experts; expert += 32) {
            const uint64_t rank = kl_token_rank(logits[expert], expert);
            best = rank < ceiling && rank > best ? rank : best;
        }
        ceiling = kl_reduce_warp(best, 0);
        const int is_taken = held[0] == ceiling;
        FOR_UNROLLED (int i = 0; i < HELD; i++)
            held[i] = !is_taken ? held[i] : i + 1 < HELD ? held[i + 1] : 0;
        if (!slot) top = kl_rank_logit(ceiling);
        if (slot == KL_LANE) own = ceiling;
    }
    const float share = KL_LANE < used ? kl_router_share(kl_rank_logit(own), top) : 0.0F;
    if (p->normalizes) { /* every lane adds the slots' shares in order */
        for (int slot = 0; slot < used; slot++) total += kl_swap_floats(share, KL_LANE ^ slot);
    } else {
        for (int expert = KL_LANE; expert < experts; expert += 32)
            total += kl_router_share(logits[expert], top);
        total = kl_warp_total(total);
    }
    poison = kl_warp_total(poison);
    if (KL_LANE >= used) return -1;
    float *routes = p->routing.routes.data + (size_t)row * p->routing.routes.stride;
    const bool finite = poison == 0.0F;
    const int expert = finite ? kl_rank_token(own) : KL_LANE;
    routes[KL_LANE] = (float)expert;
    routes[used + KL_LANE] = finite ? share / total : poison;
    return expert;
}

/* A lane's slot, in the kernels with a warp for each row and a thread or more for each expert.
 * Their grid is (rows / 32). */
typedef struct own_slot {
    int row, index; /* of the slot among those of all rows */
    int is_wanted;  /* it exists, in a row that is not padding */
    int expert, rank;
} own_slot;

KL_INLINE own_slot find_slot(const kl_gpu_routing *routing) {
    const int row = KL_BLOCK_X * WARPS + KL_WARP;
    const int exists = row < routing->row_count && KL_LANE < routing->used;
    const own_slot slot = {row, row * routing->used + KL_LANE,
                           exists && routing->rows[row].role != KL_ROW_PADDING, 0, 0};
    return slot;
}

/* Routes the block's rows, counts each expert's slots among them, and ranks those. */
KL_INLINE void route_and_count(const kl_route_arguments *p, own_slot *slot, uint32_t *counts) {
    counts[KL_THREAD] = 0;
    kl_sync_block();
    kl_wait_for_previous_kernel();
    if (slot->row < p->routing.row_count) slot->expert = route_row(p, slot->row);
    if (slot->is_wanted) slot->rank = (int)kl_atomic_add(&counts[slot->expert], 1);
    kl_sync_block();
}

KL_KERNEL(KL_GPU_ROUTE_THREADS) route(const kl_route_arguments p) {
    KL_SHARED uint32_t counts[THREADS], earlier[THREADS];
    kl_let_next_kernel_start();
    own_slot slot = find_slot(&p.routing);
    route_and_count(&p, &slot, counts);
    if (counts[KL_THREAD])
        earlier[KL_THREAD] = kl_atomic_add(&p.totals[KL_THREAD], counts[KL_THREAD]);
    kl_sync_block();
    if (slot.is_wanted) p.ranks[slot.index] = (int)earlier[slot.expert] + slot.rank;
}

/* The sum of `value` over the threads before this one. `warp_sums` is used once. */
KL_INLINE uint32_t sum_before(uint32_t value, uint32_t *warp_sums) {
    uint32_t before = 0;
    FOR_UNROLLED (int mask = 1; mask < 32; mask *= 2) {
        const uint32_t other = kl_swap_lanes(value, mask);
        if (KL_LANE & mask) before += other;
        value += other;
    }
    if (KL_LANE == 0) warp_sums[KL_WARP] = value;
    kl_sync_block();
    uint32_t earlier = KL_LANE < KL_WARP ? warp_sums[KL_LANE] : 0;
    FOR_UNROLLED (int mask = 1; mask < 32; mask *= 2) earlier += kl_swap_lanes(earlier, mask);
    return before + earlier;
}

typedef struct group_shared {
    uint32_t counts[THREADS], first_places[THREADS], warp_sums[2][WARPS];
    int place_count, tile_count; /* in use */
    int is_last;
} group_shared;

/* What the routing kernel left. */
KL_INLINE void load_counts(const kl_route_arguments *p, own_slot *slot, uint32_t *counts) {
    const kl_gpu_buffer routes = p->routing.routes;
    kl_wait_for_previous_kernel();
    counts[KL_THREAD] = KL_THREAD < p->routing.experts ? p->totals[KL_THREAD] : 0;
    if (!slot->is_wanted) return;
    slot->expert = (int)routes.data[(size_t)slot->row * routes.stride + KL_LANE];
    slot->rank = p->ranks[slot->index];
}

/* By the last block to have used them. */
KL_INLINE void clear_totals(const kl_route_arguments *p, group_shared *shared) {
    const uint32_t blocks = KL_CEIL_DIV(p->routing.row_count, WARPS);
    if (KL_THREAD == 0)
        shared->is_last = kl_atomic_add(&p->totals[p->routing.experts], 1) == blocks - 1;
    kl_sync_block();
    for (int i = KL_THREAD; shared->is_last && i <= p->routing.experts; i += THREADS)
        p->totals[i] = 0;
}

/* Finds each expert's first place. The first block also lists its tiles, and empties the places
 * that fill its last group. */
KL_INLINE void lay_out_experts(const kl_route_arguments *p, group_shared *shared) {
    const int count = (int)shared->counts[KL_THREAD], groups = KL_CEIL_DIV(count, 8);
    const int height = p->tiles.most_groups, tiles = KL_CEIL_DIV(groups, height);
    const int first_group = (int)sum_before(groups, shared->warp_sums[0]);
    const int first_tile = (int)sum_before(tiles, shared->warp_sums[1]);
    shared->first_places[KL_THREAD] = 8 * first_group;
    if (KL_THREAD == p->threads - 1) {
        shared->place_count = 8 * (first_group + groups);
        shared->tile_count = first_tile + tiles;
    }
    kl_sync_block();
    if (KL_BLOCK_X) return;
    for (int i = 0; i < tiles; i++) {
        const kl_gpu_expert_tile tile = {KL_THREAD, first_group + i * height,
                                         KL_MIN(height, groups - i * height)};
        p->tiles.tiles[first_tile + i] = tile;
    }
    for (int rank = count; rank < 8 * groups; rank++)
        p->routing.sources[8 * first_group + rank] = -1;
}

/* Gives the slots their places, and lists the tiles. A lone block routes first. */
KL_KERNEL(KL_GPU_ROUTE_THREADS) group(const kl_route_arguments p) {
    KL_SHARED group_shared shared;
    const kl_gpu_routing *routing = &p.routing;
    kl_let_next_kernel_start();
    own_slot slot = find_slot(routing);
    if (p.routes_first) {
        route_and_count(&p, &slot, shared.counts);
    } else {
        load_counts(&p, &slot, shared.counts);
    }
    lay_out_experts(&p, &shared);
    if (slot.is_wanted) {
        const int place = (int)shared.first_places[slot.expert] + slot.rank;
        routing->places[slot.index] = place;
        routing->sources[place] = slot.row;
    }
    if (!p.routes_first) clear_totals(&p, &shared);
    if (KL_BLOCK_X) return;
    for (int place = shared.place_count + KL_THREAD; place < routing->place_count;
         place += p.threads)
        routing->sources[place] = -1;
    for (int tile = shared.tile_count + KL_THREAD; tile < p.tiles.count; tile += p.threads)
        p.tiles.tiles[tile].group_count = 0;
}

KL_INLINE void stage_eight(const kl_gpu_result *result, int place, int column,
                           const kl_four_floats *values) {
    if (result->to_bf16) {
        kl_four_words pairs;
        FOR_UNROLLED (int i = 0; i < 8; i += 2)
            pairs.at[i / 2] = kl_pack_bf16(values[i / 4].at[i % 4], values[i / 4].at[i % 4 + 1]);
        *(kl_four_words *)((uint16_t *)result->staged +
                           kl_staged_index(place, column, result->rows)) = pairs;
    } else {
        kl_four_floats *out =
            (kl_four_floats *)((float *)result->staged + (size_t)place * result->width + column);
        out[0] = values[0];
        out[1] = values[1];
    }
}

/* Grid (places / 32, columns / 128), so that the columns in use stay in L2. The kernels after this
 * one start only once it has waited, so they may read the routing at once. */
KL_KERNEL(KL_GPU_GATHER_THREADS) gather(const kl_gather_arguments p) {
    enum { HALF = KL_GPU_PADDING / 2 };
    kl_wait_for_previous_kernel();
    kl_let_next_kernel_start();
    const int place = KL_BLOCK_X * KL_GPU_GATHERED_PLACES + KL_THREAD / HALF * 8 + KL_THREAD % 8;
    const int column = KL_BLOCK_Y * KL_GPU_PADDING + KL_THREAD % HALF / 8 * 8;
    const int row = place < p.result.rows ? p.sources[place] : -1;
    if (row < 0) return;
    const kl_four_floats *in =
        (const kl_four_floats *)(p.in + (size_t)row * p.result.width + column);
    const kl_four_floats values[4] = {in[0], in[1], in[HALF / 4], in[HALF / 4 + 1]};
    if (!column) p.gathered_inverse_rms[place] = p.inverse_rms[row];
    FOR_UNROLLED (int i = 0; i < 2; i++)
        stage_eight(&p.result, place, column + i * HALF, values + 2 * i);
}

KL_INLINE void add_share(kl_four_floats *sum, float weight, kl_four_floats result) {
    FOR_UNROLLED (int i = 0; i < 4; i++) sum->at[i] = fmaf(weight, result.at[i], sum->at[i]);
}

KL_INLINE kl_four_floats result_at(const kl_combine_arguments *p, int place, int column) {
    return kl_load_quad_at(p->results.data + (size_t)place * p->results.stride + column);
}

/* It reads the routing before it waits, since each later load queues behind the next matmul's
 * weights. */
KL_KERNEL(KL_GPU_QUAD_THREADS) combine(const kl_combine_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.result.rows, p.result.width);
    const int row = own.row, used = p.routing.used;
    const kl_four_floats gain = kl_load_gain(&p.result, own.column);
    const int slots = own.exists && p.routing.rows[row].role != KL_ROW_PADDING ? used : 0;
    /* Volatile, because L1 may still hold an earlier layer's. */
    const volatile int32_t *places = p.routing.places + row * used;
    const volatile float *weights =
        p.routing.routes.data + (size_t)row * p.routing.routes.stride + used;
    int early_places[EARLY_SLOTS];
    float early_weights[EARLY_SLOTS];
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++) {
        early_places[slot] = slot < slots ? places[slot] : 0;
        early_weights[slot] = slot < slots ? weights[slot] : 0.0F;
    }
    kl_wait_for_previous_kernel();
    kl_four_floats total = {}, sum = {}, results[EARLY_SLOTS];
    if (own.exists) total = kl_load_quad(p.result.out, row, own.column);
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++)
        results[slot] = result_at(&p, early_places[slot], own.column);
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++) {
        if (slot < slots) add_share(&sum, early_weights[slot], results[slot]);
    }
    for (int slot = EARLY_SLOTS; slot < slots; slot++)
        add_share(&sum, weights[slot], result_at(&p, places[slot], own.column));
    if (p.shared.data)
        add_share(&sum, kl_sigmoid(*kl_element(p.shared_gate, row, 0)),
                  kl_load_quad(p.shared, row, own.column));
    FOR_UNROLLED (int i = 0; i < 4; i++) total.at[i] += sum.at[i];
    kl_store_quad_result(&p.result, own, total, gain);
}
