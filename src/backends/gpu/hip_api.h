/* The part of HIP's interface that Keel uses, which is the same in ROCm 6 and 7. It is declared
 * here so that building needs no ROCm. Handles are plain pointers, and enums and results are ints.
 */
#ifndef KEEL_GPU_HIP_API_H
#define KEEL_GPU_HIP_API_H

#include <assert.h>
#include <stddef.h>

enum {
    KL_HIP_SUCCESS = 0, /* which error a call gives has changed between releases */
    KL_HIP_HOST_TO_DEVICE = 1,
    KL_HIP_DEVICE_TO_HOST = 2,
    KL_HIP_STREAM_NON_BLOCKING = 1,
    KL_HIP_CAPTURE_THREAD_LOCAL = 1,
    KL_HIP_EVENT_DISABLE_TIMING = 2,
    KL_HIP_HOST_MAPPED = 2,
    KL_HIP_HOST_COHERENT = 0x40000000
};

/* hipDeviceProp_tR0600 */
typedef struct kl_hip_properties {
    char name[256];
    char unused_identifiers[32];
    size_t total_bytes;
    char unused_limits[92];
    int multiprocessors;
    int unused_timeout;
    int integrated;
    char unused_features[760];
    char architecture[256]; /* the target, and perhaps features after a colon */
    char unused_tail[56];
} kl_hip_properties;

static_assert(sizeof(kl_hip_properties) == 1472 &&
                  offsetof(kl_hip_properties, architecture) == 1160,
              "the layout is HIP's");

/* clang-format off */
/* X(result, name, parameters...) */
#define KL_HIP_FUNCTIONS(X)                                                                        \
    X(const char *, hipGetErrorString, int error)                                                  \
    X(int, hipInit, unsigned flags)                                                                \
    X(int, hipRuntimeGetVersion, int *version)                                                     \
    X(int, hipGetDeviceCount, int *count)                                                          \
    X(int, hipGetDevicePropertiesR0600, kl_hip_properties *properties, int device)                 \
    X(int, hipGetDevice, int *device)                                                              \
    X(int, hipSetDevice, int device)                                                               \
    X(int, hipMemGetInfo, size_t *available, size_t *total)                                        \
    X(int, hipMalloc, void **memory, size_t bytes)                                                 \
    X(int, hipFree, void *memory)                                                                  \
    X(int, hipHostMalloc, void **memory, size_t bytes, unsigned flags)                             \
    X(int, hipHostFree, void *memory)                                                              \
    X(int, hipMemcpyAsync, void *to, const void *from, size_t bytes, int kind, void *stream)       \
    X(int, hipMemsetAsync, void *memory, int byte, size_t bytes, void *stream)                     \
    X(int, hipModuleLoadData, void **module, const void *image)                                    \
    X(int, hipModuleUnload, void *module)                                                          \
    X(int, hipModuleGetFunction, void **function, void *module, const char *name)                  \
    X(int, hipModuleLaunchKernel, void *function, unsigned grid_x, unsigned grid_y,                \
      unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,                       \
      unsigned shared_bytes, void *stream, void **parameters, void **extra)                        \
    X(int, hipStreamCreateWithFlags, void **stream, unsigned flags)                                \
    X(int, hipStreamDestroy, void *stream)                                                         \
    X(int, hipStreamSynchronize, void *stream)                                                     \
    X(int, hipStreamBeginCapture, void *stream, int mode)                                          \
    X(int, hipStreamEndCapture, void *stream, void **graph)                                        \
    X(int, hipGraphInstantiateWithFlags, void **executable, void *graph, unsigned long long flags) \
    X(int, hipGraphDestroy, void *graph)                                                           \
    X(int, hipGraphLaunch, void *executable, void *stream)                                         \
    X(int, hipGraphExecDestroy, void *executable)                                                  \
    X(int, hipEventCreateWithFlags, void **event, unsigned flags)                                  \
    X(int, hipEventRecord, void *event, void *stream)                                              \
    X(int, hipEventSynchronize, void *event)                                                       \
    X(int, hipEventDestroy, void *event)
/* clang-format on */

#endif
