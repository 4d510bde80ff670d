/* Reports each op to an observer, with the kernels that were launched for it and what they left in
 * the device's memory. It waits after every task, and unfuses nothing. */
#ifndef KEEL_GPU_OBSERVATION_H
#define KEEL_GPU_OBSERVATION_H

#include "backends/gpu/launcher.h"
#include "backends/observer.h"

typedef struct kl_gpu_observation {
    kl_gpu_launcher *launcher;
    kl_observer *observer;
    const kl_step
        *step; /* the owner sets this before it launches a step, or some of its readouts */
} kl_gpu_observation;

/* A kl_gpu_launcher's after_task, whose argument is a kl_gpu_observation. */
void kl_gpu_observe_task(void *observation, const kl_gpu_task *task, int32_t rows);

#endif
