/* A model and its engine, and the flags that set them up. */
#ifndef KEEL_CLI_SESSION_H
#define KEEL_CLI_SESSION_H

#include "cli/flags.h"
#include "keel.h"

extern const flag engine_flags[];   /* into a keel_options */
extern const flag sampling_flags[]; /* into an openai_defaults */

typedef struct session {
    char *path; /* the folder or file that the name came to */
    keel_model *model;
    const keel_tokenizer *tokenizer; /* NULL if the model has none */
    keel_engine *engine;
    const keel_runtime_info *runtime;
} session;

/* Opens a folder or a Hugging Face name. Reports any failure and returns an exit status. */
int open_model(const char *name, keel_model **model);

/* Reports a damaged template and returns an exit status. A model with none, or with one that Keel
 * does not support, passes, since it can still complete texts. */
int check_chat_template(keel_model *model);

/* As open_model, and prints its warnings. Only `path` and `model` are set. */
int session_open_model(session *opened, const char *name);

/* As session_open_model, and starts an engine and prints its notice. */
int session_open(session *opened, const char *name, const keel_options *options);
void session_close(session *opened);

typedef struct runtime_words {
    char text[256];
} runtime_words;

/* Such as "cpu (avx2, 2 threads), numerics portable v1". */
runtime_words describe_runtime(const keel_runtime_info *runtime);

#endif
