// The matmul for few rows, which takes weights of any type through registers. A block has a chain
// for each strip and GROUPS groups of rows, and a warp or a relay of warps for each. Two more warps
// feed the weights and the inputs, and a last one finishes the norm if there is one. Without
// experts the grid is a multiple of the row tiles, so a block keeps its rows, of which it has 64 at
// most.
#pragma once

#include "backends/gpu/kernels/hopper/narrow_epilogue.cuh"
#include "backends/gpu/kernels/variants.h"

// Expanding quantized weights takes one warp twice as long as their products take, and a chain
// cannot be split. So where there are few chains, some warps take its stages in turn: each expands
// its own while the others multiply, and the sums go round through shared memory.
template <int GROUPS>
struct Relay {
    int count, own_barrier, next_barrier;
    float4 *mailbox;

    DEVICE Relay(int count, int chain, int member, int mailboxes)
        : count(count), own_barrier(1 + chain * count + member),
          next_barrier(member + 1 < count ? own_barrier + 1 : own_barrier - member),
          mailbox((float4 *)(dynamic_shared + mailboxes) + chain * GROUPS * 32 + KL_LANE) {
    }
    DEVICE void receive(float (&sums)[4 * GROUPS]) const {
        if (count == 1) return;
        sync_threads(own_barrier, 64);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) ((float4 *)sums)[g] = mailbox[32 * g];
    }
    DEVICE void send(const float (&sums)[4 * GROUPS]) const {
        if (count == 1) return;
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) mailbox[32 * g] = ((const float4 *)sums)[g];
        signal_threads(next_barrier, 64);
    }
    DEVICE void start_next_chain() const {
        const float zeros[4 * GROUPS] = {};
        send(zeros);
    }
};

// One stage, of which only the first unit need exist. `weights` and `inputs` are the addresses of
// the strip and of this lane's ldmatrix row in the first panel. A member of a relay gets as much
// ready before its turn as its registers hold.
template <class Weights, int CHUNK, bool RELAYS, int GROUPS>
DEVICE void extend_chains(float (&sums)[4 * GROUPS], const Stage &stage, const Ring &ring,
                          const Relay<GROUPS> &relay, uint32_t weights, uint32_t inputs,
                          bool is_whole) {
    constexpr int UNIT_STEPS = Weights::UNIT / 16,
                  UNIT_BYTES = Weights::HEADER_BYTES + UNIT_STEPS / 4 * Weights::SLICE_BYTES;
    constexpr int STEPS = CHUNK / 16, EARLY = !RELAYS ? 0 : GROUPS <= 2 ? STEPS : 8;
    constexpr int EARLY_PAIRS = RELAYS && GROUPS == 1 ? STEPS / 2 : 1;
    Header header;
    typename Weights::Slice slice;
    uint4 a[STEPS], b[STEPS / 2][GROUPS];
    auto expand = [&](int step) {
        const uint32_t unit = weights + step / UNIT_STEPS * UNIT_BYTES, within = step % UNIT_STEPS;
        if (within == 0) header = Weights::load_header(unit);
        if (step % 4 == 0)
            slice = Weights::load_slice(unit + Weights::HEADER_BYTES +
                                        within / 4 * Weights::SLICE_BYTES);
        a[step] = Weights::fragment(header, slice, within);
    };
    auto load_inputs = [&](int pair) {
        const uint32_t at =
            inputs + pair / 2 * stage.panel_bytes + pair % 2 * (stage.group_bytes / 2);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++)
            b[pair][g] = load_matrices(at + g * stage.group_bytes);
    };
    FOR_UNROLLED (int pair = 0; pair < EARLY_PAIRS; pair++) load_inputs(pair);
    FOR_UNROLLED (int step = 0; step < EARLY; step++) expand(step), pin(a[step]);
    // This returns at once. It is a loop, though, so ptxas cannot move the work above into the
    // turn.
    if (RELAYS) ring.wait_until_filled();
    relay.receive(sums);
    float halfway[4 * GROUPS];
    FOR_UNROLLED (int step = 0; step < STEPS; step++) {
        FOR_UNROLLED (int i = 0; step == UNIT_STEPS && i < 4 * GROUPS; i++) halfway[i] = sums[i];
        if (step % 2 == 0 && step + 2 * EARLY_PAIRS < STEPS) load_inputs(step / 2 + EARLY_PAIRS);
        if (step + EARLY < STEPS) expand(step + EARLY);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++)
            mma(sums + 4 * g, a[step], b[step / 2][g], step % 2);
    }
    // A missing unit is multiplied all the same, since ptxas would move all the work to a branch.
    FOR_UNROLLED (int i = 0; UNIT_STEPS < STEPS && i < 4 * GROUPS; i++)
        sums[i] = is_whole ? sums[i] : halfway[i];
}

template <class Types, int CHUNK, int GROUPS, bool RELAYS>
DEVICE void run_tiles(const kl_matmul_arguments &p, int warp) {
    const int relays = RELAYS ? p.tiling.relays : 1, chain = warp / relays, member = warp % relays;
    const Stage stage(p);
    Ring ring(p.tiling.stages, stage.bytes);
    const Relay<GROUPS> relay(relays, chain, member,
                              KL_GPU_RING_HEADER + p.tiling.stages * stage.bytes);
    const int own_strip = chain % p.tiling.strips, own_group = chain / p.tiling.strips * GROUPS;
    const int group_rows = min(p.rows, 8), lane_row = min(KL_LANE % 8, group_rows - 1);
    const int inputs = stage.inputs_offset + own_group * stage.group_bytes +
                       (KL_LANE / 8 * group_rows + lane_row) * 16;
    const int turns = KL_CEIL_DIV((uint32_t)p.inputs, CHUNK);
    int turn = member;
    ring.advance_by(member);
    if (member + 1 == relays) relay.start_next_chain();
    for (Tiles<false> tiles(p); tiles.next(); turn -= turns) {
        const int strip = tiles.first_strip + own_strip;
        const NarrowEpilogue<GROUPS> epilogue(tiles, strip, own_group);
        float sums[4 * GROUPS] = {};
        Types::template with<CHUNK>(p.weights.parts[part_of(p, strip)].dtype, [&](auto weights) {
#pragma unroll 1
            for (; turn < turns; turn += relays, ring.advance_by(relays)) {
                ring.wait_until_filled();
                extend_chains<decltype(weights), CHUNK, RELAYS>(
                    sums, stage, ring, relay, ring.data() + own_strip * p.tiling.strip_bytes,
                    ring.data() + inputs, (turn + 1) * CHUNK <= p.inputs);
                if (turn + 1 < turns) relay.send(sums);
                ring.release();
            }
        });
        if (turn - relays != turns - 1) continue;
        relay.start_next_chain();
        if (strip >= tiles.all_strips) continue;
        FOR_UNROLLED (int i = 0; Types::SHRUNK && i < 4 * GROUPS; i++) sums[i] *= KL_OPERAND_SHRINK;
        epilogue.finish(sums);
    }
    float unused[4 * GROUPS];
    if (turn == 0) relay.receive(unused);
}

template <class Types, int CHUNK, int GROUPS, bool RELAYS>
DEVICE void narrow_matmul(const kl_matmul_arguments &p) {
    const int chains = p.tiling.strips * (p.tiling.groups / GROUPS),
              chain_warps = chains * p.tiling.relays;
    const int warp = uniform_warp();
    Ring(p.tiling.stages, 0).init(2, chains);
    if (KL_THREAD == 0) barrier_init(shared_address(&norm_results()->ready), 1);
    __syncthreads();
    kl_let_next_kernel_start();
    if (warp < chain_warps) {
        run_tiles<Types, CHUNK, GROUPS, RELAYS>(p, warp);
    } else if (warp == chain_warps) {
        feed_weights<false, 1, Types::HAS_SHORT_UNITS>(p, 0);
    } else if (warp == chain_warps + 1) {
        feed_inputs<false, Types::HAS_SHORT_UNITS>(p);
    } else if (p.norm.squares) {
        finish_norm(p);
    }
}

// A block may have 16 warps, which leaves each thread 128 registers.
#define NARROW_KERNEL(kind, RELAYS, type, Types, chunk, height)                                    \
    extern "C" __global__ void __maxnreg__(RELAYS ? 128 : 64 + 16 * height) IN_SET(                \
        kind##_##type##_##chunk##_##height)(const __grid_constant__ kl_matmul_arguments p) {       \
        narrow_matmul<Types, chunk, height, RELAYS>(p);                                            \
    }
