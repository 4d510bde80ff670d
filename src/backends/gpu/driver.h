/* A GPU as the host side sees it: memory, kernels, and one queue of work that runs in order.
 *
 * No call returns a status. The first failure is kept in `failure`, and from then on calls that
 * would do work do nothing and calls that would make something give NULL. */
#ifndef KEEL_GPU_DRIVER_H
#define KEEL_GPU_DRIVER_H

#include "ops/plan.h"

typedef struct kl_gpu kl_gpu;
typedef struct kl_gpu_kernel kl_gpu_kernel;
typedef struct kl_gpu_graph kl_gpu_graph;
typedef struct kl_gpu_event kl_gpu_event;
struct kl_gpu_tensor_map;

typedef struct kl_gpu_launch {
    kl_gpu_kernel *kernel;
    int32_t grid_x, grid_y, threads, shared_bytes;
    int32_t cluster; /* `hopper`: neighbouring blocks that form one; 0 for none */
    /* The kernel calls kl_wait_for_previous_kernel, so it may start early. */
    bool waits_for_previous;
} kl_gpu_launch;

/* An array of 16-bit values, innermost dimension first, and the box that one bulk copy takes. */
typedef struct kl_gpu_array {
    const void *data;
    uint64_t sizes[4], byte_strides[3]; /* the first dimension is dense */
    uint32_t box[4];
} kl_gpu_array;

typedef struct kl_gpu_driver {
    /* A thread makes every other call, but for `close`, between these two. */
    void (*enter)(kl_gpu *gpu);
    void (*leave)(kl_gpu *gpu);
    void (*close)(kl_gpu *gpu);

    size_t (*free_bytes)(kl_gpu *gpu);
    void *(*allocate)(kl_gpu *gpu, size_t bytes);
    void (*release)(kl_gpu *gpu, void *memory);
    /* Host memory that copies reach without blocking, and kernels at the same address. */
    void *(*allocate_pinned)(kl_gpu *gpu, size_t bytes);
    void (*release_pinned)(kl_gpu *gpu, void *memory);

    /* Queued. The host memory belongs to the copy until something after it has been waited for.
     * With memory that is not pinned, the call may block. */
    void (*upload)(kl_gpu *gpu, void *to, const void *from, size_t bytes);
    void (*download)(kl_gpu *gpu, void *to, const void *from, size_t bytes);
    void (*fill)(kl_gpu *gpu, void *memory, uint8_t byte, size_t bytes);

    /* `module` is a name in modules.h, such as "portable/matmul". */
    kl_gpu_kernel *(*find_kernel)(kl_gpu *gpu, const char *module, const char *name);
    /* Queued. Copies the kernel's one argument. */
    void (*launch)(kl_gpu *gpu, const kl_gpu_launch *launch, const void *arguments);

    /* Launches between these two are recorded instead of queued. */
    void (*begin_graph)(kl_gpu *gpu);
    kl_gpu_graph *(*end_graph)(kl_gpu *gpu);
    void (*replay)(kl_gpu *gpu, kl_gpu_graph *graph);
    void (*destroy_graph)(kl_gpu *gpu, kl_gpu_graph *graph);

    kl_gpu_event *(*create_event)(kl_gpu *gpu);
    void (*record)(kl_gpu *gpu, kl_gpu_event *event);
    void (*wait_for_event)(kl_gpu *gpu, kl_gpu_event *event);
    void (*destroy_event)(kl_gpu *gpu, kl_gpu_event *event);
    void (*wait_for_all)(kl_gpu *gpu);

    /* Only for a GPU that has_hopper_kernels. */
    void (*map_array)(kl_gpu *gpu, struct kl_gpu_tensor_map *map, const kl_gpu_array *array);
} kl_gpu_driver;

/* The first member of each driver's own struct. */
struct kl_gpu {
    const kl_gpu_driver *driver;
    const char *kind; /* as --device spells it */
    char name[128];
    char target[32];       /* the architecture, such as "sm_90" or "gfx1151" */
    char runtime[32];      /* such as "HIP 6.4" */
    int32_t visible_count; /* of this vendor's GPUs */
    int32_t multiprocessors;
    size_t total_bytes;
    kl_numerics fastest;     /* the profile that its tensor cores should give, or `portable` */
    bool has_hopper_kernels; /* any other GPU with such a profile has only the `mma` ones */
    bool writes_to_host;     /* what a kernel stores in pinned memory is there by the next event */
    bool shares_memory;      /* with the CPU */
    bool verified;           /* Keel's tests have passed on real hardware of this architecture */
    keel_error failure;
};

static inline keel_status kl_gpu_status(const kl_gpu *gpu, keel_error *error) {
    if (gpu->failure.status != KEEL_OK && error) *error = gpu->failure;
    return gpu->failure.status;
}

/* Opens the first visible NVIDIA GPU. KEEL_UNSUPPORTED says that this build or machine has none;
 * any other failure, that there is one which cannot be used. */
keel_status kl_cuda_open(kl_gpu **gpu, keel_error *error);

/* The same for AMD. Of the visible GPUs that Keel has kernels for, it opens the first with memory
 * of its own, or else the first. */
keel_status kl_hip_open(kl_gpu **gpu, keel_error *error);

/* Either of those, by the name that --device gives it. */
keel_status kl_gpu_open(const char *kind, kl_gpu **gpu, keel_error *error);

/* The GPU that a backend with these options would take, or NULL. */
kl_gpu *kl_open_chosen_gpu(const keel_options *options);

#endif
