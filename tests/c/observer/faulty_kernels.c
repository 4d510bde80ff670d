/* Linked into a copy of the program, keel_faulty, so that the tests of keel gate have a device that
 * is really wrong. KEEL_FAULT says how the tuned kernels misbehave; the reference stays sound. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/isa.h"

enum { MOST_PAGES = 64, USUAL_PAGE_SIZE = 16, LATE_POSITION = 14 };

static const kl_cpu_kernels *sound;
static kl_cpu_kernels faulty;
static kl_cpu_isa faulty_isa;

/* Off by far less than would change a token. */
static void imprecise_swiglu(float *out, const float *gate, const float *up, int32_t count) {
    sound->swiglu(out, gate, up, count);
    for (int32_t i = 0; i < count; i++) out[i] *= 1.00001F;
}

static void nan_swiglu(float *out, const float *gate, const float *up, int32_t count) {
    sound->swiglu(out, gate, up, count);
    out[0] = NAN;
}

/* The next op overwrites its output, unless the two are unfused. */
static void wrong_head_norm(float *head, const kl_op *op, int32_t head_size) {
    sound->head_norm(head, op, head_size);
    head[0] = 0;
}

/* Reads the first page for every position, but only if pages are small. */
static void attend_to_wrong_page(kl_weighted_sum *parts, const kl_query *queries,
                                 int32_t query_count, const kl_head_cache *cache, int32_t start,
                                 const kl_attention_shape *shape) {
    int32_t pages[MOST_PAGES];
    for (size_t i = 0; i < MOST_PAGES; i++) pages[i] = cache->pages[0];
    kl_head_cache wrong = *cache;
    if (cache->page_size < USUAL_PAGE_SIZE) wrong.pages = pages;
    sound->profiles[KL_PORTABLE].attend_split(parts, queries, query_count, &wrong, start, shape);
}

/* Leaves the first positions of every case sound. */
static void attend_imprecisely_late(kl_weighted_sum *parts, const kl_query *queries,
                                    int32_t query_count, const kl_head_cache *cache, int32_t start,
                                    const kl_attention_shape *shape) {
    for (int32_t i = 0; i < query_count; i++) {
        kl_query query = queries[i];
        if (query.length > LATE_POSITION) query.values[0] += 0.001F;
        sound->profiles[KL_PORTABLE].attend_split(&parts[i], &query, 1, cache, start, shape);
    }
}

static void wrong_sample(kl_sample *sample, const float *logits, void *scratch, int32_t vocabulary,
                         const kl_sampling *how, const kl_logit_edit *edits, const uint32_t *mask) {
    sound->sample(sample, logits, scratch, vocabulary, how, edits, mask);
    if (how->token == KL_DRAW_TOKEN) sample->token = (sample->token + 1) % vocabulary;
}

static bool is_planted(const char *fault) {
    const char *chosen = getenv("KEEL_FAULT");
    return chosen && strcmp(chosen, fault) == 0;
}

__typeof__(kl_cpu_isa_choose) __real_kl_cpu_isa_choose, __wrap_kl_cpu_isa_choose;

keel_status __wrap_kl_cpu_isa_choose(const char *name, const kl_cpu_isa **isa, keel_error *error) {
    const keel_status status = __real_kl_cpu_isa_choose(name, isa, error);
    if (status != KEEL_OK || !(*isa)->kernels) return status;
    sound = (*isa)->kernels;
    faulty = *sound;
    if (is_planted("imprecise")) faulty.swiglu = imprecise_swiglu;
    if (is_planted("nan")) faulty.swiglu = nan_swiglu;
    if (is_planted("head_norm")) faulty.head_norm = wrong_head_norm;
    if (is_planted("page")) faulty.profiles[KL_PORTABLE].attend_split = attend_to_wrong_page;
    if (is_planted("late")) faulty.profiles[KL_PORTABLE].attend_split = attend_imprecisely_late;
    if (is_planted("sample")) faulty.sample = wrong_sample;
    faulty_isa = **isa;
    faulty_isa.kernels = &faulty;
    *isa = &faulty_isa;
    return KEEL_OK;
}
