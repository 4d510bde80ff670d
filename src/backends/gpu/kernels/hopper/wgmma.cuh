// wgmma: four warps multiply 64 rows by N rows in shared memory. Each group of 8 of those has four
// sums, laid out as mma's are.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

// The steps are the bytes from one 8 x 8 block to the next along the sum and along the rows. Adding
// n to a descriptor moves it on by 16 n bytes.
struct Descriptor {
    uint32_t low, high;

    DEVICE Descriptor operator+(int n) const {
        return {low + n, high};
    }
    DEVICE operator uint64_t() const {
        uint64_t both;
        asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
        return both;
    }
};

DEVICE Descriptor matrix_descriptor(uint32_t at, uint32_t sum_step, uint32_t row_step) {
    return {(at >> 4 & 0x3fff) | sum_step >> 4 << 16, row_step >> 4};
}

// For kl_swizzled_index's layout, from a multiple of 1,024 bytes on, read either way.
DEVICE Descriptor swizzled_descriptor(uint32_t at, uint32_t group_bytes) {
    const Descriptor plain = matrix_descriptor(at, 1024, group_bytes);
    return {plain.low, plain.high | 1U << 30};
}

DEVICE void wgmma_begin() {
    PTX("wgmma.fence.sync.aligned;");
}

// Waits until at most PENDING batches are in flight.
template <int PENDING>
DEVICE void wgmma_wait() {
    PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING));
}

template <int PENDING>
DEVICE void wgmma_end() {
    PTX("wgmma.commit_group.sync.aligned;");
    wgmma_wait<PENDING>();
}

// clang-format off
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define LIST8 "%0,%1,%2,%3"
#define LIST32 TEN() "%10,%11,%12,%13,%14,%15"
#define LIST48 TEN() TEN(1) "%20,%21,%22,%23"
#define LIST64 TEN() TEN(1) TEN(2) "%30,%31"
#define LIST96 TEN() TEN(1) TEN(2) TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47"
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define LIST128 SIXTY "%60,%61,%62,%63"
#define LIST160 SIXTY TEN(6) "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LIST192 SIXTY TEN(6) TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95"
#define LIST256 SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS32(c, i) SUMS16(c, i), SUMS16(c, i + 16)
#define SUMS64(c, i) SUMS32(c, i), SUMS32(c, i + 32)
#define WGMMA(n, keep, operands) \
    "{.reg .pred p; setp.ne.b32 p, " keep ", 0;" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" LIST##n "}," operands ";}"
// X(N, the numbers of the seven operands after the sums, the sums)
#define WGMMA_SIZES(X) \
    X(8, 4, 5, 6, 7, 8, 9, 10, SUMS4(sums, 0)) \
    X(32, 16, 17, 18, 19, 20, 21, 22, SUMS16(sums, 0)) \
    X(48, 24, 25, 26, 27, 28, 29, 30, SUMS16(sums, 0), SUMS4(sums, 16), SUMS4(sums, 20)) \
    X(64, 32, 33, 34, 35, 36, 37, 38, SUMS32(sums, 0)) \
    X(96, 48, 49, 50, 51, 52, 53, 54, SUMS32(sums, 0), SUMS16(sums, 32)) \
    X(128, 64, 65, 66, 67, 68, 69, 70, SUMS64(sums, 0)) \
    X(160, 80, 81, 82, 83, 84, 85, 86, SUMS64(sums, 0), SUMS16(sums, 64)) \
    X(192, 96, 97, 98, 99, 100, 101, 102, SUMS64(sums, 0), SUMS32(sums, 64)) \
    X(256, 128, 129, 130, 131, 132, 133, 134, SUMS64(sums, 0), SUMS64(sums, 64))
#define FROM_REGISTERS(n, a0, a1, a2, a3, b_index, keep_index, transposed_index, ...) \
    if constexpr (N == n) \
        asm volatile(WGMMA(n, "%" #keep_index, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "},%" #b_index ",p,1,1,%" #transposed_index) \
                     : __VA_ARGS__ : FRAGMENT(a), "l"(b), "r"(keep), "n"(TRANSPOSED));
#define FROM_SHARED(n, a_index, b_index, keep_index, fourth, fifth, sixth, seventh, ...) \
    if constexpr (N == n) \
        asm volatile(WGMMA(n, "%" #keep_index, "%" #a_index ",%" #b_index ",p,1,1,0,0") \
                     : __VA_ARGS__ : "l"(a), "l"(b), "r"(keep));

// keep = 0 starts the chains from zero. TRANSPOSED: `b` is stored with the sum running down it.
template <int N, int TRANSPOSED = 0>
DEVICE void wgmma(float *sums, uint4 a, uint64_t b, int keep) {
    WGMMA_SIZES(FROM_REGISTERS)
}

template <int N>
DEVICE void wgmma_from_shared(float *sums, uint64_t a, uint64_t b, int keep) {
    WGMMA_SIZES(FROM_SHARED)
} // clang-format on

// For blocks of three warpgroups, of which the last only loads.
DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
}

DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
}
