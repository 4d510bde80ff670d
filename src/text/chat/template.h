/* A model's compiled chat templates. */
#ifndef KEEL_TEXT_CHAT_TEMPLATE_H
#define KEEL_TEXT_CHAT_TEMPLATE_H

#include "text/jinja/jinja.h"

/* At least one of the two templates is there. */
struct keel_chat_template {
    const keel_tokenizer *tokenizer;
    kl_jinja *plain;    /* the one that transformers names "default" */
    kl_jinja *tool_use; /* takes its place in chats with tools */
};

/* As keel_chat_template_open, for a template that is not in a file of its own. */
keel_status kl_chat_template_compile(const char *source, size_t length,
                                     const keel_tokenizer *tokenizer,
                                     keel_chat_template **chat_template, keel_error *error);

#endif
