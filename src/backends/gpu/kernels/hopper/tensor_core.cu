// One tensor-core step on given operands, to check against its scalar model. A warp for each tile.
#include "backends/gpu/kernels/hopper/instructions.cuh"

KL_KERNEL(32) IN_SET(tensor_core)(const kl_tensor_core_arguments p) {
    const int row = KL_LANE / 4, pair = KL_LANE % 4;
    const uint32_t *a = p.a + (blockIdx.x * 16 + row) * 8 + pair,
                   *b = p.b + (blockIdx.x * 8 + row) * 8 + pair;
    float *out = p.sums + (blockIdx.x * 16 + row) * 8 + 2 * pair;
    float sums[4] = {out[0], out[1], out[64], out[65]};
    mma(sums, {a[0], a[64], a[4], a[68]}, {b[0], b[4], 0, 0}, 0);
    FOR_UNROLLED (int i = 0; i < 4; i++) out[i / 2 * 64 + i % 2] = sums[i];
}
