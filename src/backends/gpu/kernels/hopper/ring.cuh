// The ring through which weights, inputs, keys and values reach the tensor cores.
#pragma once

#ifdef KL_MMA_SET
#include "backends/gpu/kernels/hopper/async_copies.cuh"
#else
#include "backends/gpu/kernels/hopper/bulk_copies.cuh"
#endif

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
        barrier_init(filled() + 8 * KL_THREAD, filling_warps * ARRIVALS_PER_FILL);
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
    DEVICE void wait_until_drained() const {
        barrier_wait(drained(), phase ^ 1);
    }
    DEVICE void begin_fill(int bytes) const {
        wait_until_drained();
        expect_bytes(filled(), bytes);
    }
    // For a stage that was read by ordinary accesses, which the refill could overtake
    // without the fence.
    DEVICE void release() const {
        proxy_fence();
        __syncwarp();
        if (KL_LANE == 0) barrier_arrive(drained());
    }
};
