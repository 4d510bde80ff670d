/* From Hopper on, neighbouring blocks may be launched as a cluster, and reach each other's shared
 * memory. Anywhere else a cluster is one block. */
#pragma once

#include "backends/gpu/kernels/common.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

KL_INLINE int kl_cluster_size(void) {
    return (int)__clusterSizeInBlocks();
}

KL_INLINE void kl_sync_cluster(void) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* The same place in the shared memory of a block, which must have started and not ended. */
KL_INLINE void *kl_in_block(void *shared, int block) {
    return __cluster_map_shared_rank(shared, block);
}

#else

KL_INLINE int kl_cluster_size(void) {
    return 1;
}

KL_INLINE void kl_sync_cluster(void) {
    kl_sync_block();
}

KL_INLINE void *kl_in_block(void *shared, int block) {
    (void)block;
    return shared;
}

#endif

#define KL_CLUSTER (KL_BLOCK_X / kl_cluster_size())
#define KL_BLOCK_IN_CLUSTER (KL_BLOCK_X % kl_cluster_size())
