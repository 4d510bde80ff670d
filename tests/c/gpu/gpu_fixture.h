/* A model on a backend, driven a step at a time, for tests that hold a GPU to the CPU. */
#ifndef KEEL_TESTS_GPU_FIXTURE_H
#define KEEL_TESTS_GPU_FIXTURE_H

#include "backends/backend.h"
#include "support/testing.h"
#include "support/tiny_model.h"

enum { FIXTURE_SEQUENCES = 256, FIXTURE_PAGE = 16 };

typedef struct fixture_model {
    kl_path folder;
    keel_model *model;
    int32_t vocabulary, context;
} fixture_model;

/* Begins the initializer of a tiny_model. */
#define FIXTURE_SHAPE(name, type, layer_count, hidden_size, feed_forward_size, head_count,         \
                      kv_head_count, size_of_head, token_count)                                    \
    .family = (name), .dtype = (type), .layers = (layer_count), .hidden = (hidden_size),           \
    .feed_forward = (feed_forward_size), .heads = (head_count), .kv_heads = (kv_head_count),       \
    .head_size = (size_of_head), .vocabulary = (token_count), .context = 1400
#define FIXTURE_RECURRENT(interval, rotary, keys, values, size_of_key, size_of_value, tap_count)   \
    .attention_interval = (interval), .rotary_width = (rotary), .key_heads = (keys),               \
    .value_heads = (values), .key_size = (size_of_key), .value_size = (size_of_value),             \
    .taps = (tap_count)
#define FIXTURE_EXPERTS(count, used, size, shared_size)                                            \
    .experts = (count), .used_experts = (used), .expert_size = (size),                             \
    .shared_expert_size = (shared_size), .expert_interval = 1

fixture_model fixture_model_open(const tiny_model *shape);
void fixture_model_close(fixture_model *model);

typedef struct runner_options {
    bool on_gpu, eager;
    kl_numerics numerics;
    int32_t multiprocessors; /* if set, tiles are chosen as for a GPU of that size */
    int32_t pages;
} runner_options;

/* Hands out pages in a scattered order, each full of NaN. Each sequence has two state slots, and
 * its state moves to the other one or stays, by turns. */
typedef struct runner {
    const fixture_model *model;
    kl_backend *backend;
    int32_t lengths[FIXTURE_SEQUENCES], *page_tables[FIXTURE_SEQUENCES];
    int32_t page_counts[FIXTURE_SEQUENCES], pages_used;
    int32_t state_sides[FIXTURE_SEQUENCES], steps;
    bool rewinds; /* a step leaves the sequences as they were before it */
    int32_t planted_position, planted_token; /* if the position is positive, in every sequence */
} runner;

runner runner_create(const fixture_model *model, runner_options options);
void runner_destroy(runner *self);

/* Extends sequence i by counts[i] tokens, which depend only on the sequence and the position. */
void runner_step(runner *self, const int32_t *counts, int32_t sequences, const kl_readout *readouts,
                 int32_t readout_count);

/* As runner_step, giving the logits of rows 0, `every`, 2 * `every` and so on. Free them. */
float *runner_logits(runner *self, const int32_t *counts, int32_t sequences, int32_t every,
                     size_t *count);

/* Reads the profile that a test program is run for. Ends the program as skipped if it cannot run.
 */
kl_numerics profile_from_arguments(int count, char **arguments);

/* Names each kernel that a GPU runner looked up and none launched, and gives their number. */
int report_unlaunched_kernels(void);

#endif
