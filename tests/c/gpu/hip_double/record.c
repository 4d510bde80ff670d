/* Writes a line for each change that the host makes to pinned memory, and for each time that the
 * device reads such memory. A read that finds a later write than the one it was queued after has
 * lost a race. Changes are found by comparing the memory with a shadow of it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"

static FILE *record;

void record_open(const char *path) {
    if (record) fclose(record);
    record = path ? fopen(path, "a") : NULL;
    REQUIRE(record || !path, "cannot write %s", path);
    if (record) setvbuf(record, NULL, _IOLBF, 0);
}

static void note_host_writes(allocation *block) {
    if (block->shadow && memcmp(block->shadow, block->data, block->bytes) == 0) return;
    if (!block->shadow) block->shadow = malloc(block->bytes);
    REQUIRE(block->shadow, "out of memory");
    memcpy(block->shadow, block->data, block->bytes);
    fprintf(record, "buffer %d: write %d by the host\n", block->number, ++block->writes);
}

static bool is_recorded_read(const work *item) {
    return record && item->pinned && allocation_at(item->to) != item->pinned;
}

void record_queued(work *item) {
    if (!is_recorded_read(item)) return;
    note_host_writes(item->pinned);
    item->writes_when_queued = item->pinned->writes;
}

void record_starting(const work *item) {
    if (!is_recorded_read(item)) return;
    note_host_writes(item->pinned);
    const allocation *block = item->pinned;
    fprintf(record, "buffer %d: read by %s, queued after write %d, run after write %d%s\n",
            block->number, item->kind == WORK_COPY ? "an upload" : item->launch.name,
            item->writes_when_queued, block->writes,
            block->writes == item->writes_when_queued ? "" : ": OVERWRITTEN");
}

/* What the device itself wrote is not the host's doing. */
void record_finished(const work *item) {
    if (!record || !item->pinned || !item->pinned->shadow) return;
    memcpy(item->pinned->shadow, item->pinned->data, item->pinned->bytes);
}
