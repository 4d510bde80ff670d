/* The kernels of the tensor-core profiles are built twice from kernels/hopper/: for Hopper with
 * bulk copies, clusters and wgmma, and for any GPU from Ampere on with cp.async and mma.sync. */
#ifndef KEEL_GPU_KERNEL_SET_H
#define KEEL_GPU_KERNEL_SET_H

typedef enum kl_kernel_set { KL_HOPPER_KERNELS, KL_MMA_KERNELS } kl_kernel_set;

enum { KL_MMA_SHARED_BYTES = 99 * 1024 /* the most that a block gets on an RTX card */ };

/* The set's name starts that of each of its modules and kernels. */
static inline const char *kl_kernel_set_name(kl_kernel_set set) {
    return set == KL_HOPPER_KERNELS ? "hopper" : "mma";
}

#endif
