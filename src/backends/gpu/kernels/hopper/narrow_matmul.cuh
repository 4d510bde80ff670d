// The `hopper` matmul for few rows, on mma.sync. A block has a chain for each strip and GROUPS
// groups of rows, and a warp or a relay of warps for each chain. Three more warps feed the weights,
// feed the inputs and finish the norm. Without experts the grid is a multiple of the row tiles, so
// a block keeps its rows, of which it has 64 at most.
#pragma once

#include "backends/gpu/kernels/hopper/matmul.cuh"
#include "backends/gpu/kernels/variants.h"

struct NormResults {
    float inverse_rms[64];
    uint64_t ready;
};

DEVICE void finish_norm(const kl_matmul_arguments &p, NormResults *results, int first_row) {
#pragma unroll 1
    for (int done = 0; done < min(p.tiling.groups * 8, p.rows - first_row); done += 8) {
        const float inverse_rms = kl_warp_inverse_rms(&p.norm, first_row + done);
        if (KL_LANE % 4 == 0) results->inverse_rms[done + KL_LANE / 4] = inverse_rms;
    }
    __syncwarp();
    if (KL_LANE == 0) barrier_arrive(shared_address(&results->ready));
}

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
    DEVICE void receive(float (&sums)[GROUPS][4]) const {
        if (count == 1) return;
        sync_threads(own_barrier, 64);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) *(float4 *)sums[g] = mailbox[32 * g];
    }
    DEVICE void send(const float (&sums)[GROUPS][4]) const {
        if (count == 1) return;
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) mailbox[32 * g] = *(const float4 *)sums[g];
        signal_threads(next_barrier, 64);
    }
    DEVICE void start_next_chain() const {
        const float zeros[GROUPS][4] = {};
        send(zeros);
    }
};

// One stage, which is one unit. `weights` and `inputs` are the addresses of the strip and of this
// lane's ldmatrix row in the first panel.
template <class Weights, int GROUPS>
DEVICE void extend_chains(float (&sums)[GROUPS][4], const Stage &stage, const Relay<GROUPS> &relay,
                          uint32_t weights, uint32_t inputs) {
    constexpr int STEPS = Weights::UNIT / 16, EARLY = Weights::HEADER_BYTES ? 8 : 0;
    const Header header = Weights::load_header(weights);
    typename Weights::Slice slice;
    uint4 a[STEPS], b[STEPS / 2][GROUPS];
    auto expand = [&](int step) {
        if (step % 4 == 0)
            slice = Weights::load_slice(weights + Weights::HEADER_BYTES +
                                        step / 4 * Weights::SLICE_BYTES);
        a[step] = Weights::fragment(header, slice, step);
    };
    auto load_inputs = [&](int pair) {
        const uint32_t at =
            inputs + pair / 2 * stage.panel_bytes + pair % 2 * (stage.group_bytes / 2);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++)
            b[pair][g] = load_matrices(at + g * stage.group_bytes);
    };
    load_inputs(0);
    FOR_UNROLLED (int step = 0; step < EARLY; step++) expand(step), pin(a[step]);
    relay.receive(sums);
    FOR_UNROLLED (int step = 0; step < STEPS; step++) {
        if (step % 2 == 0 && step + 2 < STEPS) load_inputs(step / 2 + 1);
        if (step + EARLY < STEPS) expand(step + EARLY);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) mma(sums[g], a[step], b[step / 2][g], step % 2);
    }
}

template <class Types, int CHUNK, int GROUPS>
DEVICE void run_tiles(const kl_matmul_arguments &p, const NormResults *norm, int chain,
                      int member) {
    const Stage stage(p);
    Ring ring(p.tiling.stages, stage.bytes);
    const Relay<GROUPS> relay(Types::SHRUNK ? p.tiling.relays : 1, chain, member,
                              KL_GPU_RING_HEADER + p.tiling.stages * stage.bytes);
    const int own_strip = chain % p.tiling.strips, own_group = chain / p.tiling.strips * GROUPS;
    const int group_rows = min(p.rows, 8), lane_row = min(KL_LANE % 8, group_rows - 1);
    const int inputs = stage.inputs_offset + own_group * stage.group_bytes +
                       (KL_LANE / 8 * group_rows + lane_row) * 16;
    const int units = p.inputs / p.tiling.chunk;
    int unit = member;
    ring.advance_by(member);
    if (member + 1 == relay.count) relay.start_next_chain();
    for (Tiles<false> tiles(p); tiles.next(); unit -= units) {
        const int strip = tiles.first_strip + own_strip, group = tiles.first_group + own_group;
        const Epilogue epilogue(p, min(strip, tiles.all_strips - 1), group,
                                tiles.groups - own_group);
        kl_wait_for_previous_kernel();
        float sums[GROUPS][4] = {};
        float4 residual[GROUPS];
        float2 given_factors[GROUPS];
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            residual[g] = epilogue.load_residual(g);
            given_factors[g] = epilogue.load_inverse_rms(g);
        }
        Types::template with<CHUNK>(p.weights.parts[part_of(p, strip)].dtype, [&](auto weights) {
#pragma unroll 1
            for (; unit < units; unit += relay.count, ring.advance_by(relay.count)) {
                ring.wait_until_filled();
                extend_chains<decltype(weights)>(sums, stage, relay,
                                                 ring.data() + own_strip * p.tiling.strip_bytes,
                                                 ring.data() + inputs);
                if (unit + 1 < units) relay.send(sums);
                ring.release();
            }
        });
        if (unit - relay.count != units - 1) continue;
        relay.start_next_chain();
        if (strip >= tiles.all_strips) continue;
        if (p.norm.squares) barrier_wait(shared_address(&norm->ready), 0);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            const float *factors = norm->inverse_rms + Epilogue::first_row(own_group + g);
            const float2 inverse_rms = p.norm.squares ? *(const float2 *)factors : given_factors[g];
            FOR_UNROLLED (int i = 0; Types::SHRUNK && i < 4; i++) sums[g][i] *= KL_OPERAND_SHRINK;
            if (p.out.blocked) {
                epilogue.store(sums[g], residual[g], inverse_rms, g);
                if (p.staged) epilogue.stage_results(sums[g], g);
            } else if (p.out.data) {
                epilogue.store_logits(sums[g], inverse_rms, g);
            } else {
                epilogue.finish_swiglu(sums[g], inverse_rms, g);
            }
        }
    }
    float unused[GROUPS][4];
    if (unit == 0) relay.receive(unused);
}

template <class Types, int CHUNK, int GROUPS>
DEVICE void narrow_matmul(const kl_matmul_arguments &p) {
    NormResults *norm = (NormResults *)(dynamic_shared + Ring::SPARE_OFFSET);
    const int warp = uniform_warp(), chains = p.tiling.strips * (p.tiling.groups / GROUPS);
    const int relays = Types::SHRUNK ? p.tiling.relays : 1, chain_warps = chains * relays;
    Ring(p.tiling.stages, 0).init(2, chains);
    if (KL_THREAD == 0) barrier_init(shared_address(&norm->ready), 1);
    __syncthreads();
    kl_let_next_kernel_start();
    if (warp < chain_warps) {
        run_tiles<Types, CHUNK, GROUPS>(p, norm, warp / relays, warp % relays);
    } else if (warp == chain_warps) {
        feed_weights<false, 1>(p, 0);
    } else if (warp == chain_warps + 1) {
        feed_inputs<false>(p);
    } else if (p.norm.squares) {
        Tiles<false> tiles(p);
        if (!tiles.next()) return;
        kl_wait_for_previous_kernel();
        finish_norm(p, norm, tiles.first_group * 8);
    }
}

// A block may have 16 warps, which leaves each thread 128 registers.
#define NARROW_KERNEL(type, Types, chunk, groups)                                                  \
    extern "C" __global__ void __maxnreg__(KL_MIN((Types::SHRUNK ? 80 : 64) + 16 * groups, 128))   \
        IN_SET(narrow_##type##_##chunk##_##groups)(                                                \
            const __grid_constant__ kl_matmul_arguments p) {                                       \
        narrow_matmul<Types, chunk, groups>(p);                                                    \
    }
