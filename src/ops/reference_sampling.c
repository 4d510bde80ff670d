/* The definition of sampling. Every filter is a threshold on kl_token_rank, and every sum is of
 * integers, so an implementation may visit the tokens in any order. */
#include "ops/elementary.h"
#include "ops/reference.h"

/* The tokens that are still candidates. */
typedef struct candidates {
    const float *logits;
    int32_t vocabulary;
    float top, scale;
    uint64_t least_rank, least_mass;
} candidates;

/* The highest rank below `ceiling`. */
static uint64_t best_rank(const float *logits, int32_t vocabulary, uint64_t ceiling) {
    uint64_t best = 0;
    for (int32_t token = 0; token < vocabulary; token++) {
        const uint64_t rank = kl_token_rank(logits[token], token);
        if (rank < ceiling && rank > best) best = rank;
    }
    return best;
}

static uint64_t mass_of(const candidates *set, int32_t token) {
    if (kl_token_rank(set->logits[token], token) < set->least_rank) return 0;
    const uint64_t mass = kl_token_mass(set->logits[token], set->top, set->scale);
    return mass >= set->least_mass ? mass : 0;
}

static uint64_t total_mass(const candidates *set) {
    uint64_t total = 0;
    for (int32_t token = 0; token < set->vocabulary; token++) total += mass_of(set, token);
    return total;
}

static uint64_t token_count(const candidates *set) {
    uint64_t count = 0;
    for (int32_t token = 0; token < set->vocabulary; token++) {
        count += kl_token_rank(set->logits[token], token) >= set->least_rank;
    }
    return count;
}

/* Keeps the fewest best candidates whose `measure` reaches `needed`, which is at least 1. */
static void keep_best(candidates *set, uint64_t (*measure)(const candidates *), uint64_t needed) {
    candidates trial = *set;
    uint64_t threshold = 0;
    for (uint64_t bit = (uint64_t)1 << 63; bit; bit >>= 1) {
        trial.least_rank = threshold | bit;
        if (trial.least_rank <= set->least_rank || measure(&trial) >= needed) threshold |= bit;
    }
    set->least_rank = threshold;
}

static int32_t draw(const float *logits, int32_t vocabulary, const kl_sampling *how) {
    const uint64_t best = best_rank(logits, vocabulary, UINT64_MAX);
    if (how->scale == 0) return kl_rank_token(best);
    candidates set = {logits, vocabulary, kl_rank_logit(best), how->scale, 0, how->min_mass};
    if (how->top_k) keep_best(&set, token_count, (uint64_t)how->top_k);
    if (how->top_p != UINT64_MAX) {
        const uint64_t needed = kl_share_of(total_mass(&set), how->top_p);
        keep_best(&set, total_mass, needed ? needed : 1);
    }
    const uint64_t target = kl_share_of(total_mass(&set), how->random);
    int32_t token = 0;
    for (uint64_t passed = mass_of(&set, 0); passed <= target; passed += mass_of(&set, token))
        token++;
    return token;
}

void kl_reference_sample(kl_sample *sample, const float *logits, float *scratch, int32_t vocabulary,
                         const kl_sampling *how, const kl_logit_edit *edits, const uint32_t *mask) {
    *sample = (kl_sample){.token = how->token};
    for (int32_t token = 0; token < vocabulary; token++) {
        if (!isfinite(logits[token])) return;
    }
    sample->finite = 1;
    sample->top_logit = kl_rank_logit(best_rank(logits, vocabulary, UINT64_MAX));
    if (how->wants_logprobs) {
        const candidates all = {logits, vocabulary, sample->top_logit, KL_LOG2_E, 0, 0};
        sample->total_mass = total_mass(&all);
        for (int32_t i = 0; i < how->top_count; i++) {
            sample->top[i] = best_rank(logits, vocabulary, i ? sample->top[i - 1] : UINT64_MAX);
        }
    }
    if (how->token == KL_DRAW_TOKEN) {
        memcpy(scratch, logits, (size_t)vocabulary * sizeof *logits);
        for (int32_t i = 0; i < how->edit_count; i++) {
            scratch[edits[i].token] = kl_edited_logit(logits[edits[i].token], &edits[i], how);
        }
        for (int32_t token = 0; mask && token < vocabulary; token++) {
            if (!kl_mask_has(mask, token)) scratch[token] = -INFINITY;
        }
        sample->token = draw(scratch, vocabulary, how);
    }
    sample->logit = logits[sample->token] + 0.0F;
}

float kl_logprob(float logit, const kl_sample *sample) {
    const double log_total = kl_log((double)sample->total_mass / KL_MASS_ONE);
    return (float)fmax((double)logit - sample->top_logit - log_total, -0x1.fffffep127);
}

/* The output function of SplitMix64, a bijection. */
static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

uint64_t kl_random_draw(uint64_t seed, int32_t choice, int32_t position) {
    return mix(mix(mix(seed) ^ (uint64_t)choice) ^ (uint64_t)position);
}

float kl_temperature_scale(float temperature) {
    const float scale = temperature > 0 ? KL_LOG2_E / temperature : 0;
    return isfinite(scale) ? scale : 0;
}

uint64_t kl_top_p_fraction(float top_p) {
    return top_p < 1 ? (uint64_t)(top_p * 0x1p64F) : UINT64_MAX;
}

uint64_t kl_min_p_mass(float min_p) {
    return (uint64_t)(min_p * KL_MASS_ONE);
}
