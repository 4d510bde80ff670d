/* Sends steps to the GPU and brings their samples back.
 *
 * A block of inputs waits in a pinned slot. A GPU with memory of its own gets a copy of it, and one
 * that shares the CPU's reads it in place. Either way the slot has one owner: from the moment its
 * step is queued until the event after that step has been waited for, the host does not touch it.
 */
#ifndef KEEL_GPU_QUEUE_H
#define KEEL_GPU_QUEUE_H

#include "backends/gpu/observation.h"
#include "backends/gpu/step_inputs.h"

enum {
    KL_GPU_SLOTS = 2,
    KL_GPU_MAX_READOUTS = 256,
    KL_GPU_SLOT_LOGITS = 16, /* rows; any more go straight to the caller, which blocks the host */
    KL_GPU_MAX_GRAPHS = 24
};

typedef struct kl_gpu_slot {
    void *inputs;
    kl_sample *samples;
    float *logits;
    kl_gpu_event *done;
    bool in_flight;
    int32_t sample_count, logits_count;
    kl_sample *sample_destinations[KL_GPU_MAX_READOUTS];
    float *logits_destinations[KL_GPU_SLOT_LOGITS];
} kl_gpu_slot;

typedef struct kl_gpu_queue {
    kl_gpu *gpu;
    kl_gpu_launcher *launcher;
    kl_gpu_packing packing;
    kl_gpu_observation observation;
    void *device_inputs; /* NULL if kernels read the slots */
    kl_gpu_slot slots[KL_GPU_SLOTS];
    int next_slot;
    struct {
        int32_t rows;
        kl_gpu_graph *of_slot[KL_GPU_SLOTS]; /* only the first, with device_inputs */
    } graphs[KL_GPU_MAX_GRAPHS];             /* by ascending rows */
    int graph_count;
} kl_gpu_queue;

void kl_gpu_queue_init(kl_gpu_queue *queue, kl_gpu_launcher *launcher,
                       const kl_gpu_packing *packing, size_t input_bytes, kl_gpu_memory *memory);
void kl_gpu_queue_free(kl_gpu_queue *queue);

/* Records graphs for steps of up to `most_rows` lone rows. The launcher must be complete. */
void kl_gpu_queue_record_graphs(kl_gpu_queue *queue, int32_t most_rows);

/* While there is an observer, no graph is replayed. */
void kl_gpu_queue_observe(kl_gpu_queue *queue, kl_observer *observer);

void kl_gpu_queue_submit(kl_gpu_queue *queue, const kl_step *step);
void kl_gpu_queue_wait(kl_gpu_queue *queue);

/* Waits for every block but the last. */
void kl_gpu_queue_wait_for_earlier(kl_gpu_queue *queue);

#endif
