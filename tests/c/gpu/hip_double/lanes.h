/* Runs a kernel on one CPU thread, each GPU thread as a fiber.
 *
 * A lane runs until it meets its warp, and a warp until it meets its block. Blocks, warps and lanes
 * take their turns upward or downward as the seed has it, and shared memory starts out as NaN, so
 * a missing barrier changes results. */
#ifndef KEEL_DOUBLE_LANES_H
#define KEEL_DOUBLE_LANES_H

#include <stdint.h>

enum { WARP_LANES = 32, MOST_THREADS = 1024 };

/* The x86-64 calling convention passes any struct of more than 16 bytes at the same place on the
 * stack, so this can stand for each kernel's own argument. */
enum { LEAST_ARGUMENT_BYTES = 17, MOST_ARGUMENT_BYTES = 512 };

typedef struct kernel_argument {
    uint64_t words[MOST_ARGUMENT_BYTES / sizeof(uint64_t)];
} kernel_argument;

typedef struct kernel_launch {
    const char *name;
    void (*code)(kernel_argument argument);
    int grid_x, grid_y, threads;
    kernel_argument argument;
} kernel_launch;

/* One thread at a time. Ends the process if the lanes of a warp part at a shuffle. */
void lanes_run(const kernel_launch *launch, uint64_t seed);

/* ---- For kernels ---- */

typedef struct lane_place {
    int thread, block_x, block_y;
} lane_place;

extern lane_place lanes_place __attribute__((visibility("hidden")));

void lanes_sync_block(void);

/* Meets the warp, and gives what each of its lanes brought. Valid until the next meeting. */
const uint64_t *lanes_gather(uint64_t value);

#endif
