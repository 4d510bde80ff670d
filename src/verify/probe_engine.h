/* What the probe needs of an engine: the rows of a batch in, and logits out. The llama.cpp adapter
 * is compiled apart from the program, so any change here raises PROBE_ADAPTER_VERSION. */
#ifndef KEEL_VERIFY_PROBE_ENGINE_H
#define KEEL_VERIFY_PROBE_ENGINE_H

#include "keel.h"

/* What a context must hold. Every context of a probe is made alike. */
typedef struct probe_shape {
    int32_t sequences, longest, rows;
    int32_t microbatch_limit; /* llama.cpp's n_ubatch */
} probe_shape;

typedef struct probe_counter {
    void (*count)(void *argument, const char *kernel);
    void *argument;
} probe_counter;

typedef struct probe_engine probe_engine;
struct probe_engine {
    const char *name;
    int32_t vocabulary;
    char device[256]; /* in words; known once a context has been made */

    /* Gives the first `capacity` tokens of a prompt, with any BOS, and the number of them all.
     * NULL if the model has no tokenizer. */
    keel_status (*tokenize)(probe_engine *self, const char *text, int32_t *tokens, int32_t capacity,
                            int32_t *count, keel_error *error);

    /* Makes a fresh context, which the next three use. Unless `counter` is NULL, it hears of each
     * kernel that runs there, and the context may synchronize as it likes. */
    keel_status (*start)(probe_engine *self, const probe_shape *shape, probe_counter *counter,
                         keel_error *error);
    keel_status (*forward)(probe_engine *self, const keel_row *rows, size_t count,
                           keel_error *error);
    keel_status (*synchronize)(probe_engine *self, keel_error *error);
    /* Of a row of the last batch. They are valid only until the next call. */
    keel_status (*logits)(probe_engine *self, size_t row, const float **logits, keel_error *error);
    /* Drops the context, if there is one. */
    void (*stop)(probe_engine *self);
};

/* ---- The llama.cpp adapter ---- */

enum { PROBE_ADAPTER_VERSION = 1 };

typedef struct probe_llama_options {
    int32_t threads;         /* 0 is llama.cpp's default */
    int32_t gpu_layers;      /* -1 is all */
    int32_t flash_attention; /* 1, 0, or -1 for llama.cpp's choice */
    bool kv_unified;
} probe_llama_options;

/* The adapter exports one of these, named keel_probe_adapter. */
typedef struct probe_adapter {
    int version;
    keel_status (*open)(const char *model, const probe_llama_options *options,
                        probe_engine **engine, keel_error *error);
    void (*close)(probe_engine *engine);
} probe_adapter;

#endif
