/* The CUDA driver API, opened at run time so that the program links no CUDA library. */
#include <assert.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/driver.h"
#include "backends/gpu/modules.h"
#include "base/error.h"

/* clang-format off */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetName)        \
    X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)                   \
    X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree)              \
    X(cuMemAllocHost) X(cuMemFreeHost) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync)                   \
    X(cuMemsetD8Async) X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction)                \
    X(cuFuncGetAttribute) X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuStreamCreate)              \
    X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamBeginCapture) X(cuStreamEndCapture)        \
    X(cuGraphInstantiateWithFlags) X(cuGraphUpload) X(cuGraphLaunch) X(cuGraphDestroy)             \
    X(cuGraphExecDestroy) X(cuEventCreate) X(cuEventRecord) X(cuEventSynchronize)                  \
    X(cuEventDestroy) X(cuDriverGetVersion) X(cuDeviceGetCount) X(cuTensorMapEncodeTiled)
/* clang-format on */

/* cuda.h turns a name into that of its current version, such as cuMemAlloc_v2. */
#define SYMBOL(name) #name
#define DECLARE(name) __typeof__(name) *(name);
#define RESOLVE(name) resolve(cuda, SYMBOL(name), &cuda->name);

enum { OLDEST_CAPABILITY = 75, AMPERE_CAPABILITY = 80, HOPPER_CAPABILITY = 90 };

typedef struct cuda_gpu {
    kl_gpu gpu;
    CUDA_FUNCTIONS(DECLARE)
    void *library;
    CUdevice device;
    CUcontext context;
    CUstream stream;
    CUmodule modules[KL_GPU_MAX_MODULES];
    int module_count, capability, shared_bytes;
} cuda_gpu;

static cuda_gpu *cuda_of(kl_gpu *gpu) {
    return (cuda_gpu *)gpu;
}

static bool works(const cuda_gpu *cuda) {
    return cuda->gpu.failure.status == KEEL_OK;
}

static void check(cuda_gpu *cuda, const char *call, CUresult result) {
    if (result == CUDA_SUCCESS || !works(cuda)) return;
    const char *cause = NULL;
    cuda->cuGetErrorString(result, &cause);
    const keel_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? KEEL_OUT_OF_MEMORY
                               : result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY
                                   ? KEEL_UNSUPPORTED
                                   : KEEL_DEVICE_FAILURE;
    kl_set_error(&cuda->gpu.failure, status, "", "CUDA: %s (%s, error %d)",
                 cause ? cause : "unknown error", call, result);
}

#define CALL(cuda, function, ...)                                                                  \
    (works(cuda) ? check(cuda, #function, (cuda)->function(__VA_ARGS__)) : (void)0)

/* ---- Memory ---- */

static size_t free_bytes(kl_gpu *gpu) {
    size_t available = 0, total;
    CALL(cuda_of(gpu), cuMemGetInfo, &available, &total);
    return available;
}

static void *allocate(kl_gpu *gpu, size_t bytes) {
    CUdeviceptr memory = 0;
    CALL(cuda_of(gpu), cuMemAlloc, &memory, bytes);
    return (void *)memory; /* NOLINT(performance-no-int-to-ptr): the host never follows it */
}

static void release(kl_gpu *gpu, void *memory) {
    if (memory) cuda_of(gpu)->cuMemFree((CUdeviceptr)memory);
}

static void *allocate_pinned(kl_gpu *gpu, size_t bytes) {
    void *memory = NULL;
    CALL(cuda_of(gpu), cuMemAllocHost, &memory, bytes);
    return memory;
}

static void release_pinned(kl_gpu *gpu, void *memory) {
    if (memory) cuda_of(gpu)->cuMemFreeHost(memory);
}

static void upload(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    CALL(cuda_of(gpu), cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, cuda_of(gpu)->stream);
}

static void download(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    CALL(cuda_of(gpu), cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, cuda_of(gpu)->stream);
}

static void fill(kl_gpu *gpu, void *memory, uint8_t byte, size_t bytes) {
    CALL(cuda_of(gpu), cuMemsetD8Async, (CUdeviceptr)memory, byte, bytes, cuda_of(gpu)->stream);
}

/* ---- Kernels ---- */

/* Lets a kernel have all the shared memory there is. Every kernel asks for the same division
 * between that and L1, since two that differ cannot share a multiprocessor. */
static void allow_shared_memory(cuda_gpu *cuda, CUfunction function) {
    int fixed = 0;
    CALL(cuda, cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    CALL(cuda, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         cuda->shared_bytes - fixed);
    CALL(cuda, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
         CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
}

static kl_gpu_kernel *find_kernel(kl_gpu *gpu, const char *module, const char *name) {
    cuda_gpu *cuda = cuda_of(gpu);
    int index = 0;
    while (strcmp(kl_cuda_modules[index].name, module) != 0) index++;
    if (!cuda->modules[index])
        CALL(cuda, cuModuleLoadData, &cuda->modules[index], kl_cuda_modules[index].image);
    CUfunction function = NULL;
    CALL(cuda, cuModuleGetFunction, &function, cuda->modules[index], name);
    allow_shared_memory(cuda, function);
    return (kl_gpu_kernel *)function;
}

static void launch(kl_gpu *gpu, const kl_gpu_launch *how, const void *arguments) {
    cuda_gpu *cuda = cuda_of(gpu);
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (how->waits_for_previous && cuda->capability >= HOPPER_CAPABILITY) {
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    }
    if (how->cluster > 1) {
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {(unsigned)how->cluster, 1, 1}};
    }
    const CUlaunchConfig config = {
        .gridDimX = (unsigned)how->grid_x,
        .gridDimY = (unsigned)how->grid_y,
        .gridDimZ = 1,
        .blockDimX = (unsigned)how->threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = (unsigned)how->shared_bytes,
        .hStream = cuda->stream,
        .attrs = attributes,
        .numAttrs = count,
    };
    void *parameters[] = {(void *)arguments};
    CALL(cuda, cuLaunchKernelEx, &config, (CUfunction)how->kernel, parameters, NULL);
}

static void map_array(kl_gpu *gpu, struct kl_gpu_tensor_map *map, const kl_gpu_array *array) {
    static const cuuint32_t EVERY_ELEMENT[] = {1, 1, 1, 1};
    CALL(cuda_of(gpu), cuTensorMapEncodeTiled, (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16,
         4, (void *)array->data, array->sizes, array->byte_strides, array->box, EVERY_ELEMENT,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static void begin_graph(kl_gpu *gpu) {
    CALL(cuda_of(gpu), cuStreamBeginCapture, cuda_of(gpu)->stream,
         CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static kl_gpu_graph *end_graph(kl_gpu *gpu) {
    cuda_gpu *cuda = cuda_of(gpu);
    CUgraph recorded = NULL;
    CUgraphExec graph = NULL;
    /* The capture must end even after a failure. */
    check(cuda, "cuStreamEndCapture", cuda->cuStreamEndCapture(cuda->stream, &recorded));
    CALL(cuda, cuGraphInstantiateWithFlags, &graph, recorded, 0);
    CALL(cuda, cuGraphUpload, graph, cuda->stream);
    if (recorded) cuda->cuGraphDestroy(recorded);
    return (kl_gpu_graph *)graph;
}

static void replay(kl_gpu *gpu, kl_gpu_graph *graph) {
    CALL(cuda_of(gpu), cuGraphLaunch, (CUgraphExec)graph, cuda_of(gpu)->stream);
}

static void destroy_graph(kl_gpu *gpu, kl_gpu_graph *graph) {
    if (graph) cuda_of(gpu)->cuGraphExecDestroy((CUgraphExec)graph);
}

/* ---- Waiting ---- */

static kl_gpu_event *create_event(kl_gpu *gpu) {
    CUevent event = NULL;
    CALL(cuda_of(gpu), cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    return (kl_gpu_event *)event;
}

static void record(kl_gpu *gpu, kl_gpu_event *event) {
    CALL(cuda_of(gpu), cuEventRecord, (CUevent)event, cuda_of(gpu)->stream);
}

static void wait_for_event(kl_gpu *gpu, kl_gpu_event *event) {
    CALL(cuda_of(gpu), cuEventSynchronize, (CUevent)event);
}

static void destroy_event(kl_gpu *gpu, kl_gpu_event *event) {
    if (event) cuda_of(gpu)->cuEventDestroy((CUevent)event);
}

/* This waits even after a failure, since memory is about to be freed. */
static void wait_for_all(kl_gpu *gpu) {
    cuda_gpu *cuda = cuda_of(gpu);
    check(cuda, "cuStreamSynchronize", cuda->cuStreamSynchronize(cuda->stream));
}

/* ---- Opening and closing ---- */

static void enter(kl_gpu *gpu) {
    cuda_gpu *cuda = cuda_of(gpu);
    check(cuda, "cuCtxPushCurrent", cuda->cuCtxPushCurrent(cuda->context));
}

static void leave(kl_gpu *gpu) {
    CUcontext ours;
    cuda_of(gpu)->cuCtxPopCurrent(&ours);
}

static void close_gpu(kl_gpu *gpu) {
    cuda_gpu *cuda = cuda_of(gpu);
    if (cuda->context) {
        enter(gpu);
        if (cuda->stream) cuda->cuStreamDestroy(cuda->stream);
        for (int i = 0; i < cuda->module_count; i++) {
            if (cuda->modules[i]) cuda->cuModuleUnload(cuda->modules[i]);
        }
        leave(gpu);
        cuda->cuDevicePrimaryCtxRelease(cuda->device);
    }
    if (cuda->library) dlclose(cuda->library);
    free(cuda);
}

static const kl_gpu_driver DRIVER = {
    enter,           leave,          close_gpu,     free_bytes,   allocate,      release,
    allocate_pinned, release_pinned, upload,        download,     fill,          find_kernel,
    launch,          begin_graph,    end_graph,     replay,       destroy_graph, create_event,
    record,          wait_for_event, destroy_event, wait_for_all, map_array};

static void resolve(cuda_gpu *cuda, const char *name, void *function) {
    void *address = dlsym(cuda->library, name);
    memcpy(function, &address, sizeof address);
    if (address || !works(cuda)) return;
    kl_set_error(&cuda->gpu.failure, KEEL_DEVICE_FAILURE, "device",
                 "the NVIDIA driver is too old: it lacks %s", name);
}

static int attribute(cuda_gpu *cuda, CUdevice_attribute which) {
    int value = 0;
    CALL(cuda, cuDeviceGetAttribute, &value, which, cuda->device);
    return value;
}

static void describe_device(cuda_gpu *cuda) {
    kl_gpu *gpu = &cuda->gpu;
    CALL(cuda, cuInit, 0);
    CALL(cuda, cuDeviceGetCount, &gpu->visible_count);
    CALL(cuda, cuDeviceGet, &cuda->device, 0);
    CALL(cuda, cuDeviceGetName, gpu->name, sizeof gpu->name, cuda->device);
    CALL(cuda, cuDeviceTotalMem, &gpu->total_bytes, cuda->device);
    gpu->multiprocessors = attribute(cuda, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    cuda->shared_bytes = attribute(cuda, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    cuda->capability = 10 * attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                       attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu->fastest = cuda->capability >= HOPPER_CAPABILITY   ? KL_HOPPER
                   : cuda->capability >= AMPERE_CAPABILITY ? KL_AMPERE
                                                           : KL_PORTABLE;
    gpu->has_hopper_kernels = cuda->capability == HOPPER_CAPABILITY;
    gpu->writes_to_host = attribute(cuda, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
    gpu->shares_memory = attribute(cuda, CU_DEVICE_ATTRIBUTE_INTEGRATED);
    gpu->verified = cuda->capability == HOPPER_CAPABILITY;
    snprintf(gpu->target, sizeof gpu->target, "sm_%d", cuda->capability);
    int version = 0;
    CALL(cuda, cuDriverGetVersion, &version);
    snprintf(gpu->runtime, sizeof gpu->runtime, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    if (works(cuda) && cuda->capability < OLDEST_CAPABILITY) {
        kl_set_error(&gpu->failure, KEEL_DEVICE_FAILURE, "device",
                     "the %s is too old: Keel needs compute capability 7.5 or later", gpu->name);
    }
}

/* The others wait until they are wanted, since the driver may have to compile them. */
static void load_portable_modules(cuda_gpu *cuda) {
    CALL(cuda, cuDevicePrimaryCtxRetain, &cuda->context, cuda->device);
    if (!works(cuda)) return;
    enter(&cuda->gpu);
    CALL(cuda, cuStreamCreate, &cuda->stream, CU_STREAM_NON_BLOCKING);
    for (; kl_cuda_modules[cuda->module_count].image; cuda->module_count++) {
        assert(cuda->module_count < KL_GPU_MAX_MODULES);
        const kl_gpu_module *module = &kl_cuda_modules[cuda->module_count];
        if (strcmp(module->target, "any") != 0) continue;
        CALL(cuda, cuModuleLoadData, &cuda->modules[cuda->module_count], module->image);
    }
    leave(&cuda->gpu);
}

keel_status kl_cuda_open(kl_gpu **gpu, keel_error *error) {
    *gpu = NULL;
    /* The driver starts threads of its own, so it must never be unmapped. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "device", "no NVIDIA driver was found: %s",
                             dlerror());
    }
    cuda_gpu *cuda = calloc(1, sizeof *cuda);
    if (!cuda) {
        dlclose(library);
        return KL_FAIL_MEMORY(error);
    }
    cuda->gpu = (kl_gpu){.driver = &DRIVER, .kind = "cuda"};
    cuda->library = library;
    CUDA_FUNCTIONS(RESOLVE)
    describe_device(cuda);
    load_portable_modules(cuda);
    const keel_status status = kl_gpu_status(&cuda->gpu, error);
    if (status == KEEL_OK) {
        *gpu = &cuda->gpu;
    } else {
        close_gpu(&cuda->gpu);
    }
    return status;
}
