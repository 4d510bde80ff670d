/* ASan cannot see a read past the end of a mapped file, so the fuzzers are linked with these, which
 * put each file on the heap. */
#include <stdlib.h>
#include <string.h>

#include "base/mapping.h"

keel_status __real_kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error);
keel_status __wrap_kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error);
void __real_kl_mapping_close(kl_mapping *mapping);
void __wrap_kl_mapping_close(kl_mapping *mapping);
void __wrap_kl_mapping_release(const kl_mapping *mapping, const void *data, size_t size);

keel_status __wrap_kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error) {
    const keel_status status = __real_kl_mapping_open(path, mapping, error);
    if (status != KEEL_OK || !mapping->size) return status;
    void *memory;
    if (posix_memalign(&memory, 64, mapping->size) != 0) abort();
    const kl_mapping copy = {memcpy(memory, mapping->data, mapping->size), mapping->size};
    __real_kl_mapping_close(mapping);
    *mapping = copy;
    return KEEL_OK;
}

void __wrap_kl_mapping_close(kl_mapping *mapping) {
    if (mapping->size) free((void *)mapping->data);
    *mapping = (kl_mapping){0};
}

void __wrap_kl_mapping_release(const kl_mapping *mapping, const void *data, size_t size) {
    (void)mapping;
    (void)data;
    (void)size;
}
