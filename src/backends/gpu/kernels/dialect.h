/* The few words that portable kernels need beyond C, spelled for nvcc and for clang's HIP mode.
 * A warp is 32 threads on both, and every thread of a warp takes part in a shuffle. */
#ifndef KEEL_KERNELS_DIALECT_H
#define KEEL_KERNELS_DIALECT_H

#include <stddef.h>
#include <stdint.h>

#define FOR_UNROLLED(...) _Pragma("unroll") for (__VA_ARGS__)

#if defined(__HIP__)

#define KL_INLINE static inline __attribute__((device, always_inline))
#define KL_KERNEL(threads)                                                                         \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define KL_SHARED static __attribute__((shared, aligned(16)))
#define KL_THREAD ((int)__builtin_amdgcn_workitem_id_x())
#define KL_BLOCK_X ((int)__builtin_amdgcn_workgroup_id_x())
#define KL_BLOCK_Y ((int)__builtin_amdgcn_workgroup_id_y())

#define ceilf __builtin_ceilf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define memcpy __builtin_memcpy
#define sqrtf __builtin_sqrtf

KL_INLINE void kl_sync_block(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KL_INLINE void kl_sync_warp(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

KL_INLINE uint32_t kl_swap_lanes(uint32_t value, int mask) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute(((KL_THREAD % 32) ^ mask) * 4, (int)value);
}

KL_INLINE uint32_t kl_atomic_add(uint32_t *counter, uint32_t amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

KL_INLINE float kl_native_from_f16(uint16_t half) {
    return (float)__builtin_bit_cast(_Float16, half);
}

KL_INLINE int kl_in_each_lane(int value) {
    asm("" : "+v"(value));
    return value;
}

KL_INLINE int32_t kl_dot_bytes(uint32_t a, uint32_t b, int32_t sum) {
    return __builtin_amdgcn_sudot4(true, (int)a, true, (int)b, sum, false);
}

KL_INLINE uint32_t kl_pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
    return __builtin_amdgcn_perm(high, low, places);
}

/* WMMA gives a lane a column of the product. RDNA 3 wants each operand in both halves of the warp,
 * and deals the rows to the halves in turn; RDNA 4 wants half of the bytes in each. */
#define KL_HAS_TILE_PRODUCTS
KL_INLINE void kl_add_tile_products(int32_t *sums, const uint32_t *tile, const uint32_t *own) {
    typedef int four_ints __attribute__((ext_vector_type(4)));
    typedef int eight_ints __attribute__((ext_vector_type(8)));
    const int row = KL_THREAD % 16;
    eight_ints column;
    FOR_UNROLLED (int i = 0; i < 8; i++) column[i] = sums[i];
#if defined(__GFX12__)
    typedef int two_ints __attribute__((ext_vector_type(2)));
    const int half = KL_THREAD / 16 % 2;
    const four_ints all = {(int)own[0], (int)own[1], (int)own[2], (int)own[3]};
    const two_ints a = ((const two_ints *)tile)[2 * row + half], b = half ? all.zw : all.xy;
    column = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, column, false);
#else
    const four_ints a = ((const four_ints *)tile)[row / 2 + row % 2 * 8];
    const four_ints b = {(int)own[0], (int)own[1], (int)own[2], (int)own[3]};
    column = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, a, true, b, column, false);
#endif
    FOR_UNROLLED (int i = 0; i < 8; i++) sums[i] = column[i];
}

#else

#define KL_INLINE static __device__ __forceinline__
#define KL_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define KL_SHARED __shared__ __align__(16)
#define KL_THREAD ((int)threadIdx.x)
#define KL_BLOCK_X ((int)blockIdx.x)
#define KL_BLOCK_Y ((int)blockIdx.y)

KL_INLINE void kl_sync_block(void) {
    __syncthreads();
}

KL_INLINE void kl_sync_warp(void) {
    __syncwarp();
}

KL_INLINE uint32_t kl_swap_lanes(uint32_t value, int mask) {
    return __shfl_xor_sync(~0U, value, mask);
}

KL_INLINE uint32_t kl_atomic_add(uint32_t *counter, uint32_t amount) {
    return atomicAdd(counter, amount);
}

KL_INLINE float kl_native_from_f16(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

/* The same value. What AMD computes from it stays out of the warp's few scalar registers. */
KL_INLINE int kl_in_each_lane(int value) {
    return value;
}

/* `sum` plus the four products of signed bytes. */
KL_INLINE int32_t kl_dot_bytes(uint32_t a, uint32_t b, int32_t sum) {
    return __dp4a((int)a, (int)b, sum);
}

/* Each byte of `places`, from 0 to 7, picks one of the bytes of `low` and `high`. */
KL_INLINE uint32_t kl_pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
    return __byte_perm(low, high, __byte_perm(places | places >> 4, 0, 0x20));
}

#endif

/* Every lane gets the sum of the warp's values, or else the largest. */
KL_INLINE uint64_t kl_reduce_warp(uint64_t value, int by_sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    const uint32_t high = (uint32_t)(value >> 32), low = (uint32_t)value;
    if (by_sum) {
        return ((uint64_t)__reduce_add_sync(~0U, high) << 32) +
               ((uint64_t)__reduce_add_sync(~0U, low >> 16) << 16) +
               __reduce_add_sync(~0U, low & 0xffff);
    }
    const uint32_t highest = __reduce_max_sync(~0U, high);
    return (uint64_t)highest << 32 | __reduce_max_sync(~0U, high == highest ? low : 0);
#else
    FOR_UNROLLED (int mask = 16; mask; mask /= 2) {
        const uint64_t other = (uint64_t)kl_swap_lanes((uint32_t)(value >> 32), mask) << 32 |
                               kl_swap_lanes((uint32_t)value, mask);
        value = by_sum ? value + other : value > other ? value : other;
    }
    return value;
#endif
}

/* From Hopper on, a kernel may start while the one before it still runs. Until it has waited, it
 * may read only weights, the step's inputs and what earlier steps cached, and may write nothing.
 * After `gather`, which waits first, it may also read the routing.
 * Some thread of every kernel must wait, or the next kernel's wait would not cover this one's
 * predecessors. */
KL_INLINE void kl_let_next_kernel_start(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KL_INLINE void kl_wait_for_previous_kernel(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
