/* The definition of every op, one row at a time, in plain scalar C. A tuned kernel is right when it
 * gives these bits (any NaN standing for any other). None of these functions allocates. */
#ifndef KEEL_OPS_REFERENCE_H
#define KEEL_OPS_REFERENCE_H

#include "ops/plan.h"
#include "ops/sampling.h"

/* Widens `count` values of a row from `column` on. This is exact, and is also the EMBED op. */
void kl_reference_widen(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                        int32_t count);

/* Adds the upper half of `count` sums, a power of two, to the lower half until one is left. */
float kl_reference_fold(float *lanes, int32_t count);

float kl_reference_sum_of_squares(const float *values, int32_t count);

/* The floats that a staged input takes: its values, and after them any steps. */
static inline size_t kl_staged_length(int32_t columns) {
    return (size_t)columns + (size_t)columns / KL_INPUT_BLOCK;
}

/* The first half of a MATMUL: writes the vector that the weights multiply, and returns the factor
 * that a normed op applies to the products. A slot of an EXPERT_MATMUL is the MATMUL whose `weight`
 * is that slot's expert. */
float kl_reference_matmul_input(float *staged, const kl_op *op, const float *in,
                                kl_numerics numerics);

/* The second half, for out[first] to out[first + count - 1]. */
void kl_reference_matmul(float *out, const kl_op *op, const float *staged, float inverse_rms,
                         int32_t first, int32_t count, kl_numerics numerics);

/* These two change one head in place. */
void kl_reference_head_norm(float *head, const kl_op *op, int32_t head_size);
void kl_reference_rotate(float *head, const kl_rotary *rotary, int32_t position);

void kl_reference_swiglu(float *out, const float *gate, const float *up, int32_t count);

void kl_reference_split_gate(float *queries, float *gates, const float *in,
                             const kl_attention_shape *shape);
void kl_reference_gate(float *out, const float *in, const float *gate, int32_t count);

/* One row of a CONVOLVE. `history` is [taps - 1][channels], oldest first, and moves on by a row. */
void kl_reference_convolve(float *out, float *history, const float *in, const kl_op *op,
                           const kl_recurrent_shape *shape);

/* One row of a DELTA_RULE for one value head, whose `out`, `state` ([key_size][value_size]), decay
 * step `a` and write strength `b` these are. `mixed` is the whole row of inputs[0]. */
void kl_reference_delta_rule(float *out, float *state, const float *mixed, float a, float b,
                             int32_t head, const kl_op *op, const kl_recurrent_shape *shape);

/* If a logit is not finite, the first experts are used and their weights are NaN. */
void kl_reference_route(float *routes, const float *logits, const kl_expert_shape *shape);

/* `shared` and `shared_gate` count only if the shape has a shared expert. */
void kl_reference_combine(float *out, const float *results, const float *routes,
                          const float *shared, float shared_gate, int32_t width,
                          const kl_expert_shape *shape);

/* How the cache stores a key or value: F16 in `portable`, BF16 in `hopper`. */
uint16_t kl_reference_to_cache(float value, kl_numerics numerics);

/* One KV head's keys and values for one sequence. The key at position p starts at
 * keys[pages[p / page_size] * page_stride + p % page_size * head_size], and likewise its value. */
typedef struct kl_head_cache {
    const uint16_t *keys, *values;
    const int32_t *pages;
    int32_t page_size;
    size_t page_stride;
} kl_head_cache;

/* One query head's attention to the first `length` positions. */
void kl_reference_attend(float *out, const float *query, const kl_head_cache *cache, int32_t length,
                         const kl_attention_shape *shape, kl_numerics numerics);

/* `scratch` has room for a row of logits. Fields that were not asked for come out zero. */
void kl_reference_sample(kl_sample *sample, const float *logits, float *scratch, int32_t vocabulary,
                         const kl_sampling *how, const kl_logit_edit *edits, const uint32_t *mask);

/* The natural logarithm of the probability of a raw logit; `sample` must have its total_mass. */
float kl_logprob(float logit, const kl_sample *sample);

/* kl_sampling's `random` for the token at `position` of a request's choice. */
uint64_t kl_random_draw(uint64_t seed, int32_t choice, int32_t position);

/* kl_sampling's forms of the settings that users give. */
float kl_temperature_scale(float temperature);
uint64_t kl_top_p_fraction(float top_p);
uint64_t kl_min_p_mass(float min_p);

#endif
