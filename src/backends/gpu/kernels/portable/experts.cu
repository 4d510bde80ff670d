/* The kernels around the expert matmuls. Both profiles use them. Which place a slot gets depends on
 * the order of atomic additions, but no result depends on its place. */
#include "backends/gpu/kernels/common.cuh"

enum { THREADS = KL_GPU_ROUTE_THREADS, WARPS = THREADS / 32, HELD = 8, EARLY_SLOTS = 8 };

KL_INLINE float warp_total(float value) {
    FOR_UNROLLED (int mask = 16; mask; mask /= 2) value += kl_swap_floats(value, mask);
    return value;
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
        held[i] = expert < experts ? kl_token_rank(logits[expert], expert) : 0;
    }
    for (int expert = KL_LANE; expert < experts; expert += 32)
        poison = fmaf(logits[expert], 0.0F, poison);
    for (int slot = 0; slot < used; slot++) {
        uint64_t best = 0;
        FOR_UNROLLED (int i = 0; i < HELD; i++)
            best = held[i] < ceiling && held[i] > best ? held[i] : best;
        for (int expert = KL_LANE + 32 * HELD; expert < experts; expert += 32) {
            const uint64_t rank = kl_token_rank(logits[expert], expert);
            best = rank < ceiling && rank > best ? rank : best;
        }
        ceiling = kl_reduce_warp(best, 0);
        if (!slot) top = kl_rank_logit(ceiling);
        if (slot == KL_LANE) own = ceiling;
    }
    const float share = KL_LANE < used ? kl_router_share(kl_rank_logit(own), top) : 0.0F;
    if (p->normalizes) { /* every lane adds the slots' shares in order */
        for (int slot = 0; slot < used; slot++) total += kl_swap_floats(share, KL_LANE ^ slot);
    } else {
        for (int expert = KL_LANE; expert < experts; expert += 32)
            total += kl_router_share(logits[expert], top);
        total = warp_total(total);
    }
    poison = warp_total(poison);
    if (KL_LANE >= used) return -1;
    float *routes = p->routing.routes.data + (size_t)row * p->routing.routes.stride;
    const bool finite = poison == 0.0F;
    const int expert = finite ? kl_rank_token(own) : KL_LANE;
    routes[KL_LANE] = (float)expert;
    routes[used + KL_LANE] = finite ? share / total : poison;
    return expert;
}

/* Grid (rows / 32). */
KL_KERNEL(KL_GPU_ROUTE_THREADS) route(const kl_route_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X * WARPS + KL_WARP;
    if (row < p.routing.row_count) route_row(&p, row);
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

/* The expert of a slot, numbered row * used + slot, or -1 in a padding row. */
KL_INLINE int expert_of(const kl_gpu_routing *routing, int pair) {
    const int row = pair / routing->used;
    if (routing->rows[row].role == KL_ROW_PADDING) return -1;
    return (int)routing->routes.data[(size_t)row * routing->routes.stride + pair % routing->used];
}

/* Lists the tiles, and turns each expert's count into its first place. */
KL_INLINE void list_tiles(const kl_gpu_expert_tiles *list, uint32_t *counters,
                          uint32_t (*warp_sums)[WARPS]) {
    kl_sync_block();
    const int groups = KL_CEIL_DIV((int)counters[KL_THREAD], 8), height = list->most_groups;
    const int tiles = KL_CEIL_DIV(groups, height);
    const int first_group = (int)sum_before(groups, warp_sums[0]);
    const int first_tile = (int)sum_before(tiles, warp_sums[1]);
    counters[KL_THREAD] = first_group * 8;
    for (int i = 0; i < tiles; i++) {
        const kl_gpu_expert_tile tile = {KL_THREAD, first_group + i * height,
                                         KL_MIN(height, groups - i * height)};
        list->tiles[first_tile + i] = tile;
    }
    kl_sync_block();
}

KL_INLINE void give_place(const kl_gpu_routing *routing, uint32_t *counter, int row, int slot) {
    const int place = (int)kl_atomic_add(counter, 1);
    routing->places[row * routing->used + slot] = place;
    routing->sources[place] = row;
}

/* Gives the slots their places, and lists the tiles. One block, with a thread or more for each
 * expert. If it routes first, it also has a warp for each row, and a lane keeps its slot's expert.
 */
KL_KERNEL(KL_GPU_ROUTE_THREADS) group(const kl_route_arguments p) {
    KL_SHARED uint32_t counters[THREADS], warp_sums[2][WARPS];
    const kl_gpu_routing *routing = &p.routing;
    const int routed = p.routes_first ? 0 : routing->row_count * routing->used;
    const bool has_row = p.routes_first && KL_WARP < routing->row_count;
    kl_let_next_kernel_start();
    counters[KL_THREAD] = 0;
    const bool is_wanted = has_row && routing->rows[KL_WARP].role != KL_ROW_PADDING;
    kl_sync_block();
    kl_wait_for_previous_kernel();
    const int own = has_row ? route_row(&p, KL_WARP) : -1;
    if (is_wanted && own >= 0) kl_atomic_add(&counters[own], 1);
    for (int place = KL_THREAD; place < routing->place_count; place += p.threads)
        routing->sources[place] = -1;
    for (int tile = KL_THREAD; tile < p.tiles.count; tile += p.threads)
        p.tiles.tiles[tile].group_count = 0;
    for (int pair = KL_THREAD; pair < routed; pair += p.threads) {
        const int expert = expert_of(routing, pair);
        if (expert >= 0) kl_atomic_add(&counters[expert], 1);
    }
    list_tiles(&p.tiles, counters, warp_sums);
    if (is_wanted && own >= 0) give_place(routing, &counters[own], KL_WARP, KL_LANE);
    for (int pair = KL_THREAD; pair < routed; pair += p.threads) {
        const int expert = expert_of(routing, pair);
        if (expert >= 0)
            give_place(routing, &counters[expert], pair / routing->used, pair % routing->used);
    }
}

/* Grid (places / 8, columns / threads); a thread copies 8 columns. The kernels after this one start
 * only once it has waited, so they may read the routing at once. */
KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) gather(const kl_gather_arguments p) {
    kl_wait_for_previous_kernel();
    kl_let_next_kernel_start();
    const int place = KL_BLOCK_X * 8 + KL_THREAD % 8, row = p.sources[place];
    const int column = KL_COLUMN / 8 * 8;
    if (row < 0) return;
    const kl_four_floats *in =
        (const kl_four_floats *)(p.in + (size_t)row * p.result.width + column);
    const kl_four_floats values[2] = {in[0], in[1]};
    if (!column) p.gathered_inverse_rms[place] = p.inverse_rms[row];
    if (p.result.to_bf16) {
        kl_four_words pairs = {};
        FOR_UNROLLED (int i = 0; i < 8; i++)
            pairs.at[i / 2] |= (uint32_t)kl_to_bf16(values[i / 4].at[i % 4]) << i % 2 * 16;
        *(kl_four_words *)((uint16_t *)p.result.staged +
                           kl_staged_index(place, column, p.result.rows)) = pairs;
    } else {
        kl_four_floats *out =
            (kl_four_floats *)((float *)p.result.staged + (size_t)place * p.result.width + column);
        out[0] = values[0];
        out[1] = values[1];
    }
}

/* A thread for each element. It reads the routing before it waits, since each later load queues
 * behind the next matmul's weights. */
KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) combine(const kl_combine_arguments p) {
    kl_let_next_kernel_start();
    const int row = KL_BLOCK_X, column = KL_COLUMN, used = p.routing.used;
    const float gain = p.result.gain ? p.result.gain[column] : 1.0F;
    const int slots = p.routing.rows[row].role == KL_ROW_PADDING ? 0 : used;
    /* Volatile, because L1 may still hold an earlier layer's. */
    const volatile int32_t *places = p.routing.places + row * used;
    const volatile float *weights =
        p.routing.routes.data + (size_t)row * p.routing.routes.stride + used;
    int early_places[EARLY_SLOTS];
    float early_weights[EARLY_SLOTS], results[EARLY_SLOTS], sum = 0;
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++) {
        early_places[slot] = slot < slots ? places[slot] : 0;
        early_weights[slot] = slot < slots ? weights[slot] : 0.0F;
    }
    kl_wait_for_previous_kernel();
    const float residual = *kl_element(p.result.out, row, column);
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++)
        results[slot] = p.results.data[(size_t)early_places[slot] * p.results.stride + column];
    FOR_UNROLLED (int slot = 0; slot < EARLY_SLOTS; slot++)
        sum = slot < slots ? fmaf(early_weights[slot], results[slot], sum) : sum;
    for (int slot = EARLY_SLOTS; slot < slots; slot++)
        sum = fmaf(weights[slot], p.results.data[(size_t)places[slot] * p.results.stride + column],
                   sum);
    if (p.shared.data)
        sum = fmaf(kl_sigmoid(*kl_element(p.shared_gate, row, 0)),
                   *kl_element(p.shared, row, column), sum);
    kl_store_warp_result(&p.result, row, column, residual + sum, gain);
}
