#include "cli/session.h"

#include <stdlib.h>
#include <string.h>

#include "cli/report.h"
#include "hub/hub.h"
#include "openai/openai.h"

static const char *flag_seed(const char *text, void *value) {
    struct openai_default_seed *seed = value;
    seed->given = true;
    return openai_parse_seed(text, &seed->value) ? NULL : "a whole number from -2^63 to 2^64 - 1";
}

/* As in a request, -1 means the same as 0. */
static const char *flag_top_k(const char *text, void *value) {
    return flag_count(strcmp(text, "-1") == 0 ? "0" : text, value);
}

#define ENGINE(member) offsetof(keel_options, member)
#define SAMPLING(member) offsetof(openai_defaults, member)

const flag engine_flags[] = {
    {"device", "NAME", flag_text, ENGINE(device), "auto, cpu, cuda or rocm"},
    {"numerics", "NAME", flag_text, ENGINE(numerics), "auto, portable, hopper or ampere"},
    {"gpu-kernels", "NAME", flag_text, ENGINE(gpu_kernels), "auto, hopper or mma"},
    {"cpu-isa", "NAME", flag_text, ENGINE(cpu_isa),
     "auto, scalar, avx2, avx512, avx512-vnni or neon"},
    {"threads", "N", flag_positive, ENGINE(threads), "CPU threads (default: one for each core)"},
    {"max-model-len", "N", flag_tokens, ENGINE(max_model_len),
     "tokens in one sequence (default: the model's)"},
    {"max-num-seqs", "N", flag_positive, ENGINE(max_num_seqs), "sequences that run at once"},
    {"max-num-batched-tokens", "N", flag_tokens, ENGINE(max_num_batched_tokens),
     "tokens in one step"},
    {"block-size", "N", flag_positive, ENGINE(block_size), "tokens in one KV page"},
    {"num-blocks", "N", flag_positive, ENGINE(num_blocks), "KV pages in the pool"},
    {"num-state-slots", "N", flag_positive, ENGINE(num_state_slots),
     "recurrent states in the pool, snapshots included"},
    {"gpu-memory-utilization", "X", flag_fraction, ENGINE(gpu_memory_utilization),
     "share of the GPU's memory to use"},
    {"enable-prefix-caching", NULL, flag_off, ENGINE(disable_prefix_caching),
     "reuse the pages of earlier prompts (default)"},
    {"no-enable-prefix-caching", NULL, flag_on, ENGINE(disable_prefix_caching),
     "compute every prompt in full"},
    {"enforce-eager", NULL, flag_on, ENGINE(enforce_eager), "do not replay GPU graphs"},
    {"expand-weights", NULL, flag_on, ENGINE(expand_weights),
     "widen the weights to F32, as a check"},
    {0},
};

const flag sampling_flags[] = {
    {"max-tokens", "N", flag_count, SAMPLING(max_tokens), "the most tokens in a reply"},
    {"temperature", "X", flag_number, SAMPLING(temperature), "0 is greedy (default: the model's)"},
    {"top-p", "X", flag_fraction, SAMPLING(top_p), "1 is off (default: the model's)"},
    {"top-k", "N", flag_top_k, SAMPLING(top_k), "0 or -1 is off (default: the model's)"},
    {"seed", "N", flag_seed, SAMPLING(seed), "makes sampling repeat (default: a fresh one)"},
    {0},
};

int open_model(const char *name, keel_model **model) {
    char *path;
    keel_error error;
    if (hub_resolve(name, &path, &error) != KEEL_OK) return report_error(&error);
    keel_status status = keel_model_open(path, model, &error);
    free(path);
    return status == KEEL_OK ? EXIT_OK : report_error(&error);
}

int check_chat_template(keel_model *model) {
    const keel_chat_template *chat_template;
    keel_error error;
    bool damaged = keel_model_get_chat_template(model, &chat_template, &error) == KEEL_BAD_FILE;
    return damaged ? report_error(&error) : EXIT_OK;
}

int session_open_model(session *opened, const char *name) {
    *opened = (session){0};
    keel_error error;
    if (hub_resolve(name, &opened->path, &error) != KEEL_OK ||
        keel_model_open(opened->path, &opened->model, &error) != KEEL_OK) {
        session_close(opened);
        return report_error(&error);
    }
    const keel_model_info *info = keel_model_get_info(opened->model);
    report("%s: %s, context %d, rotary %s", name, info->architecture, info->context_length,
           info->rotary);
    for (size_t i = 0; i < info->warning_count; i++) report("warning: %s", info->warnings[i]);
    return EXIT_OK;
}

int session_open(session *opened, const char *name, const keel_options *options) {
    int status = session_open_model(opened, name);
    if (status != EXIT_OK) return status;
    keel_error error;
    if (keel_engine_create(opened->model, options, &opened->engine, &error) != KEEL_OK ||
        keel_model_get_tokenizer(opened->model, &opened->tokenizer, &error) != KEEL_OK) {
        session_close(opened);
        return report_error(&error);
    }
    opened->runtime = keel_engine_get_info(opened->engine);
    if (opened->runtime->notice) report("%s", opened->runtime->notice);
    return EXIT_OK;
}

void session_close(session *opened) {
    keel_engine_destroy(opened->engine);
    keel_model_close(opened->model);
    free(opened->path);
    *opened = (session){0};
}

runtime_words describe_runtime(const keel_runtime_info *runtime) {
    char threads[32] = "";
    if (strcmp(runtime->device, "cpu") == 0) {
        snprintf(threads, sizeof threads, ", %d thread%s", runtime->threads,
                 runtime->threads == 1 ? "" : "s");
    }
    runtime_words words;
    snprintf(words.text, sizeof words.text, "%s (%s%s), numerics %s v%d%s", runtime->device,
             runtime->device_name, threads, runtime->numerics, runtime->numerics_version,
             runtime->dequantized ? " on expanded weights" : "");
    return words;
}
