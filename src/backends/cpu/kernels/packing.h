/* Into and out of the packed form, for weights of any type. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_PACKING_H
#define KEEL_BACKENDS_CPU_KERNELS_PACKING_H

#include "backends/cpu/kernels/panels.h"
#include "backends/cpu/kernels/quantized_panels.h"

static void pack_panel(void *packed, const kl_tensor *weight, int32_t index) {
    unsigned char *panel = (unsigned char *)packed + (size_t)index * kl_panel_bytes(weight, PANEL);
    if (kl_dtype_is_quantized(weight->dtype)) {
        pack_quantized_panel(panel, weight, index * PANEL);
    } else {
        pack_float_panel(panel, weight, index * PANEL);
    }
}

static void unpack_row(float *out, const void *packed, const kl_tensor *weight, int32_t row) {
    const void *panel =
        (const unsigned char *)packed + (size_t)(row / PANEL) * kl_panel_bytes(weight, PANEL);
    if (kl_dtype_is_quantized(weight->dtype)) {
        unpack_quantized_row(out, panel, weight, row % PANEL);
    } else {
        unpack_float_row(out, panel, weight, row % PANEL);
    }
}

#endif
