/* Modules are the real AMD code objects. The double holds each launch to what their metadata says,
 * and then runs the function of the same name that was compiled for the CPU. */
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "double.h"

enum { MOST_KERNELS = 64, MOST_GRID_Y = 65535 };

typedef struct kernel {
    char name[64];
    void (*code)(kernel_argument argument);
    size_t argument_bytes, most_threads;
} kernel;

typedef struct module {
    const unsigned char *image;
    size_t bytes;
    kernel kernels[MOST_KERNELS];
    int kernel_count;
} module;

static const unsigned char *find_text(const module *self, const char *text, size_t length) {
    return memmem(self->image, self->bytes, text, length);
}

/* The metadata is MessagePack with sorted keys, so a kernel's sizes come before its symbol. */
static size_t number_before(const unsigned char *symbol, const char *key) {
    const size_t length = strlen(key);
    while (memcmp(symbol, key, length) != 0) symbol--;
    const unsigned char *value = symbol + length;
    return *value == 0xcd ? (size_t)value[1] << 8 | value[2] : *value == 0xcc ? value[1] : *value;
}

static const unsigned char *find_symbol(const module *self, const char *name) {
    const size_t length = strlen(name) + strlen(".kd");
    char entry[128];
    if (length < 32) {
        snprintf(entry, sizeof entry, ".symbol%c%s.kd", 0xa0 + (int)length, name);
    } else {
        snprintf(entry, sizeof entry, ".symbol\xd9%c%s.kd", (int)length, name);
    }
    return find_text(self, entry, strlen(entry));
}

int hipModuleLoadData(void **handle, const void *image) {
    BEGIN_CALL(HIP_INVALID_IMAGE);
    const Elf64_Ehdr *header = image;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_machine != EM_AMDGPU ||
        header->e_type != ET_DYN) {
        return HIP_INVALID_IMAGE;
    }
    const module loaded = {.image = image, .bytes = header->e_shoff};
    char triple[96];
    snprintf(triple, sizeof triple, "amdgcn-amd-amdhsa--%.*s", (int)strcspn(current_target(), ":"),
             current_target());
    if (!find_text(&loaded, triple, strlen(triple))) return HIP_INVALID_IMAGE;
    *handle = memcpy(new_object(sizeof loaded), &loaded, sizeof loaded);
    return 0;
}

int hipModuleUnload(void *handle) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    queue_drain();
    delete_object(handle);
    return 0;
}

static kernel describe_kernel(const char *name, const unsigned char *symbol) {
    kernel result = {.argument_bytes = number_before(symbol, ".kernarg_segment_size"),
                     .most_threads = number_before(symbol, ".max_flat_workgroup_size")};
    snprintf(result.name, sizeof result.name, "%s", name);
    void *library = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD);
    void *address = dlsym(library, name);
    dlclose(library);
    memcpy(&result.code, &address, sizeof address);
    REQUIRE(address, "%s was not compiled for the CPU", name);
    REQUIRE(result.argument_bytes >= LEAST_ARGUMENT_BYTES &&
                result.argument_bytes <= MOST_ARGUMENT_BYTES,
            "the argument of %s must have from %d to %d bytes", name, LEAST_ARGUMENT_BYTES,
            MOST_ARGUMENT_BYTES);
    return result;
}

int hipModuleGetFunction(void **function, void *handle, const char *name) {
    BEGIN_CALL(HIP_NOT_FOUND);
    module *self = handle;
    const unsigned char *symbol = self ? find_symbol(self, name) : NULL;
    if (!symbol) return HIP_NOT_FOUND;
    int index = 0;
    while (index < self->kernel_count && strcmp(self->kernels[index].name, name) != 0) index++;
    REQUIRE(index < MOST_KERNELS, "a module has too many kernels");
    if (index == self->kernel_count)
        self->kernels[self->kernel_count++] = describe_kernel(name, symbol);
    *function = &self->kernels[index];
    return 0;
}

/* The pinned memory that some word of the argument points into. */
static allocation *pinned_memory_of(const kernel_argument *argument, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof *argument->words; i++) {
        const void *address;
        memcpy(&address, &argument->words[i], sizeof address);
        allocation *block = address ? allocation_at(address) : NULL;
        if (block && block->pinned) return block;
    }
    return NULL;
}

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void *stream, void **parameters, void **extra) {
    BEGIN_CALL(HIP_LAUNCH_FAILURE);
    const kernel *self = function;
    if (!self || !grid_x || (uint64_t)grid_x * block_x > UINT32_MAX || !grid_y ||
        grid_y > MOST_GRID_Y || !block_x || block_x > self->most_threads || !parameters || extra) {
        return HIP_INVALID_VALUE;
    }
    REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && block_x % WARP_LANES == 0 &&
                !shared_bytes,
            "%s is launched in a way that the dialect has no words for", self->name);
    work item = {.kind = WORK_KERNEL,
                 .launch = {self->name, self->code, (int)grid_x, (int)grid_y, (int)block_x, {{0}}}};
    memcpy(&item.launch.argument, parameters[0], self->argument_bytes);
    if (shares_memory())
        item.pinned = pinned_memory_of(&item.launch.argument, self->argument_bytes);
    queue_work(stream, &item);
    return 0;
}
