/* CMakeLists.txt gives this file its instruction set. */
#include "backends/cpu/kernels/table.h"

const kl_cpu_kernels kl_neon_kernels = KERNEL_TABLE(&QUANTIZED_PRODUCTS);
