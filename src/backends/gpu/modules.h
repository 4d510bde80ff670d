/* The compiled kernels, which the build embeds. */
#ifndef KEEL_GPU_MODULES_H
#define KEEL_GPU_MODULES_H

/* One file of kernels/, compiled. */
typedef struct kl_gpu_module {
    const char *name;           /* such as "portable/matmul" or "mma/embed" */
    const char *target;         /* the architecture that it is for, or "any" */
    const unsigned char *image; /* NULL ends a list */
} kl_gpu_module;

/* NVIDIA's fat binaries, and an ELF code object for each AMD target. Either list may be empty. */
extern const kl_gpu_module kl_cuda_modules[], kl_hip_modules[];

enum { KL_GPU_MAX_MODULES = 32 /* for one GPU */ };

#endif
