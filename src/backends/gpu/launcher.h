/* Turns a program's tasks into kernel launches for one step. */
#ifndef KEEL_GPU_LAUNCHER_H
#define KEEL_GPU_LAUNCHER_H

#include "backends/gpu/hopper_matmul.h"
#include "backends/gpu/portable_matmul.h"
#include "backends/gpu/program.h"
#include "ops/step.h"

enum { KL_GPU_MAX_KERNELS = 128, KL_GPU_NAME_BYTES = 64 };

struct kl_gpu_launcher {
    kl_gpu *gpu;
    const kl_gpu_program *program;
    kl_kernel_set set;

    /* The owner fills these in before the first launch. */
    uint16_t *cache;
    size_t layer_values; /* of the cache */
    float *states;
    int32_t page_size, vocabulary;
    uint16_t *narrow_queries;
    float *partials;
    kl_sample *samples;

    /* If set, this is called after each task's launches, whose kernels `launched` then names. */
    void (*after_task)(void *argument, const kl_gpu_task *task, int32_t rows);
    void *after_task_argument;
    char launched[3 * KL_GPU_NAME_BYTES];

    bool heads_are_prepared; /* by the matmul just launched */

    kl_gpu_kernel *tasks[KL_TASK_KIND_COUNT]; /* for those that are one kernel, or end with one */
    kl_gpu_kernel *embed, *finish_norm, *route, *sample;
    kl_gpu_kernel *prepare_heads, *portable_attention, *merge_attention, *decode_attention,
        *prefill_attention;
    kl_portable_kernels portable;
    kl_hopper_kernels hopper;

    struct {
        kl_gpu_kernel *kernel;
        char name[KL_GPU_NAME_BYTES];
    } found[KL_GPU_MAX_KERNELS];
    int32_t found_count;
};

/* Finds the kernels that the program needs. */
void kl_gpu_launcher_init(kl_gpu_launcher *launcher, kl_gpu *gpu, const kl_gpu_program *program,
                          kl_kernel_set set);

/* Everything up to the head, for the step's rows. */
void kl_gpu_launch_layers(kl_gpu_launcher *launcher, const kl_gpu_step *step);

/* The head and the sampler, for the step's readouts. */
void kl_gpu_launch_readouts(kl_gpu_launcher *launcher, const kl_gpu_step *step);

/* Queues the copies of the logits and hidden rows that those readouts want. */
void kl_gpu_download_readouts(const kl_gpu_launcher *launcher, const kl_step *step);

/* Blocks that share one row's query heads. */
static inline int32_t kl_gpu_head_blocks(int32_t heads, int32_t kv_heads) {
    return kv_heads * KL_CEIL_DIV(heads / kv_heads, KL_GPU_BLOCK_HEADS);
}

/* ---- For the files that launch one kind of task ---- */

/* The kernel whose name is the two parts joined. Asking again costs little. */
kl_gpu_kernel *kl_gpu_find(kl_gpu_launcher *launcher, const char *module, const char *name,
                           const char *suffix);

/* The same in the launcher's set of tensor-core kernels, whose name goes before both. */
kl_gpu_kernel *kl_gpu_find_in_set(kl_gpu_launcher *launcher, const char *file, const char *name,
                                  const char *suffix);

/* A launch of a kernel that waits for the one before it. */
static inline kl_gpu_launch kl_gpu_grid(kl_gpu_kernel *kernel, int32_t x, int32_t y,
                                        int32_t threads) {
    return (kl_gpu_launch){
        .kernel = kernel, .grid_x = x, .grid_y = y, .threads = threads, .waits_for_previous = true};
}

void kl_gpu_run(kl_gpu_launcher *launcher, kl_gpu_launch how, const void *arguments);

/* For a kernel of the launcher's set. */
void kl_gpu_run_in_set(kl_gpu_launcher *launcher, kl_gpu_launch how, const void *arguments);

/* Launches an embedding kernel, which is a step's first. */
void kl_gpu_run_embed(kl_gpu_launcher *launcher, kl_gpu_kernel *kernel,
                      const kl_embed_arguments *embed);

/* For a matmul kernel that takes inverse_rms: fills that in if the norm is unfinished. */
void kl_gpu_finish_norm(kl_gpu_launcher *launcher, kl_matmul_arguments *matmul);

void kl_gpu_find_attention(kl_gpu_launcher *launcher);
kl_attention_arguments kl_gpu_attention_for(const kl_gpu_launcher *launcher,
                                            const kl_gpu_task *task, const kl_gpu_step *step);
void kl_gpu_launch_attention(kl_gpu_launcher *launcher, const kl_gpu_task *task,
                             const kl_gpu_step *step);

#endif
