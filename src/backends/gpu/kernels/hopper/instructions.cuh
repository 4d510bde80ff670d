// The PTX instructions that the `hopper` kernels use. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda_bf16.h>

#include "backends/gpu/kernels/common.cuh"

#define DEVICE __device__ __forceinline__
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

extern __shared__ __align__(128) unsigned char dynamic_shared[];

constexpr uint32_t BF16_ONES = 0x3f803f80;

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Going through a shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform_warp() {
    return __shfl_sync(~0U, KL_WARP, 0);
}

// ---- Barriers and copies ----

DEVICE void sync_threads(int barrier, int threads) {
    PTX("bar.sync %0, %1;", "r"(barrier), "r"(threads));
}

// Counts this warp at a barrier without waiting there.
DEVICE void signal_threads(int barrier, int threads) {
    PTX("bar.arrive %0, %1;", "r"(barrier), "r"(threads));
}

DEVICE void sync_cluster() {
    PTX("barrier.cluster.arrive; barrier.cluster.wait;");
}

// Orders this thread's shared-memory accesses before those of the copy engine and of wgmma.
DEVICE void proxy_fence() {
    PTX("fence.proxy.async.shared::cta;");
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    PTX("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;",
        "r"(barrier), "r"(arrivals));
}

DEVICE void barrier_expect(uint32_t barrier, int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(barrier), "r"(bytes));
}

DEVICE void barrier_arrive(uint32_t barrier) {
    PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(barrier));
}

// At the same barrier of another block of the cluster.
DEVICE void barrier_arrive_in(int block, uint32_t barrier) {
    PTX("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
        "[a];}",
        "r"(barrier), "r"(block));
}

DEVICE void barrier_wait(uint32_t barrier, int phase) {
    PTX("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}",
        "r"(barrier), "r"(phase));
}

DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t once, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return read_once ? once : normal;
}

DEVICE void bulk_copy(uint32_t to, const void *from, int bytes, uint32_t barrier, uint64_t policy) {
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;",
        "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy));
}

// To the same place and barrier in each block of the cluster that has a bit in `blocks`.
DEVICE void bulk_multicast(uint32_t to, const void *from, int bytes, uint32_t barrier,
                           uint16_t blocks, uint64_t policy) {
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;",
        "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(blocks), "l"(policy));
}

DEVICE void prefetch_l2(const void *from, int bytes) {
    PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", "l"(from), "r"(bytes));
}

// Stages of dynamic shared memory that some warps fill and others drain, each in its own Ring.
struct Ring {
    static constexpr int MAX_STAGES = 32, SPARE_OFFSET = 16 * MAX_STAGES; // in the header
    uint32_t base = shared_address(dynamic_shared);
    int stages, stage_bytes, slot = 0, phase = 0;

    DEVICE Ring(int stages, int stage_bytes) : stages(stages), stage_bytes(stage_bytes) {
    }
    DEVICE int offset() const {
        return KL_GPU_RING_HEADER + slot * stage_bytes;
    }
    DEVICE uint32_t data() const {
        return base + offset();
    }
    DEVICE uint32_t filled() const {
        return base + 8 * slot;
    }
    DEVICE uint32_t drained() const {
        return filled() + 8 * MAX_STAGES;
    }
    // The whole block calls this, and synchronizes before it goes on.
    DEVICE void init(int filling_warps, int draining_warps) const {
        if (KL_THREAD >= stages) return;
        barrier_init(filled() + 8 * KL_THREAD, filling_warps);
        barrier_init(drained() + 8 * KL_THREAD, draining_warps);
    }
    DEVICE void advance() {
        if (++slot == stages) slot = 0, phase ^= 1;
    }
    // `count` is at most the number of stages.
    DEVICE void advance_by(int count) {
        slot += count;
        if (slot >= stages) slot -= stages, phase ^= 1;
    }
    DEVICE void wait_until_filled() const {
        barrier_wait(filled(), phase);
    }
    DEVICE void begin_fill(int bytes) const {
        barrier_wait(drained(), phase ^ 1);
        if (KL_LANE == 0) barrier_expect(filled(), bytes);
        __syncwarp();
    }
    // For a stage that was read or patched by ordinary accesses, which the refill could overtake
    // without the fence.
    DEVICE void release() const {
        proxy_fence();
        __syncwarp();
        if (KL_LANE == 0) barrier_arrive(drained());
    }
};

// ---- Fragments ----

// Fewer than four bytes are extended with zeros.
template <int BYTES>
DEVICE void load_shared(uint32_t *to, uint32_t at) {
#define LOAD(text, ...) asm volatile("ld.shared." text ";" : __VA_ARGS__ : "r"(at) : "memory")
    if constexpr (BYTES == 1) LOAD("u8 %0, [%1]", "=r"(to[0]));
    if constexpr (BYTES == 2) LOAD("u16 %0, [%1]", "=r"(to[0]));
    if constexpr (BYTES == 4) LOAD("u32 %0, [%1]", "=r"(to[0]));
    if constexpr (BYTES == 8) LOAD("v2.u32 {%0,%1}, [%2]", "=r"(to[0]), "=r"(to[1]));
    if constexpr (BYTES == 16)
        LOAD("v4.u32 {%0,%1,%2,%3}, [%4]", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]));
#undef LOAD
}

DEVICE uint4 load_matrices(uint32_t at) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(at)
                 : "memory");
    return r;
}

DEVICE uint4 load_transposed_matrices(uint32_t at) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(at)
                 : "memory");
    return r;
}

// Makes the compiler have the fragment ready here.
DEVICE void pin(uint4 &fragment) {
    asm volatile("" : "+r"(fragment.x), "+r"(fragment.y), "+r"(fragment.z), "+r"(fragment.w));
}

DEVICE uint32_t transpose_matrix(uint32_t fragment) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
    return fragment;
}

// Two of kl_to_bf16.
DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Both BF16 `values` times the low half of `factors` plus its high half, rounded once.
DEVICE uint32_t scale_and_offset(uint32_t values, uint32_t factors) {
    const __nv_bfloat162 both = *(const __nv_bfloat162 *)&factors;
    const __nv_bfloat162 result =
        __hfma2(*(const __nv_bfloat162 *)&values, __low2bfloat162(both), __high2bfloat162(both));
    return *(const uint32_t *)&result;
}

// The bits of `set` where `mask` has ones, and elsewhere those of `clear`.
DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
    asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(set) : "r"(mask), "r"(clear));
    return set;
}

// The value of one of the four lanes that share lane / 4. Unlike __shfl_sync this is not volatile,
// so equal calls become one.
DEVICE uint32_t read_from_quad(uint32_t value, int lane) {
    asm("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, -1;" : "+r"(value) : "r"(lane));
    return value;
}

// ---- Tensor cores ----

#define SUMS4(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS16(c, i) SUMS4(c, i), SUMS4(c, i + 4), SUMS4(c, i + 8), SUMS4(c, i + 12)
#define FRAGMENT(a) "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)

// sums[i] is for row lane / 4 + 8 * (i / 2) of `a` and row 2 * (lane % 4) + i % 2 of `b`, which
// covers two steps of 16 values; `half` picks one.
DEVICE void mma(float *sums, uint4 a, uint4 b, int half) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : SUMS4(sums, 0)
                 : FRAGMENT(a), "r"(half ? b.z : b.x), "r"(half ? b.w : b.y));
}
