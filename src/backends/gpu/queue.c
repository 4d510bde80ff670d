#include "backends/gpu/queue.h"

#include <assert.h>

static size_t logits_bytes(const kl_gpu_queue *queue) {
    return (size_t)queue->launcher->vocabulary * sizeof(float);
}

void kl_gpu_queue_init(kl_gpu_queue *queue, kl_gpu_launcher *launcher,
                       const kl_gpu_packing *packing, size_t input_bytes, kl_gpu_memory *memory) {
    kl_gpu *gpu = launcher->gpu;
    *queue = (kl_gpu_queue){.gpu = gpu, .launcher = launcher, .packing = *packing};
    if (!gpu->shares_memory) queue->device_inputs = kl_gpu_allocate(memory, input_bytes);
    for (kl_gpu_slot *slot = queue->slots; slot < queue->slots + KL_GPU_SLOTS; slot++) {
        slot->inputs = gpu->driver->allocate_pinned(gpu, input_bytes);
        slot->samples =
            gpu->driver->allocate_pinned(gpu, KL_GPU_MAX_READOUTS * sizeof *slot->samples);
        slot->logits = gpu->driver->allocate_pinned(gpu, KL_GPU_SLOT_LOGITS * logits_bytes(queue));
        slot->done = gpu->driver->create_event(gpu);
    }
}

void kl_gpu_queue_free(kl_gpu_queue *queue) {
    kl_gpu *gpu = queue->gpu;
    if (!gpu) return;
    for (int i = 0; i < queue->graph_count * KL_GPU_SLOTS; i++)
        gpu->driver->destroy_graph(gpu, queue->graphs[i / KL_GPU_SLOTS].of_slot[i % KL_GPU_SLOTS]);
    for (kl_gpu_slot *slot = queue->slots; slot < queue->slots + KL_GPU_SLOTS; slot++) {
        gpu->driver->release_pinned(gpu, slot->inputs);
        gpu->driver->release_pinned(gpu, slot->samples);
        gpu->driver->release_pinned(gpu, slot->logits);
        gpu->driver->destroy_event(gpu, slot->done);
    }
}

static void launch_step(const kl_gpu_queue *queue, const kl_gpu_slot *slot, kl_gpu_shape shape) {
    const kl_gpu_step step =
        kl_gpu_locate_inputs(queue->device_inputs ? queue->device_inputs : slot->inputs, shape);
    if (shape.rows) kl_gpu_launch_layers(queue->launcher, &step);
    if (shape.readouts) kl_gpu_launch_readouts(queue->launcher, &step);
}

/* 1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160 and so on: padding costs little. */
static int32_t next_graph_rows(int32_t rows) {
    return rows + (rows < 8 ? rows : rows < 32 ? 8 : rows < 128 ? 16 : 32);
}

void kl_gpu_queue_record_graphs(kl_gpu_queue *queue, int32_t most_rows) {
    kl_gpu *gpu = queue->gpu;
    for (int32_t rows = 1;; rows = KL_MIN(next_graph_rows(rows), most_rows)) {
        assert(queue->graph_count < KL_GPU_MAX_GRAPHS);
        for (int i = 0; i < (queue->device_inputs ? 1 : KL_GPU_SLOTS); i++) {
            gpu->driver->begin_graph(gpu);
            launch_step(queue, &queue->slots[i], kl_gpu_graph_shape(&queue->packing, rows));
            queue->graphs[queue->graph_count].of_slot[i] = gpu->driver->end_graph(gpu);
        }
        queue->graphs[queue->graph_count++].rows = rows;
        if (rows == most_rows) break;
    }
}

static float *slot_logits(const kl_gpu_queue *queue, const kl_gpu_slot *slot, int32_t row) {
    return slot->logits + (size_t)row * (size_t)queue->launcher->vocabulary;
}

static kl_gpu_slot *oldest_slot(kl_gpu_queue *queue) {
    kl_gpu_slot *slot = &queue->slots[queue->next_slot];
    queue->next_slot = (queue->next_slot + 1) % KL_GPU_SLOTS;
    return slot;
}

/* Waits until the slot is the host's again, and delivers its results. */
static void reclaim(const kl_gpu_queue *queue, kl_gpu_slot *slot) {
    if (!slot->in_flight) return;
    queue->gpu->driver->wait_for_event(queue->gpu, slot->done);
    slot->in_flight = false;
    if (queue->gpu->failure.status != KEEL_OK) return;
    for (int32_t i = 0; i < slot->sample_count; i++) {
        if (slot->sample_destinations[i]) *slot->sample_destinations[i] = slot->samples[i];
    }
    for (int32_t i = 0; i < slot->logits_count; i++)
        memcpy(slot->logits_destinations[i], slot_logits(queue, slot, i), logits_bytes(queue));
}

/* The graph for a step in which every row is alone, or -1. */
static int graph_for(const kl_gpu_queue *queue, const kl_step *step) {
    if (queue->observation.observer) return -1;
    if (!step->row_count || !step->readout_count || step->segment_count != step->row_count)
        return -1;
    for (int i = 0; i < queue->graph_count; i++) {
        if (queue->graphs[i].rows >= step->row_count) return i;
    }
    return -1;
}

/* This saves a copy, which would hold up the next step for 9 microseconds on an H100. */
static void ask_for_samples_in_slot(kl_gpu_slot *slot, int32_t count) {
    kl_gpu_readout *readouts = slot->inputs;
    for (int32_t i = 0; i < count; i++) readouts[i].host_sample = &slot->samples[i];
}

static void request_results(const kl_gpu_queue *queue, kl_gpu_slot *slot, const kl_step *step) {
    kl_gpu *gpu = queue->gpu;
    const kl_gpu_launcher *launcher = queue->launcher;
    slot->sample_count = step->readout_count;
    slot->logits_count = 0;
    if (!step->readout_count) return;
    if (!gpu->writes_to_host) {
        gpu->driver->download(gpu, slot->samples, launcher->samples,
                              (size_t)step->readout_count * sizeof(kl_sample));
    }
    kl_readout redirected[KL_GPU_MAX_READOUTS];
    for (int32_t i = 0; i < step->readout_count; i++) {
        redirected[i] = step->readouts[i];
        slot->sample_destinations[i] = redirected[i].sample;
        if (!redirected[i].logits || slot->logits_count == KL_GPU_SLOT_LOGITS) continue;
        slot->logits_destinations[slot->logits_count] = redirected[i].logits;
        redirected[i].logits = slot_logits(queue, slot, slot->logits_count++);
    }
    kl_gpu_download_readouts(
        launcher, &(kl_step){.readout_count = step->readout_count, .readouts = redirected});
}

void kl_gpu_queue_observe(kl_gpu_queue *queue, kl_observer *observer) {
    queue->observation = (kl_gpu_observation){queue->launcher, observer, NULL};
    queue->launcher->after_task = observer ? kl_gpu_observe_task : NULL;
    queue->launcher->after_task_argument = &queue->observation;
}

static void submit_block(kl_gpu_queue *queue, const kl_step *step) {
    kl_gpu *gpu = queue->gpu;
    kl_gpu_slot *slot = oldest_slot(queue);
    const int graph = graph_for(queue, step);
    const kl_gpu_shape shape = graph < 0
                                   ? kl_gpu_exact_shape(&queue->packing, step)
                                   : kl_gpu_graph_shape(&queue->packing, queue->graphs[graph].rows);
    reclaim(queue, slot);
    const size_t bytes = kl_gpu_pack_inputs(slot->inputs, &queue->packing, shape, step);
    if (gpu->writes_to_host) ask_for_samples_in_slot(slot, step->readout_count);
    if (queue->device_inputs) gpu->driver->upload(gpu, queue->device_inputs, slot->inputs, bytes);
    if (graph < 0) {
        queue->observation.step = step;
        launch_step(queue, slot, shape);
    } else {
        gpu->driver->replay(
            gpu, queue->graphs[graph].of_slot[queue->device_inputs ? 0 : slot - queue->slots]);
    }
    request_results(queue, slot, step);
    gpu->driver->record(gpu, slot->done);
    slot->in_flight = true;
}

/* Readouts that do not fit the step's block follow in blocks with no rows. */
void kl_gpu_queue_submit(kl_gpu_queue *queue, const kl_step *step) {
    kl_step block = *step;
    for (int32_t left = step->readout_count;;) {
        block.readout_count = kl_gpu_readouts_that_fit(&queue->packing, block.readouts, left);
        submit_block(queue, &block);
        left -= block.readout_count;
        if (!left) break;
        block.readouts += block.readout_count;
        block.row_count = block.segment_count = 0;
    }
}

void kl_gpu_queue_wait(kl_gpu_queue *queue) {
    for (int i = 0; i < KL_GPU_SLOTS; i++) reclaim(queue, oldest_slot(queue));
}

void kl_gpu_queue_wait_for_earlier(kl_gpu_queue *queue) {
    for (int i = 0; i < KL_GPU_SLOTS - 1; i++)
        reclaim(queue, &queue->slots[(queue->next_slot + i) % KL_GPU_SLOTS]);
}
