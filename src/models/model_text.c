#include "models/model_text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/thread.h"

struct kl_model_text {
    kl_path path; /* absolute, since the caller may change directory before it is read */
    int32_t vocabulary_size;
    bool is_gguf;

    /* The thread owns these until it is joined. */
    keel_tokenizer *tokenizer;
    keel_status status;
    keel_error error;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_t thread;
    bool must_join;
    keel_chat_template *chat_template;
};

/* Fine-tunes often add a control token, such as padding, without widening the model. That is
 * harmless, as the engine refuses a prompt that holds one. A token of text past the model's
 * vocabulary means that the tokenizer belongs to another model. */
static keel_status check_fit(const kl_model_text *text, keel_error *error) {
    const int32_t size = keel_tokenizer_size(text->tokenizer);
    for (int32_t token = text->vocabulary_size; token < size; token++) {
        char *spelling;
        size_t length;
        KL_TRY(keel_tokenizer_decode(text->tokenizer, &token, 1, KEEL_DECODE_SKIP_SPECIAL,
                                     &spelling, &length, error));
        keel_free(spelling);
        if (!length) continue;
        if (text->is_gguf) {
            return KL_FAIL(error, KEEL_BAD_FILE,
                           "%s: it has %d tokens, but token_embd.weight has only %d rows",
                           text->path.text, size, text->vocabulary_size);
        }
        const kl_path path = kl_path_join(text->path.text, "tokenizer.json");
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: it has %d tokens, but vocab_size in config.json is only %d", path.text,
                       size, text->vocabulary_size);
    }
    return KEEL_OK;
}

static void *load_tokenizer(void *argument) {
    kl_model_text *text = argument;
    text->status = keel_tokenizer_open(text->path.text, &text->tokenizer, &text->error);
    if (text->status == KEEL_OK) text->status = check_fit(text, &text->error);
    return NULL;
}

keel_status kl_model_text_start(const char *path, const kl_config *config, bool has_tokenizer,
                                kl_model_text **text, keel_error *error) {
    kl_model_text *created = *text = malloc(sizeof *created);
    if (!created) return KL_FAIL_MEMORY(error);
    *created = (kl_model_text){.vocabulary_size = config->vocabulary_size,
                               .is_gguf = config->from_gguf,
                               .mutex = PTHREAD_MUTEX_INITIALIZER};
    snprintf(created->path.text, sizeof created->path.text, "%s", path);
    if (!has_tokenizer) return KEEL_OK;
    if (!realpath(path, created->path.text)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, strerror(errno));
    }
    KL_TRY(kl_thread_start(&created->thread, load_tokenizer, created, error));
    created->must_join = true;
    return KEEL_OK;
}

static void wait_for_tokenizer(kl_model_text *text) {
    pthread_mutex_lock(&text->mutex);
    if (text->must_join) pthread_join(text->thread, NULL);
    text->must_join = false;
    pthread_mutex_unlock(&text->mutex);
}

void kl_model_text_destroy(kl_model_text *text) {
    if (!text) return;
    wait_for_tokenizer(text);
    keel_chat_template_close(text->chat_template);
    keel_tokenizer_close(text->tokenizer);
    pthread_mutex_destroy(&text->mutex);
    free(text);
}

keel_status kl_model_text_tokenizer(kl_model_text *text, const keel_tokenizer **tokenizer,
                                    keel_error *error) {
    wait_for_tokenizer(text);
    *tokenizer = text->status == KEEL_OK ? text->tokenizer : NULL;
    if (text->status != KEEL_OK && error) *error = text->error;
    return text->status;
}

keel_status kl_model_text_chat_template(kl_model_text *text,
                                        const keel_chat_template **chat_template,
                                        keel_error *error) {
    *chat_template = NULL;
    const keel_tokenizer *tokenizer;
    KL_TRY(kl_model_text_tokenizer(text, &tokenizer, error));
    if (!tokenizer) {
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "%s: there is no %s, so the model takes only token ids", text->path.text,
                       text->is_gguf ? "tokenizer" : "tokenizer.json");
    }
    keel_status status = KEEL_OK;
    pthread_mutex_lock(&text->mutex);
    if (!text->chat_template) {
        status = keel_chat_template_open(text->path.text, tokenizer, &text->chat_template, error);
    }
    *chat_template = text->chat_template;
    pthread_mutex_unlock(&text->mutex);
    return status;
}
