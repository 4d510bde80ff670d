// The PTX instructions that both kernel sets use. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda_bf16.h>

#include "backends/gpu/kernels/common.cuh"

#define DEVICE __device__ __forceinline__
#define RARELY(condition) __builtin_expect(!!(condition), 0) // puts the code that follows last
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

// As kernel_set.h has them.
#ifdef KL_MMA_SET
#define IN_SET(name) mma_##name
#define LIST_OF_SET(name) KL_MMA_##name
constexpr bool IS_HOPPER = false;
#else
#define IN_SET(name) hopper_##name
#define LIST_OF_SET(name) KL_HOPPER_##name
constexpr bool IS_HOPPER = true;
#endif

extern __shared__ __align__(1024) unsigned char dynamic_shared[];

constexpr uint32_t BF16_ONES = 0x3f803f80;

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Going through a shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform(int value) {
    return __shfl_sync(~0U, value, 0);
}

DEVICE int uniform_warp() {
    return uniform(KL_WARP);
}

// ---- Barriers ----

DEVICE void sync_threads(int barrier, int threads) {
    PTX("bar.sync %0, %1;", "r"(barrier), "r"(threads));
}

// Counts this warp at a barrier without waiting there.
DEVICE void signal_threads(int barrier, int threads) {
    PTX("bar.arrive %0, %1;", "r"(barrier), "r"(threads));
}

DEVICE void barrier_arrive(uint32_t barrier) {
    PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(barrier));
}

// ---- Global memory ----

// Makes the compiler keep an address, which it would otherwise work out again at each use.
template <class Type>
DEVICE Type *pinned(Type *address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// Unlike an `if`, this never becomes a branch around the work that makes the value.
DEVICE void store_if(bool wanted, uint32_t *to, uint32_t value) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"((int)wanted),
        "l"(to), "r"(value));
}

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

// Makes the compiler have the value ready here.
DEVICE void pin(uint4 &fragment) {
    asm volatile("" : "+r"(fragment.x), "+r"(fragment.y), "+r"(fragment.z), "+r"(fragment.w));
}

DEVICE void pin(uint32_t &value) {
    asm volatile("" : "+r"(value));
}

// This also stops it from moving uses of the sums across a wait for wgmma.
template <int COUNT>
DEVICE void pin(float (&sums)[COUNT]) {
    FOR_UNROLLED (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Registers have no addresses, so a loop that is not unrolled takes its sums by a branch for each
// piece. Entry i of piece `index` comes times factor(i).
template <int FIRST = 0, int SIZE, int COUNT, class Factor>
DEVICE void take_piece(float (&piece)[SIZE], const float (&sums)[COUNT], int index, Factor factor) {
    static_assert(COUNT % SIZE == 0, "the pieces are whole");
    if (FIRST + SIZE == COUNT || index == FIRST / SIZE) {
        FOR_UNROLLED (int i = 0; i < SIZE; i++) {
            asm volatile("mul.rn.f32 %0, %1, %2; // piece %3" // or else the branches become one
                         : "=f"(piece[i])
                         : "f"(sums[FIRST + i]), "f"(factor(i)), "n"(FIRST));
        }
    } else if constexpr (FIRST + SIZE < COUNT) {
        take_piece<FIRST + SIZE>(piece, sums, index, factor);
    }
}

DEVICE uint32_t transpose_matrix(uint32_t fragment) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
    return fragment;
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

// Unlike __byte_perm, this heeds the top bit of each selector, which asks for a byte's sign.
DEVICE uint32_t permute_bytes(uint32_t first, uint32_t second, uint32_t selectors) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(first), "r"(second));
    return selectors;
}

// The even or the odd bytes, each widened to a half.
DEVICE uint32_t every_other_byte(uint32_t bytes, int odd) {
    return odd ? __byte_perm(bytes, 0, 0x4341) : bytes & 0x00ff00ffU;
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
