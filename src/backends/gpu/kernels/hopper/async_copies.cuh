// The functions of bulk_copies.cuh for the `mma` set. A cluster is one block, all accesses go
// through one proxy, and L2 gets no hints.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

constexpr int ARRIVALS_PER_FILL = 32;

DEVICE void sync_cluster() {
    __syncthreads();
}

DEVICE void proxy_fence() {
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(barrier), "r"(arrivals));
}

DEVICE void barrier_arrive_in(int, uint32_t barrier) {
    barrier_arrive(barrier);
}

DEVICE void barrier_wait(uint32_t barrier, int phase) {
    PTX("{.reg .pred p; L: .pragma \"nounroll\";"
        "mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra L;}",
        "r"(barrier), "r"(phase));
    __syncwarp();
}

DEVICE uint64_t cache_policy(bool) {
    return 0;
}

DEVICE void expect_bytes(uint32_t, int) {
}

// The whole warp makes each lane's copy in turn. A lane arrives once its pieces have.
DEVICE void copy(bool wants, uint32_t to, const void *from, int bytes, uint32_t barrier, uint64_t,
                 bool = false, uint16_t = 0) {
    for (uint32_t lanes = __ballot_sync(~0U, wants); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const uint32_t start = __shfl_sync(~0U, to, lane), end = __shfl_sync(~0U, to + bytes, lane);
        uint64_t source = __shfl_sync(~0U, (uint64_t)from, lane) + 16 * KL_LANE;
#pragma unroll 1
        for (uint32_t first = start; first < end; first += 2048, source += 2048) {
            FOR_UNROLLED (int offset = 0; offset < 2048; offset += 512) {
                const uint32_t at = first + offset + 16 * KL_LANE;
                PTX("{.reg .pred p; setp.lt.u32 p, %0, %2; @p cp.async.cg.shared.global [%0], "
                    "[%1], 16;}",
                    "r"(at), "l"(source + offset), "r"(end));
            }
        }
    }
    PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(barrier));
}

DEVICE void end_copies() {
    PTX("cp.async.wait_all;");
}

DEVICE void prefetch_l2(const void *, int) {
}
