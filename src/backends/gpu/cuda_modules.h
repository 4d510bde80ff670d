/* The compiled kernels, which the build embeds. */
#ifndef KEEL_GPU_CUDA_MODULES_H
#define KEEL_GPU_CUDA_MODULES_H

#include <stdbool.h>

typedef struct kl_cuda_module {
    const char *name;
    const unsigned char *image; /* a fat binary; NULL ends the list */
    bool needs_hopper;
} kl_cuda_module;

extern const kl_cuda_module kl_cuda_modules[];

#endif
