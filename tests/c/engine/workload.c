#include "workload.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { STEM_COUNT = 2 };

typedef struct maker {
    workload *work;
    keel_engine *solo_engine;
    int32_t vocabulary;
    uint64_t random;
    int32_t stems[STEM_COUNT][LONGEST_SEQUENCE]; /* prompts that start alike come from these */
} maker;

static int32_t between(maker *make, int32_t least, int32_t most) {
    return test_random_between(&make->random, least, most);
}

static bool one_in(maker *make, int32_t odds) {
    return between(make, 1, odds) == 1;
}

static float hundredths(maker *make, int32_t least, int32_t most) {
    return (float)between(make, least, most) / 100;
}

static int32_t any_token(maker *make) {
    return between(make, 0, make->vocabulary - 1);
}

/* A greedy request with a prompt of its own. */
static job *add_job(maker *make, int32_t prompt_count, int32_t max_tokens) {
    assert_in_range(make->work->job_count, 0, MOST_JOBS - 1);
    assert_in_range(prompt_count + max_tokens, 1, LONGEST_SEQUENCE);
    job *added = &make->work->jobs[make->work->job_count++];
    fill_tokens(added->prompt, prompt_count, make->vocabulary, test_random(&make->random));
    added->options =
        greedy_request(make->solo_engine->setting.model, added->prompt, prompt_count, max_tokens);
    added->options.ignore_eos = true;
    return added;
}

static void run_alone(maker *make, job *alone) {
    alone->solo = run(make->solo_engine, &alone->options);
}

static void vary_sampling(maker *make, job *varied) {
    keel_request_options *options = &varied->options;
    options->seed = test_random(&make->random);
    if (!one_in(make, 3)) options->temperature = hundredths(make, 30, 150);
    if (one_in(make, 3)) options->top_k = between(make, 1, 50);
    if (one_in(make, 3)) options->top_p = hundredths(make, 50, 99);
    if (one_in(make, 4)) options->min_p = hundredths(make, 1, 20);
    if (one_in(make, 3)) options->repetition_penalty = hundredths(make, 80, 180);
    if (one_in(make, 4)) options->presence_penalty = hundredths(make, -200, 200);
    if (one_in(make, 4)) options->frequency_penalty = hundredths(make, -200, 200);
    if (one_in(make, 4)) {
        varied->bias[0] = (keel_logit_bias){varied->prompt[0], hundredths(make, -500, 500)};
        varied->bias[1] = (keel_logit_bias){(varied->prompt[0] + 1) % make->vocabulary, 3};
        options->logit_bias = varied->bias;
        options->logit_bias_count = KL_COUNT(varied->bias);
    }
}

/* Most ask for everything; the rest take the paths on which less comes back from the device. */
static void vary_output(maker *make, job *varied) {
    keel_request_options *options = &varied->options;
    options->logits = !one_in(make, 5);
    options->logits_hash = one_in(make, 4);
    options->logprobs = !one_in(make, 5);
    if (options->logprobs && one_in(make, 2)) {
        options->top_logprobs = between(make, 1, KEEL_MAX_TOP_LOGPROBS);
    }
}

/* Starts the prompt like others, then perhaps changes its last token or one in the middle. */
static void take_stem(maker *make, job *taker) {
    const int32_t count = (int32_t)taker->options.prompt_count;
    memcpy(taker->prompt, make->stems[between(make, 0, STEM_COUNT - 1)],
           (size_t)count * sizeof *taker->prompt);
    if (one_in(make, 4)) taker->prompt[count - 1] = any_token(make);
    if (one_in(make, 4)) taker->prompt[count / 2] = any_token(make);
}

static void add_quartet_and_crowd(maker *make, int32_t crowd) {
    static const int32_t lengths[QUARTET] = {6, 5, 6, 7};
    for (int32_t i = 0; i < QUARTET; i++) run_alone(make, add_job(make, lengths[i], 6));
    for (int32_t i = 0; i < crowd; i++) {
        const int32_t prompt_count = between(make, 1, 24);
        job *member = add_job(make, prompt_count, between(make, 6, LONGEST_IN_CROWD - 24));
        vary_sampling(make, member);
        vary_output(make, member);
        run_alone(make, member);
    }
}

/* Any feature may turn up in these. */
static void add_mixed_job(maker *make, int32_t prompt_count) {
    job *mixed = add_job(make, prompt_count, between(make, 3, 8));
    keel_request_options *options = &mixed->options;
    take_stem(make, mixed);
    vary_sampling(make, mixed);
    vary_output(make, mixed);
    if (prompt_count < 100 && one_in(make, 3)) options->n = between(make, 2, 3);
    if (one_in(make, 6)) options->cache_salt = one_in(make, 2) ? "a" : "b";
    options->prompt_logprobs = one_in(make, 3);
    if (options->prompt_logprobs && one_in(make, 4)) options->max_tokens = 0;
    options->marks = mixed->marks;
    options->mark_count = (size_t)between(make, 0, KL_COUNT(mixed->marks));
    for (size_t i = 0; i < options->mark_count; i++)
        mixed->marks[i] = between(make, 0, prompt_count);
    if (options->logit_bias) {
        mixed->stop_token = mixed->bias[1].token;
        options->stop_token_ids = &mixed->stop_token;
        options->stop_token_count = 1;
    }
    run_alone(make, mixed);
}

/* Choices that grow side by side until they outgrow the smallest pool. */
static void add_rollouts(maker *make) {
    job *rollouts = add_job(make, 34, 94);
    vary_sampling(make, rollouts);
    rollouts->options.temperature = 1;
    rollouts->options.top_k = 0;
    rollouts->options.top_p = 1;
    rollouts->options.min_p = 0;
    rollouts->options.repetition_penalty = 1; /* so that steps are planned ahead */
    rollouts->options.presence_penalty = rollouts->options.frequency_penalty = 0;
    rollouts->options.n = 3;
    rollouts->options.prompt_logprobs = true;
    rollouts->never_cancelled = true;
    run_alone(make, rollouts);
}

/* A job whose prompt is the whole first choice of an earlier one. */
static job *add_sequel(maker *make, const job *earlier, int32_t max_tokens) {
    const token_stream *output = &earlier->solo.choices[0];
    const int32_t prompt_count = earlier->solo.prompt_count;
    job *sequel = add_job(make, prompt_count + output->count, max_tokens);
    memcpy(sequel->prompt, earlier->prompt, (size_t)prompt_count * sizeof *sequel->prompt);
    for (int32_t i = 0; i < output->count; i++) {
        sequel->prompt[prompt_count + i] = output->tokens[i].token;
    }
    return sequel;
}

/* Generates across position 256, scores the result in prefill, and carries on from it. */
static void add_long_conversation(maker *make, int32_t prompt_count) {
    job *first = add_job(make, prompt_count, 5);
    take_stem(make, first);
    vary_sampling(make, first);
    run_alone(make, first);

    job *scoring = add_sequel(make, first, 0);
    scoring->options.prompt_logprobs = true;
    run_alone(make, scoring);
    make->work->scoring = scoring;
    const token_stream *output = &first->solo.choices[0];
    for (int32_t i = 0; i < output->count; i++) {
        const token_record *scored = &scoring->solo.prompt.tokens[prompt_count - 1 + i];
        expect_same_record(scored, &output->tokens[i], make->vocabulary);
    }

    job *next_turn = add_sequel(make, first, 4);
    next_turn->never_cancelled = true;
    run_alone(make, next_turn);
}

workload *make_workload(keel_engine *solo_engine, int32_t crowd, int32_t page_size, int32_t round,
                        uint64_t seed) {
    maker make = {.work = test_allocate(1, sizeof *make.work),
                  .solo_engine = solo_engine,
                  .vocabulary = solo_engine->setting.vocabulary,
                  .random = seed};
    for (int32_t i = 0; i < STEM_COUNT; i++) {
        fill_tokens(make.stems[i], LONGEST_SEQUENCE, make.vocabulary, test_random(&make.random));
    }
    add_quartet_and_crowd(&make, crowd);
    for (int32_t offset = -1; offset <= 1; offset++) {
        if (page_size + offset > 0) add_mixed_job(&make, page_size + offset);
        add_mixed_job(&make, 16 + offset);
    }
    for (int32_t edge = 32; edge <= 128; edge *= 2) add_mixed_job(&make, edge - 1 + round++ % 3);
    add_long_conversation(&make, 255 + round % 3);
    add_mixed_job(&make, between(&make, 1, 100));
    add_rollouts(&make);
    return make.work;
}

void free_workload(workload *work) {
    for (int32_t i = 0; i < work->job_count; i++) free_transcript(&work->jobs[i].solo);
    free(work);
}
