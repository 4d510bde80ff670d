/* The double's settings, its devices, and the failures that it is told to have. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"

enum { MOST_DEVICES = 8, VERSION = 70051831, MULTIPROCESSORS = 2 };

typedef struct device {
    char architecture[64];
    bool shares_memory;
} device;

static struct {
    device devices[MOST_DEVICES];
    int device_count, live_objects;
    char failing_call[64], wrong_kernel[64];
    long calls_to_failure;
} runtime;

static _Thread_local int current_device;

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("HIP double: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

bool begin_call(const char *name) {
    queue_lock();
    return strcmp(name, runtime.failing_call) == 0 && --runtime.calls_to_failure == 0;
}

void end_call(const bool *fails) {
    (void)fails;
    queue_unlock();
}

void *new_object(size_t bytes) {
    void *object = calloc(1, bytes);
    REQUIRE(object, "out of memory");
    runtime.live_objects++;
    return object;
}

void delete_object(void *object) {
    runtime.live_objects--;
    free(object);
}

int hip_double_live_objects(void) {
    return runtime.live_objects;
}

const char *current_target(void) {
    return runtime.devices[current_device].architecture;
}

bool shares_memory(void) {
    return runtime.devices[current_device].shares_memory;
}

kernel_fault fault_of(const char *kernel) {
    const size_t length = strlen(kernel);
    if (strncmp(runtime.wrong_kernel, kernel, length) != 0) return FAULT_NONE;
    const char *manner = runtime.wrong_kernel + length;
    return !*manner ? FAULT_ROUNDS_UPWARD : strcmp(manner, ":idle") == 0 ? FAULT_IDLE : FAULT_NONE;
}

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

/* From a list such as "gfx1036/shared,gfx1100". */
static int parse_devices(const char *list, device *devices) {
    int count = 0;
    for (; *list && count < MOST_DEVICES; count++) {
        const size_t length = strcspn(list, ","), name = strcspn(list, "/,");
        snprintf(devices[count].architecture, sizeof devices->architecture, "%.*s", (int)name,
                 list);
        devices[count].shares_memory = name < length;
        list += length + (list[length] == ',');
    }
    return count;
}

/* As in HIP, the list ends at the first index that names no device. */
static void list_visible_devices(void) {
    device all[MOST_DEVICES];
    const int count = parse_devices(setting("HIP_DOUBLE_DEVICES", "gfx1151"), all);
    const char *visible = setting("HIP_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7");
    for (runtime.device_count = 0; runtime.device_count < MOST_DEVICES;) {
        char *end;
        const long index = strtol(visible, &end, 10);
        if (end == visible || index < 0 || index >= count) break;
        runtime.devices[runtime.device_count++] = all[index];
        visible = end + (*end == ',');
    }
}

/* Each call reads the settings again, so that one test program can try several. */
int hipInit(unsigned flags) {
    queue_lock();
    list_visible_devices();
    const char *failure = setting("HIP_DOUBLE_FAIL", "");
    const size_t name = strcspn(failure, ":");
    snprintf(runtime.failing_call, sizeof runtime.failing_call, "%.*s", (int)name, failure);
    runtime.calls_to_failure = failure[name] ? strtol(failure + name + 1, NULL, 10) : 1;
    snprintf(runtime.wrong_kernel, sizeof runtime.wrong_kernel, "%s",
             setting("HIP_DOUBLE_WRONG", ""));
    queue_init(strtoull(setting("HIP_DOUBLE_SEED", "1"), NULL, 10));
    record_open(getenv("HIP_DOUBLE_RECORD"));
    const int result = flags ? HIP_INVALID_VALUE : runtime.device_count ? 0 : HIP_NO_DEVICE;
    queue_unlock();
    return result;
}

const char *hipGetErrorString(int error) {
    switch (error) {
    case HIP_INVALID_VALUE: return "invalid argument";
    case HIP_OUT_OF_MEMORY: return "out of memory";
    case HIP_NO_DEVICE: return "no ROCm-capable device is detected";
    case HIP_INVALID_DEVICE: return "invalid device ordinal";
    case HIP_INVALID_IMAGE: return "device kernel image is invalid";
    case HIP_NOT_FOUND: return "named symbol not found";
    case HIP_LAUNCH_FAILURE: return "unspecified launch failure";
    default: return "unknown error";
    }
}

int hipRuntimeGetVersion(int *version) {
    *version = VERSION;
    return 0;
}

int hipGetDeviceCount(int *count) {
    BEGIN_CALL(HIP_NO_DEVICE);
    *count = runtime.device_count;
    return *count ? 0 : HIP_NO_DEVICE;
}

int hipGetDevicePropertiesR0600(kl_hip_properties *properties, int index) {
    BEGIN_CALL(HIP_INVALID_DEVICE);
    if (index < 0 || index >= runtime.device_count) return HIP_INVALID_DEVICE;
    *properties = (kl_hip_properties){.total_bytes = DEVICE_BYTES,
                                      .multiprocessors = MULTIPROCESSORS,
                                      .integrated = runtime.devices[index].shares_memory};
    snprintf(properties->name, sizeof properties->name, "HIP double %d", index);
    snprintf(properties->architecture, sizeof properties->architecture, "%s",
             runtime.devices[index].architecture);
    return 0;
}

int hipGetDevice(int *index) {
    *index = current_device;
    return 0;
}

int hipSetDevice(int index) {
    BEGIN_CALL(HIP_INVALID_DEVICE);
    if (index < 0 || index >= runtime.device_count) return HIP_INVALID_DEVICE;
    current_device = index;
    return 0;
}
