/* CMakeLists.txt gives this file its instruction set. */
#include "backends/cpu/kernels/table.h"

const kl_cpu_kernels kl_avx512_kernels = KERNEL_TABLE(&QUANTIZED_PRODUCTS);
const kl_cpu_kernels kl_avx512_vnni_kernels = KERNEL_TABLE(&kl_vnni_products);
