// How the `hopper` set fills shared memory. async_copies.cuh has the same functions.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

constexpr int ARRIVALS_PER_FILL = 1; // of one warp

// This orders only barrier_init. Ordering every access would take most of a microsecond.
DEVICE void sync_cluster() {
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
}

// Orders this thread's shared-memory accesses before those of the copy engine and of wgmma.
DEVICE void proxy_fence() {
    PTX("fence.proxy.async.shared::cta;");
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    PTX("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;",
        "r"(barrier), "r"(arrivals));
}

// At the same barrier of another block of the cluster.
DEVICE void barrier_arrive_in(int block, uint32_t barrier) {
    PTX("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
        "[a];}",
        "r"(barrier), "r"(block));
}

DEVICE void barrier_wait(uint32_t barrier, int phase) {
    PTX("{.reg .pred p; L: .pragma \"nounroll\";"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}",
        "r"(barrier), "r"(phase));
}

DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t once, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return read_once ? once : normal;
}

// A warp calls this with the bytes that its share of a stage will have, and then `copy` once.
DEVICE void expect_bytes(uint32_t barrier, int bytes) {
    if (KL_LANE == 0)
        PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(barrier), "r"(bytes));
    __syncwarp();
}

// Each lane that `wants` to has its own bytes copied, a multiple of 16. If `is_shared`, they go to
// the same place and barrier in each block of the cluster that has a bit in `blocks`.
DEVICE void copy(bool wants, uint32_t to, const void *from, int bytes, uint32_t barrier,
                 uint64_t policy, bool is_shared = false, uint16_t blocks = 0) {
    if (wants && !is_shared) {
        PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;",
            "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy));
    } else if (wants) {
        PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;",
            "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(blocks), "l"(policy));
    }
}

// As `copy`, for a warp that takes one box of a map, from the given strip and inputs over 8.
DEVICE void copy_box(uint32_t to, const kl_gpu_tensor_map *map, int strip, int eighth,
                     uint32_t barrier, uint64_t policy, bool is_shared, uint16_t blocks) {
    if (KL_LANE == 0 && !is_shared) {
        PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;",
            "r"(to), "l"(map), "r"(strip), "r"(eighth), "r"(barrier), "l"(policy));
    } else if (KL_LANE == 0) {
        PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5, %6;",
            "r"(to), "l"(map), "r"(strip), "r"(eighth), "r"(barrier), "h"(blocks), "l"(policy));
    }
}

// Before a warp that has copied may end.
DEVICE void end_copies() {
}

DEVICE void prefetch_l2(const void *from, int bytes) {
    PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", "l"(from), "r"(bytes));
}
