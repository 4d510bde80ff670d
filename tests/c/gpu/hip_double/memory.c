/* Device memory comes from malloc, so AddressSanitizer checks what kernels touch. */
#include <stdlib.h>
#include <string.h>

#include "double.h"

/* New memory holds NaN, but of a large block only the start, so that the rest costs nothing. */
enum { ALIGNMENT = 256, POISONED_BYTES = 1 << 20 };

static struct {
    allocation *first;
    size_t device_bytes;
    int pinned_count;
} heap;

static size_t device_bytes_left(void) {
    return DEVICE_BYTES - heap.device_bytes;
}

allocation *allocation_at(const void *address) {
    allocation *block = heap.first;
    while (block && (uintptr_t)address - (uintptr_t)block->data >= block->bytes)
        block = block->next;
    return block;
}

static int allocate(void **memory, size_t bytes, bool pinned) {
    *memory = NULL;
    if (!bytes) return 0;
    if (bytes > device_bytes_left() || posix_memalign(memory, ALIGNMENT, bytes))
        return HIP_OUT_OF_MEMORY;
    memset(*memory, 0xff, bytes < POISONED_BYTES ? bytes : POISONED_BYTES);
    allocation *block = new_object(sizeof *block);
    *block = (allocation){.data = *memory, .bytes = bytes, .pinned = pinned, .next = heap.first};
    heap.first = block;
    if (pinned) {
        block->number = ++heap.pinned_count;
    } else {
        heap.device_bytes += bytes;
    }
    return 0;
}

/* As in HIP, freeing waits for the device. */
static int release(const void *memory, bool pinned) {
    queue_drain();
    allocation **link = &heap.first;
    while (*link && (*link)->data != memory) link = &(*link)->next;
    allocation *block = *link;
    REQUIRE(block && block->pinned == pinned, "%p is freed, but was not allocated so", memory);
    *link = block->next;
    if (!pinned) heap.device_bytes -= block->bytes;
    free(block->data);
    free(block->shadow);
    delete_object(block);
    return 0;
}

int hipMalloc(void **memory, size_t bytes) {
    BEGIN_CALL(HIP_OUT_OF_MEMORY);
    return allocate(memory, bytes, false);
}

int hipHostMalloc(void **memory, size_t bytes, unsigned flags) {
    BEGIN_CALL(HIP_OUT_OF_MEMORY);
    if (flags & ~(unsigned)(KL_HIP_HOST_MAPPED | KL_HIP_HOST_COHERENT)) return HIP_INVALID_VALUE;
    return allocate(memory, bytes, true);
}

int hipFree(void *memory) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    return release(memory, false);
}

int hipHostFree(void *memory) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    return release(memory, true);
}

/* On a real GPU that shares memory, the free bytes have been seen at twice the total. */
int hipMemGetInfo(size_t *available, size_t *total) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    *total = DEVICE_BYTES;
    *available = device_bytes_left() + (shares_memory() ? *total : 0);
    return 0;
}

static void require_device_memory(const void *start, size_t bytes) {
    const allocation *block = allocation_at(start);
    REQUIRE(block && !block->pinned &&
                (size_t)((const unsigned char *)start - block->data) + bytes <= block->bytes,
            "%zu bytes at %p are not all device memory", bytes, start);
}

/* An upload reads its source as late as it may. A download to memory that is not pinned blocks. */
int hipMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    if (kind != KL_HIP_HOST_TO_DEVICE && kind != KL_HIP_DEVICE_TO_HOST) return HIP_INVALID_VALUE;
    if (!bytes) return 0;
    const bool upload = kind == KL_HIP_HOST_TO_DEVICE;
    require_device_memory(upload ? to : from, bytes);
    allocation *host = allocation_at(upload ? from : to);
    REQUIRE(!host || host->pinned, "both ends of a copy are device memory");
    queue_work(stream,
               &(work){.kind = WORK_COPY, .to = to, .from = from, .bytes = bytes, .pinned = host});
    if (!upload && !host) queue_drain();
    return 0;
}

int hipMemsetAsync(void *memory, int byte, size_t bytes, void *stream) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    if (!bytes) return 0;
    require_device_memory(memory, bytes);
    queue_work(stream, &(work){.kind = WORK_FILL, .to = memory, .bytes = bytes, .byte = byte});
    return 0;
}
