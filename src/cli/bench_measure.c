/* The engine mixes prefill with decode, so one pass would charge each for some of the other. The
 * prompts therefore run twice: first for one token each, which is prefill alone, and then again,
 * mostly from the prefix cache, timing only the steps in which every request decodes. */
#include "cli/bench_measure.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cli/report.h"
#include "terminal/progress.h"

typedef struct trial {
    const session *opened;
    bench_shape shape;
    bench_sampling sampling;
    int32_t *prompts;        /* [concurrency][input_length] */
    keel_request **requests; /* [concurrency] */
    _Atomic double all_in;   /* when the last request got its first token; 0 until then */
} trial;

static void release_all(trial *run) {
    for (int32_t i = 0; i < run->shape.concurrency; i++) {
        keel_request_release(run->requests[i]);
        run->requests[i] = NULL;
    }
}

/* Runs on the engine's thread, so that a late reader cannot make decode look shorter. */
static void note_first_token(void *argument) {
    trial *run = argument;
    double unset = 0;
    atomic_compare_exchange_strong(&run->all_in, &unset, seconds_now());
}

/* The last request gets in last, so the others may run on for as long as it needs. Each prompt has
 * a salt of its own, so that not even the same first tokens would let two share a page. */
static int submit_all(trial *run, int32_t max_tokens, uint64_t salt) {
    keel_request_options options;
    keel_request_defaults(run->opened->model, &options, sizeof options);
    char salt_text[32];
    options.cache_salt = salt_text;
    options.prompt_count = (size_t)run->shape.input_length;
    options.temperature = run->sampling.temperature;
    options.top_p = run->sampling.top_p;
    options.top_k = 0;
    options.min_p = 0;
    options.logprobs = run->sampling.top_logprobs > 0;
    options.top_logprobs = run->sampling.top_logprobs;
    options.repetition_penalty = 1;
    options.presence_penalty = options.frequency_penalty = 0;
    options.ignore_eos = true;
    options.notify_argument = run;
    run->all_in = 0;
    for (int32_t i = 0; i < run->shape.concurrency; i++) {
        bool last = i + 1 == run->shape.concurrency, runs_on = max_tokens > 1 && !last;
        options.notify = last ? note_first_token : NULL;
        snprintf(salt_text, sizeof salt_text, "%llx-%d", (unsigned long long)salt, i);
        options.prompt = run->prompts + (size_t)i * options.prompt_count;
        options.max_tokens = runs_on ? run->opened->runtime->max_model_len : max_tokens;
        keel_error error;
        if (keel_engine_submit(run->opened->engine, &options, &run->requests[i], &error)) {
            return report_error(&error);
        }
    }
    return EXIT_OK;
}

static int wait_for_token(keel_request *request) {
    const keel_event *event = keel_request_wait(request);
    if (event && event->kind == KEEL_EVENT_TOKEN) return EXIT_OK;
    report("%s", event && event->error ? event->error->message : "a request ended early");
    return EXIT_FAILED;
}

static int measure_prefill(trial *run, uint64_t salt, double *figures) {
    const int32_t count = run->shape.concurrency;
    double started = seconds_now();
    int status = submit_all(run, 1, salt);
    for (int32_t i = 0; i < count && status == EXIT_OK; i++) {
        status = wait_for_token(run->requests[i]);
        if (i == count / 2) figures[FIRST_TOKEN_LATENCY] = 1e3 * (seconds_now() - started);
    }
    figures[PREFILL_RATE] = (double)count * run->shape.input_length / (seconds_now() - started);
    release_all(run);
    return status;
}

/* The share of the routed experts that some request of a step uses, if each chooses at random. */
static double share_of_experts(const keel_model_info *info, int32_t concurrency) {
    return 1 - pow(1 - (double)info->experts_per_token / info->experts, concurrency);
}

/* A step reads all the weights, but of an embedding that is not also the head only a few rows, and
 * only the experts that it uses. */
static double weight_bytes_per_step(const keel_model *model, int32_t concurrency) {
    const keel_model_info *info = keel_model_get_info(model);
    double bytes = (double)info->weight_bytes;
    bool has_embedding = !info->tied_head;
    for (size_t i = 0; i < info->tensor_count; i++) {
        const keel_tensor_info *tensor = keel_model_get_tensor(model, i);
        if (strstr(tensor->name, ".experts.") || strstr(tensor->name, "_exps.")) {
            bytes -= (double)tensor->bytes * (1 - share_of_experts(info, concurrency));
        } else if (has_embedding && tensor->rows == info->vocabulary_size &&
                   tensor->columns == info->hidden_size) {
            bytes -= (double)tensor->bytes;
            has_embedding = false;
        }
    }
    return bytes;
}

/* The mean over the steps of decode. A recurrent state is read and written. */
static double bytes_per_step(const keel_model *model, bench_shape shape) {
    const keel_model_info *info = keel_model_get_info(model);
    double kv_bytes =
        (shape.input_length + shape.output_length / 2.0) * (double)info->kv_bytes_per_token;
    return weight_bytes_per_step(model, shape.concurrency) +
           shape.concurrency * (kv_bytes + 2 * (double)info->state_bytes_per_sequence);
}

static uint64_t count_preemptions(keel_engine *engine) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(engine, &stats);
    return stats.preemptions;
}

static void warn_of_early_end(const session *opened) {
    int32_t longest = keel_model_get_info(opened->model)->context_length;
    report(
        "warning: a request that got in early ran out of context, which may overstate decode; %s",
        opened->runtime->max_model_len < longest ? "raise --max-model-len"
                                                 : "the model has no longer context");
}

/* Checks that the other requests were still running when the last one ended. */
static int check_all_ran(trial *run, uint64_t earlier_preemptions) {
    if (count_preemptions(run->opened->engine) != earlier_preemptions) {
        report("the KV pool ran out; raise --num-blocks or lower --concurrency");
        return EXIT_BAD_INPUT;
    }
    for (int32_t i = 0; i + 1 < run->shape.concurrency; i++) {
        for (const keel_event *event; (event = keel_request_poll(run->requests[i]));) {
            if (event->kind != KEEL_EVENT_FINISH) continue;
            if (event->error) return report_error(event->error);
            warn_of_early_end(run->opened);
            return EXIT_OK;
        }
    }
    return EXIT_OK;
}

/* Once all are in, each step gives every request one token, so the last one's tokens count steps.
 */
static int measure_decode(trial *run, uint64_t salt, double *figures) {
    const bench_shape shape = run->shape;
    const int32_t steps = shape.output_length - 1;
    uint64_t preemptions = count_preemptions(run->opened->engine);
    int status = submit_all(run, shape.output_length, salt);
    keel_request *last = run->requests[shape.concurrency - 1];
    if (status == EXIT_OK) status = wait_for_token(last);
    note_first_token(run); /* a reader that is quick enough gets no notification */
    for (int32_t i = 0; i < steps && status == EXIT_OK; i++) status = wait_for_token(last);
    double step_rate = steps / (seconds_now() - run->all_in);
    if (status == EXIT_OK) status = check_all_ran(run, preemptions);
    release_all(run);

    figures[DECODE_RATE] = step_rate * shape.concurrency;
    figures[DECODE_BANDWIDTH] = step_rate * bytes_per_step(run->opened->model, shape) / 1e9;
    return status;
}

int bench_measure(const session *opened, bench_shape shape, bench_sampling sampling,
                  uint64_t *random, double figures[FIGURE_COUNT]) {
    const size_t token_count = (size_t)shape.concurrency * (size_t)shape.input_length;
    trial run = {
        .opened = opened,
        .shape = shape,
        .sampling = sampling,
        .prompts = calloc(token_count, sizeof(int32_t)),
        .requests = calloc((size_t)shape.concurrency, sizeof(keel_request *)),
    };
    for (int i = 0; i < FIGURE_COUNT; i++) figures[i] = NAN;
    int status = EXIT_FAILED;
    if (run.prompts && run.requests) {
        int32_t vocabulary = keel_model_get_info(opened->model)->vocabulary_size;
        for (size_t i = 0; i < token_count; i++) run.prompts[i] = random_below(random, vocabulary);
        status = measure_prefill(&run, *random, figures);
        if (status == EXIT_OK && shape.output_length > 1) {
            status = measure_decode(&run, *random, figures);
        }
    } else {
        report("out of memory");
    }
    free(run.prompts);
    free(run.requests);
    return status;
}

void bench_find_shares(const keel_limits *limits, bench_shape shape, double figures[FIGURE_COUNT]) {
    double least_seconds = limits->seconds_per_token +
                           limits->seconds_per_key * (shape.input_length + 1) / 2 +
                           limits->seconds_per_logits_row / shape.input_length;
    figures[PREFILL_SHARE] = 100 * figures[PREFILL_RATE] * least_seconds;
    figures[DECODE_SHARE] = 100 * figures[DECODE_BANDWIDTH] * 1e9 / limits->bytes_per_second;
}
