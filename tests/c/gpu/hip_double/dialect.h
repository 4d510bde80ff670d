/* The words of kernels/dialect.h, spelled for the CPU. The build puts this before each module. */
#ifndef KEEL_DOUBLE_DIALECT_H
#define KEEL_DOUBLE_DIALECT_H

#include <immintrin.h>

#include "lanes.h"
#include "ops/scalar.h"

#ifdef __SANITIZE_ADDRESS__ /* whose checks make unrolled code slow to compile */
#define FOR_UNROLLED(...) for (__VA_ARGS__)
#else
#define FOR_UNROLLED(...) _Pragma("GCC unroll 8") for (__VA_ARGS__)
#endif
#define KL_KERNEL(threads) __attribute__((visibility("default"))) void
#define KL_SHARED static __attribute__((section("shared_memory"), aligned(16)))
#define KL_THREAD (lanes_place.thread)
#define KL_BLOCK_X (lanes_place.block_x)
#define KL_BLOCK_Y (lanes_place.block_y)

KL_INLINE void kl_sync_block(void) {
    lanes_sync_block();
}

KL_INLINE void kl_sync_warp(void) {
    lanes_gather(0);
}

KL_INLINE uint32_t kl_swap_lanes(uint32_t value, int mask) {
    return (uint32_t)lanes_gather(value)[(KL_THREAD ^ mask) % WARP_LANES];
}

KL_INLINE uint64_t kl_reduce_warp(uint64_t value, int by_sum) {
    const uint64_t *all = lanes_gather(value);
    uint64_t sum = 0, largest = 0;
    for (int i = 0; by_sum && i < WARP_LANES; i++) sum += all[i];
    for (int i = 0; !by_sum && i < WARP_LANES; i++) largest = all[i] > largest ? all[i] : largest;
    return by_sum ? sum : largest;
}

KL_INLINE uint32_t kl_atomic_add(uint32_t *counter, uint32_t amount) {
    return (*counter += amount) - amount;
}

KL_INLINE float kl_native_from_f16(uint16_t half) {
    return _cvtsh_ss(half);
}

KL_INLINE int kl_in_each_lane(int value) {
    return value;
}

KL_INLINE int32_t kl_dot_bytes(uint32_t a, uint32_t b, int32_t sum) {
    const __m128i both = _mm_cvtepi8_epi16(_mm_set_epi32(0, 0, (int)b, (int)a));
    const __m128i pairs = _mm_madd_epi16(both, _mm_srli_si128(both, 8));
    return sum + _mm_cvtsi128_si32(pairs) + _mm_extract_epi32(pairs, 1);
}

KL_INLINE uint32_t kl_pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
    return (uint32_t)_mm_cvtsi128_si32(
        _mm_shuffle_epi8(_mm_set_epi32(0, 0, (int)high, (int)low), _mm_cvtsi32_si128((int)places)));
}

KL_INLINE void kl_let_next_kernel_start(void) {
}

KL_INLINE void kl_wait_for_previous_kernel(void) {
}

#endif
