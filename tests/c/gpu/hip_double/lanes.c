#include "lanes.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The odd part keeps the tops of the stacks out of each other's cache sets. */
enum { STACK_BYTES = 32 * 1024 + 576, SAVED_REGISTERS = 6 };

typedef enum lane_state { IN_WARP, AT_BARRIER, FINISHED } lane_state;

typedef struct lane {
    void *stack_pointer;
    lane_state state;
} lane;

lane_place lanes_place;

static struct {
    const kernel_launch *launch;
    lane lanes[MOST_THREADS];
    void *scheduler;
    int lane_order; /* 0 is upward and 31 downward */
    int turn;       /* how many of the warp's lanes have run in this round */
    int gathering;  /* how many of those stopped to meet the warp */
    int round;
    uint64_t brought[2][WARP_LANES]; /* by the round's parity */
} running;

static _Alignas(64) unsigned char stacks[MOST_THREADS][STACK_BYTES];

/* The linker marks the section that holds every kernel's shared memory. */
extern unsigned char __start_shared_memory[], __stop_shared_memory[];

/* ucontext would make a system call at each switch. */
void lanes_switch(void **save, void *resume);
__asm__(".text\n"
        "lanes_switch:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi)\n"
        "mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret\n");

/* Goes to the warp's next lane in this round, or else to the scheduler. */
static void pass_turn(void **save) {
    const int first = lanes_place.thread / WARP_LANES * WARP_LANES;
    while (running.turn < WARP_LANES) {
        lanes_place.thread = first + (running.turn++ ^ running.lane_order);
        const lane *next = &running.lanes[lanes_place.thread];
        if (next->state == FINISHED) continue;
        lanes_switch(save, next->stack_pointer);
        return;
    }
    if (save != &running.scheduler) lanes_switch(save, running.scheduler);
}

static void stop_as(lane_state state) {
    lane *self = &running.lanes[lanes_place.thread];
    self->state = state;
    pass_turn(&self->stack_pointer);
}

void lanes_sync_block(void) {
    stop_as(AT_BARRIER);
}

const uint64_t *lanes_gather(uint64_t value) {
    uint64_t *brought = running.brought[running.round % 2];
    brought[lanes_place.thread % WARP_LANES] = value;
    running.gathering++;
    stop_as(IN_WARP);
    return brought;
}

/* A fiber serves the same thread of each block in turn, and never returns. */
static void serve(void) {
    for (;;) {
        running.launch->code(running.launch->argument);
        stop_as(FINISHED);
    }
}

/* Lays out the stack as if `serve` were about to be entered from lanes_switch. */
static void *new_fiber(int thread) {
    void **top = (void **)(stacks[thread] + STACK_BYTES) - 2;
    void (*entry)(void) = serve;
    memcpy(top, &entry, sizeof entry);
    return top - SAVED_REGISTERS;
}

/* Runs until each lane is at the block's barrier or has finished, and says whether any is left. */
static bool run_warp(int warp) {
    do {
        running.round++;
        running.turn = running.gathering = 0;
        lanes_place.thread = warp * WARP_LANES;
        pass_turn(&running.scheduler);
    } while (running.gathering == WARP_LANES);
    if (running.gathering) {
        fprintf(stderr, "HIP double: in %s, only %d lanes of warp %d came to a shuffle\n",
                running.launch->name, running.gathering, warp);
        abort();
    }
    bool waiting = false;
    for (int i = 0; i < WARP_LANES; i++)
        waiting |= running.lanes[warp * WARP_LANES + i].state == AT_BARRIER;
    return waiting;
}

static int in_order(int index, int count, bool downward) {
    return downward ? count - 1 - index : index;
}

static void run_block(bool downward) {
    const int threads = running.launch->threads, warps = threads / WARP_LANES;
    for (int thread = 0; thread < threads; thread++) {
        lane *fiber = &running.lanes[thread];
        if (!fiber->stack_pointer) fiber->stack_pointer = new_fiber(thread);
        fiber->state = IN_WARP;
    }
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (int i = 0; i < warps; i++) waiting |= run_warp(in_order(i, warps, downward));
    }
}

void lanes_run(const kernel_launch *launch, uint64_t seed) {
    running.launch = launch;
    running.lane_order = seed & 1 ? WARP_LANES - 1 : 0;
    running.round = 0;
    memset(__start_shared_memory, 0xff, (size_t)(__stop_shared_memory - __start_shared_memory));
    const int blocks = launch->grid_x * launch->grid_y;
    for (int i = 0; i < blocks; i++) {
        const int block = in_order(i, blocks, seed & 2);
        lanes_place.block_x = block % launch->grid_x;
        lanes_place.block_y = block / launch->grid_x;
        run_block(seed & 4);
    }
}
