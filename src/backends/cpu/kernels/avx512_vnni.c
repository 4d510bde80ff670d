/* The only kernels that VNNI changes. CMakeLists.txt gives this file its instruction set. */
#include "backends/cpu/kernels/peaks.h"
#include "backends/cpu/kernels/quantized_matmul.h"

const kl_product_kernels kl_vnni_products = {stage_levels, multiply_quantized, rehearse_quantized};
