#include "base/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sizes.h"

static bool starts_with(const kl_mapping *mapping, const char *prefix) {
    return mapping->size >= strlen(prefix) && memcmp(mapping->data, prefix, strlen(prefix)) == 0;
}

/* Gives the cause of a failure, or NULL. */
static const char *map_descriptor(int descriptor, kl_mapping *mapping) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "not a regular file";
    const void *data = "";
    if (status.st_size)
        data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return strerror(errno);
    *mapping = (kl_mapping){data, (size_t)status.st_size};
    if (!starts_with(mapping, "version https://git-lfs")) return NULL;
    kl_mapping_close(mapping);
    return "this is a Git LFS pointer, not the file itself; run `git lfs pull`";
}

keel_status kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error) {
    *mapping = (kl_mapping){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, strerror(errno));
    const char *cause = map_descriptor(descriptor, mapping);
    close(descriptor);
    return cause ? KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, cause) : KEEL_OK;
}

void kl_mapping_close(kl_mapping *mapping) {
    if (mapping->size) munmap((void *)mapping->data, mapping->size);
    *mapping = (kl_mapping){0};
}

/* A fault also maps neighbouring pages, at most those of the same page table. So whole tables go,
 * or reading one tensor would bring back the released ones around it. */
void kl_mapping_release(const kl_mapping *mapping, const void *data, size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), table = page / sizeof(uint64_t) * page;
    const size_t offset = (size_t)((const unsigned char *)data - mapping->data);
    const size_t before = KL_MIN((uintptr_t)data % table, offset);
    const size_t after = table - 1 - ((uintptr_t)data + size - 1) % table;
    const size_t end = KL_MIN(offset + size + after, mapping->size), start = offset - before;
    madvise((void *)(mapping->data + start), end - start, MADV_DONTNEED);
}

const char *kl_mapping_text(const kl_mapping *mapping, size_t *length) {
    const size_t mark = starts_with(mapping, "\xEF\xBB\xBF") ? 3 : 0;
    *length = mapping->size - mark;
    return (const char *)mapping->data + mark;
}
