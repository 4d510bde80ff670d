/* Takes the place of cuda_driver.c in a build without the CUDA toolkit. */
#include "backends/gpu/driver.h"
#include "base/error.h"

keel_status kl_cuda_open(kl_gpu **gpu, keel_error *error) {
    *gpu = NULL;
    return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "device",
                         "this Keel was built without CUDA kernels; install the CUDA toolkit, put "
                         "nvcc on the PATH and build again");
}
