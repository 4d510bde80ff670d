/* AMD's HIP runtime, opened at run time so that neither the build nor the program needs ROCm. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/driver.h"
#include "backends/gpu/hip_api.h"
#include "backends/gpu/modules.h"
#include "base/error.h"
#include "base/sizes.h"

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__); /* NOLINT: not an expression */
#define RESOLVE(result, name, ...) resolve(hip, #name, &hip->name);

typedef struct hip_gpu {
    kl_gpu gpu;
    KL_HIP_FUNCTIONS(DECLARE)
    void *library, *stream;
    int device, callers_device;
    struct {
        const char *name;
        void *handle;
    } modules[KL_GPU_MAX_MODULES];
    int module_count;
} hip_gpu;

static hip_gpu *hip_of(kl_gpu *gpu) {
    return (hip_gpu *)gpu;
}

static bool works(const hip_gpu *hip) {
    return hip->gpu.failure.status == KEEL_OK;
}

/* The call says what kind of failure it is, since the error's number depends on the release. */
static void check(hip_gpu *hip, keel_status status, const char *call, int result) {
    if (result == KL_HIP_SUCCESS || !works(hip)) return;
    kl_set_error(&hip->gpu.failure, status, "", "HIP: %s (%s, error %d)",
                 hip->hipGetErrorString(result), call, result);
}

#define CALL_AS(status, hip, function, ...)                                                        \
    (works(hip) ? check(hip, status, #function, (hip)->function(__VA_ARGS__)) : (void)0)
#define CALL(...) CALL_AS(KEEL_DEVICE_FAILURE, __VA_ARGS__)

/* ---- Memory ---- */

/* A GPU that shares the CPU's memory may report more free than it has in all. */
static size_t free_bytes(kl_gpu *gpu) {
    size_t available = 0, total = 0;
    CALL(hip_of(gpu), hipMemGetInfo, &available, &total);
    return KL_MIN(available, total);
}

static void *allocate(kl_gpu *gpu, size_t bytes) {
    void *memory = NULL;
    CALL_AS(KEEL_OUT_OF_MEMORY, hip_of(gpu), hipMalloc, &memory, bytes);
    return memory;
}

static void release(kl_gpu *gpu, void *memory) {
    if (memory) hip_of(gpu)->hipFree(memory);
}

/* Coherent, or a kernel could find an earlier step's inputs in the GPU's caches. */
static void *allocate_pinned(kl_gpu *gpu, size_t bytes) {
    void *memory = NULL;
    CALL_AS(KEEL_OUT_OF_MEMORY, hip_of(gpu), hipHostMalloc, &memory, bytes,
            KL_HIP_HOST_MAPPED | KL_HIP_HOST_COHERENT);
    return memory;
}

static void release_pinned(kl_gpu *gpu, void *memory) {
    if (memory) hip_of(gpu)->hipHostFree(memory);
}

static void upload(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    CALL(hip_of(gpu), hipMemcpyAsync, to, from, bytes, KL_HIP_HOST_TO_DEVICE, hip_of(gpu)->stream);
}

static void download(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    CALL(hip_of(gpu), hipMemcpyAsync, to, from, bytes, KL_HIP_DEVICE_TO_HOST, hip_of(gpu)->stream);
}

static void fill(kl_gpu *gpu, void *memory, uint8_t byte, size_t bytes) {
    CALL(hip_of(gpu), hipMemsetAsync, memory, byte, bytes, hip_of(gpu)->stream);
}

/* ---- Kernels ---- */

static kl_gpu_kernel *find_kernel(kl_gpu *gpu, const char *module, const char *name) {
    hip_gpu *hip = hip_of(gpu);
    void *handle = NULL, *function = NULL;
    for (int i = 0; i < hip->module_count; i++) {
        if (strcmp(hip->modules[i].name, module) == 0) handle = hip->modules[i].handle;
    }
    CALL(hip, hipModuleGetFunction, &function, handle, name);
    return function;
}

static void launch(kl_gpu *gpu, const kl_gpu_launch *how, const void *arguments) {
    void *parameters[] = {(void *)arguments};
    CALL(hip_of(gpu), hipModuleLaunchKernel, how->kernel, (unsigned)how->grid_x,
         (unsigned)how->grid_y, 1, (unsigned)how->threads, 1, 1, (unsigned)how->shared_bytes,
         hip_of(gpu)->stream, parameters, NULL);
}

static void begin_graph(kl_gpu *gpu) {
    CALL(hip_of(gpu), hipStreamBeginCapture, hip_of(gpu)->stream, KL_HIP_CAPTURE_THREAD_LOCAL);
}

static kl_gpu_graph *end_graph(kl_gpu *gpu) {
    hip_gpu *hip = hip_of(gpu);
    void *recorded = NULL, *graph = NULL;
    /* The capture must end even after a failure. */
    check(hip, KEEL_DEVICE_FAILURE, "hipStreamEndCapture",
          hip->hipStreamEndCapture(hip->stream, &recorded));
    CALL(hip, hipGraphInstantiateWithFlags, &graph, recorded, 0);
    if (recorded) hip->hipGraphDestroy(recorded);
    return graph;
}

static void replay(kl_gpu *gpu, kl_gpu_graph *graph) {
    CALL(hip_of(gpu), hipGraphLaunch, graph, hip_of(gpu)->stream);
}

static void destroy_graph(kl_gpu *gpu, kl_gpu_graph *graph) {
    if (graph) hip_of(gpu)->hipGraphExecDestroy(graph);
}

/* ---- Waiting ---- */

static kl_gpu_event *create_event(kl_gpu *gpu) {
    void *event = NULL;
    CALL(hip_of(gpu), hipEventCreateWithFlags, &event, KL_HIP_EVENT_DISABLE_TIMING);
    return event;
}

static void record(kl_gpu *gpu, kl_gpu_event *event) {
    CALL(hip_of(gpu), hipEventRecord, event, hip_of(gpu)->stream);
}

static void wait_for_event(kl_gpu *gpu, kl_gpu_event *event) {
    CALL(hip_of(gpu), hipEventSynchronize, event);
}

static void destroy_event(kl_gpu *gpu, kl_gpu_event *event) {
    if (event) hip_of(gpu)->hipEventDestroy(event);
}

/* This waits even after a failure, since memory is about to be freed. */
static void wait_for_all(kl_gpu *gpu) {
    hip_gpu *hip = hip_of(gpu);
    check(hip, KEEL_DEVICE_FAILURE, "hipStreamSynchronize", hip->hipStreamSynchronize(hip->stream));
}

/* ---- Opening and closing ---- */

/* The current device belongs to the thread, whose owner may use HIP too. */
static void enter(kl_gpu *gpu) {
    hip_gpu *hip = hip_of(gpu);
    check(hip, KEEL_DEVICE_FAILURE, "hipGetDevice", hip->hipGetDevice(&hip->callers_device));
    check(hip, KEEL_DEVICE_FAILURE, "hipSetDevice", hip->hipSetDevice(hip->device));
}

static void leave(kl_gpu *gpu) {
    hip_of(gpu)->hipSetDevice(hip_of(gpu)->callers_device);
}

static void close_gpu(kl_gpu *gpu) {
    hip_gpu *hip = hip_of(gpu);
    if (hip->stream) {
        enter(gpu);
        hip->hipStreamDestroy(hip->stream);
        for (int i = 0; i < hip->module_count; i++) {
            if (hip->modules[i].handle) hip->hipModuleUnload(hip->modules[i].handle);
        }
        leave(gpu);
    }
    if (hip->library) dlclose(hip->library);
    free(hip);
}

static const kl_gpu_driver DRIVER = {
    enter,           leave,          close_gpu,     free_bytes,   allocate,      release,
    allocate_pinned, release_pinned, upload,        download,     fill,          find_kernel,
    launch,          begin_graph,    end_graph,     replay,       destroy_graph, create_event,
    record,          wait_for_event, destroy_event, wait_for_all, NULL};

static void resolve(hip_gpu *hip, const char *name, void *function) {
    void *address = dlsym(hip->library, name);
    memcpy(function, &address, sizeof address);
    if (address || !works(hip)) return;
    kl_set_error(&hip->gpu.failure, KEEL_DEVICE_FAILURE, "device",
                 "the ROCm runtime is too old: it lacks %s", name);
}

/* Only the loader's words tell a library that is not there from one whose dependency is not. */
static bool says_it_is_absent(const char *complaint, const char *library) {
    const char *absent = strerror(ENOENT), *cause = strstr(complaint, absent);
    return strstr(complaint, library) && cause && strcmp(cause, absent) == 0;
}

/* AMD's own packages leave their folder off the loader's path. */
static keel_status load_library(hip_gpu *hip, keel_error *error) {
    static const char *const NAMES[] = {"libamdhip64.so.7", "libamdhip64.so.6",
                                        "/opt/rocm/lib/libamdhip64.so.7",
                                        "/opt/rocm/lib/libamdhip64.so.6"};
    keel_error broken = {0}; /* the first that is there */
    for (size_t i = 0; i < KL_COUNT(NAMES); i++) {
        /* The runtime starts threads of its own, so it must never be unmapped. */
        hip->library = dlopen(NAMES[i], RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
        if (hip->library) return KEEL_OK;
        const char *complaint = dlerror();
        if (broken.status != KEEL_OK || says_it_is_absent(complaint, NAMES[i])) continue;
        kl_set_error(&broken, KEEL_DEVICE_FAILURE, "device",
                     "the ROCm runtime %s was found but does not load: %s", NAMES[i], complaint);
    }
    if (broken.status != KEEL_OK) {
        if (error) *error = broken;
        return broken.status;
    }
    return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "device",
                         "no ROCm runtime was found: there is neither %s nor %s. Install ROCm 6 or "
                         "7, or add its folder to LD_LIBRARY_PATH",
                         NAMES[0], NAMES[1]);
}

static keel_status open_runtime(hip_gpu *hip, keel_error *error) {
    KL_TRY(load_library(hip, error));
    KL_HIP_FUNCTIONS(RESOLVE)
    int version = 0;
    CALL(hip, hipRuntimeGetVersion, &version);
    snprintf(hip->gpu.runtime, sizeof hip->gpu.runtime, "HIP %d.%d", version / 10000000,
             version / 100000 % 100);
    return kl_gpu_status(&hip->gpu, error);
}

static bool has_kernels_for(const char *target) {
    const kl_gpu_module *module = kl_hip_modules;
    while (module->image && strcmp(module->target, target) != 0) module++;
    return module->image != NULL;
}

/* A desktop's processor may have graphics of its own, and those may come first. */
static int merit_of(const kl_hip_properties *properties) {
    return !has_kernels_for(properties->architecture) ? 0 : properties->integrated ? 1 : 2;
}

static void describe_device(kl_gpu *gpu, const kl_hip_properties *properties) {
    snprintf(gpu->name, sizeof gpu->name, "%.127s",
             *properties->name ? properties->name : "AMD GPU");
    snprintf(gpu->target, sizeof gpu->target, "%.31s", properties->architecture);
    gpu->multiprocessors = properties->multiprocessors;
    gpu->total_bytes = properties->total_bytes;
    gpu->shares_memory = properties->integrated;
}

static keel_status choose_device(hip_gpu *hip, keel_error *error) {
    kl_gpu *gpu = &hip->gpu;
    int count = 0, best = -1;
    if (hip->hipInit(0) != KL_HIP_SUCCESS || hip->hipGetDeviceCount(&count) != KL_HIP_SUCCESS ||
        !count) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "device",
                             "the ROCm runtime finds no AMD GPU. If there is one, check "
                             "HIP_VISIBLE_DEVICES and this user's access to /dev/kfd and /dev/dri");
    }
    gpu->visible_count = count;
    for (int device = 0; device < count; device++) {
        kl_hip_properties properties = {0};
        CALL(hip, hipGetDevicePropertiesR0600, &properties, device);
        properties.architecture[strcspn(properties.architecture, ":")] = '\0';
        if (merit_of(&properties) <= best) continue;
        best = merit_of(&properties);
        hip->device = device;
        describe_device(gpu, &properties);
    }
    KL_TRY(kl_gpu_status(gpu, error));
    if (best) return KEEL_OK;
    return KL_FAIL_FIELD(error, KEEL_DEVICE_FAILURE, "device",
                         "this Keel has no kernels for the %s (%s)%s", gpu->name, gpu->target,
                         kl_hip_modules->image ? ""
                                               : "; install clang-19 and lld-19 and build again");
}

static keel_status load_modules(hip_gpu *hip, keel_error *error) {
    enter(&hip->gpu);
    CALL(hip, hipStreamCreateWithFlags, &hip->stream, KL_HIP_STREAM_NON_BLOCKING);
    for (const kl_gpu_module *module = kl_hip_modules; module->image; module++) {
        if (strcmp(module->target, hip->gpu.target) != 0) continue;
        assert(hip->module_count < KL_GPU_MAX_MODULES);
        hip->modules[hip->module_count].name = module->name;
        CALL(hip, hipModuleLoadData, &hip->modules[hip->module_count].handle, module->image);
        hip->module_count++;
    }
    leave(&hip->gpu);
    return kl_gpu_status(&hip->gpu, error);
}

keel_status kl_hip_open(kl_gpu **gpu, keel_error *error) {
    *gpu = NULL;
    hip_gpu *hip = calloc(1, sizeof *hip);
    if (!hip) return KL_FAIL_MEMORY(error);
    hip->gpu = (kl_gpu){.driver = &DRIVER, .kind = "rocm"};
    keel_status status = open_runtime(hip, error);
    if (status == KEEL_OK) status = choose_device(hip, error);
    if (status == KEEL_OK) status = load_modules(hip, error);
    if (status == KEEL_OK) {
        *gpu = &hip->gpu;
    } else {
        close_gpu(&hip->gpu);
    }
    return status;
}
