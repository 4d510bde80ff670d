/* The probe's engine over llama.cpp's public API. It is no part of the program: `make
 * llama-adapter` compiles it against the user's own llama.h, whose structs change from build to
 * build. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "verify/probe_engine.h"

enum { CACHE_PADDING = 256 }; /* llama.cpp rounds each sequence's cache to this */

typedef struct llama_rows {
    probe_engine engine;
    probe_llama_options options;
    struct llama_model *model;
    struct llama_context *context;
    llama_batch batch;
    char complaint[512]; /* the first error that llama.cpp has logged */
} llama_rows;

static llama_rows *own(probe_engine *engine) {
    return (llama_rows *)engine;
}

static void hear_log(enum ggml_log_level level, const char *text, void *argument) {
    llama_rows *self = argument;
    if (level != GGML_LOG_LEVEL_ERROR) return;
    fputs(text, stderr); /* an abort may follow */
    if (!self || self->complaint[0]) return;
    snprintf(self->complaint, sizeof self->complaint, ": %.*s", (int)strcspn(text, "\n"), text);
}

static keel_status fail(const llama_rows *self, keel_status status, const char *action,
                        keel_error *error) {
    *error = (keel_error){.status = status};
    snprintf(error->message, sizeof error->message, "llama.cpp cannot %s%s", action,
             self ? self->complaint : "");
    return status;
}

static keel_status tokenize(probe_engine *engine, const char *text, int32_t *tokens,
                            int32_t capacity, int32_t *count, keel_error *error) {
    const struct llama_vocab *vocabulary = llama_model_get_vocab(own(engine)->model);
    const int32_t length = (int32_t)strlen(text);
    *count = -llama_tokenize(vocabulary, text, length, NULL, 0, true, true);
    llama_token *all = calloc((size_t)*count + 1, sizeof *all);
    if (!all) return fail(NULL, KEEL_OUT_OF_MEMORY, "tokenize: out of memory", error);
    llama_tokenize(vocabulary, text, length, all, *count, true, true);
    for (int32_t i = 0; i < *count && i < capacity; i++) tokens[i] = all[i];
    free(all);
    return KEEL_OK;
}

/* Declining a node's data leaves the graph whole. */
static bool count_node(struct ggml_tensor *node, bool asking, void *argument) {
    const probe_counter *counter = argument;
    if (asking) counter->count(counter->argument, ggml_op_desc(node));
    return !asking;
}

static keel_status start(probe_engine *engine, const probe_shape *shape, probe_counter *counter,
                         keel_error *error) {
    llama_rows *self = own(engine);
    const probe_llama_options *options = &self->options;
    const int32_t padded = (shape->longest / CACHE_PADDING + 1) * CACHE_PADDING;
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = (uint32_t)shape->sequences;
    params.n_ctx = (uint32_t)(shape->sequences * padded);
    params.n_batch = params.n_ctx;
    params.n_ubatch = (uint32_t)shape->microbatch_limit;
    params.kv_unified = options->kv_unified;
    if (options->threads) params.n_threads = params.n_threads_batch = options->threads;
    if (options->flash_attention >= 0) {
        params.flash_attn_type = options->flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                          : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    params.cb_eval = counter ? count_node : NULL;
    params.cb_eval_user_data = counter;
    self->context = llama_init_from_model(self->model, params);
    if (!self->context) return fail(self, KEEL_DEVICE_FAILURE, "make a context", error);
    self->batch = llama_batch_init(shape->rows, 0, 1);
    return KEEL_OK;
}

static keel_status forward(probe_engine *engine, const keel_row *rows, size_t count,
                           keel_error *error) {
    llama_rows *self = own(engine);
    llama_batch *batch = &self->batch;
    batch->n_tokens = (int32_t)count;
    for (size_t i = 0; i < count; i++) {
        batch->token[i] = rows[i].token;
        batch->pos[i] = rows[i].position;
        batch->n_seq_id[i] = 1;
        batch->seq_id[i][0] = rows[i].sequence;
        batch->logits[i] = (int8_t)rows[i].wants_logits;
    }
    if (llama_decode(self->context, *batch) == 0) return KEEL_OK;
    return fail(self, KEEL_DEVICE_FAILURE, "decode", error);
}

static keel_status synchronize(probe_engine *engine, keel_error *error) {
    (void)error;
    llama_synchronize(own(engine)->context);
    return KEEL_OK;
}

static keel_status get_logits(probe_engine *engine, size_t row, const float **logits,
                              keel_error *error) {
    *logits = llama_get_logits_ith(own(engine)->context, (int32_t)row);
    return *logits ? KEEL_OK : fail(own(engine), KEEL_DEVICE_FAILURE, "give logits", error);
}

static void stop(probe_engine *engine) {
    llama_rows *self = own(engine);
    if (!self->context) return;
    llama_free(self->context);
    llama_batch_free(self->batch);
    self->context = NULL;
}

/* A build whose backends are plug-ins keeps them beside the library that holds this string. */
static void load_backends(void) {
    Dl_info library;
    if (ggml_backend_reg_count() || !dladdr(ggml_commit(), &library)) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", library.dli_fname);
    ggml_backend_load_all_from_path(dirname(path));
}

static void name_device(llama_rows *self) {
    ggml_backend_dev_t device = NULL;
    if (self->options.gpu_layers) {
        device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
        if (!device) device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
    }
    if (!device) device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    snprintf(self->engine.device, sizeof self->engine.device, "%s (%s)",
             ggml_backend_dev_name(device), ggml_backend_dev_description(device));
}

static void close_model(probe_engine *engine) {
    if (own(engine)->model) llama_model_free(own(engine)->model);
    llama_log_set(hear_log, NULL);
    free(engine);
}

static keel_status open_model(const char *path, const probe_llama_options *options,
                              probe_engine **engine, keel_error *error) {
    llama_rows *self = calloc(1, sizeof *self);
    if (!self) return fail(NULL, KEEL_OUT_OF_MEMORY, "start: out of memory", error);
    self->options = *options;
    llama_log_set(hear_log, self);
    load_backends();
    llama_backend_init();

    ggml_backend_dev_t no_devices[] = {NULL}; /* or large batches would still go to a GPU */
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = options->gpu_layers < 0 ? INT16_MAX : options->gpu_layers;
    if (!options->gpu_layers) params.devices = no_devices;
    self->model = llama_model_load_from_file(path, params);
    if (!self->model) {
        fail(self, KEEL_BAD_FILE, "load the model", error);
        close_model(&self->engine);
        return KEEL_BAD_FILE;
    }
    const struct llama_vocab *vocabulary = llama_model_get_vocab(self->model);
    const bool has_tokenizer = llama_vocab_type(vocabulary) != LLAMA_VOCAB_TYPE_NONE;
    self->engine = (probe_engine){.name = "llama.cpp",
                                  .vocabulary = llama_vocab_n_tokens(vocabulary),
                                  .tokenize = has_tokenizer ? tokenize : NULL,
                                  .start = start,
                                  .forward = forward,
                                  .synchronize = synchronize,
                                  .logits = get_logits,
                                  .stop = stop};
    name_device(self);
    *engine = &self->engine;
    return KEEL_OK;
}

KEEL_API const probe_adapter keel_probe_adapter = {PROBE_ADAPTER_VERSION, open_model, close_model};
