/* From the messages that OpenAI clients send to those that templates expect. The rules are in
 * docs/chat-templates.md. */
#ifndef KEEL_TEXT_CHAT_MESSAGES_H
#define KEEL_TEXT_CHAT_MESSAGES_H

#include "text/jinja/value.h"

/* Checks each message, and gives fresh dicts whose role and content are strings. */
kl_list kl_messages_normalize(kl_run *run, kl_list messages);

/* The rest take normalized messages, and may change them. */

kl_value kl_message_create(kl_run *run, const char *role, const char *content);
kl_string kl_message_content(kl_run *run, kl_value message);

/* The content of the user's last message, or an empty string. */
kl_string kl_messages_last_question(kl_run *run, kl_list messages);

/* Whether a system message follows a message of another role. */
bool kl_messages_have_late_system(kl_run *run, kl_list messages);

typedef enum kl_late_system {
    KL_LATE_SYSTEM_KEEP,
    KL_LATE_SYSTEM_HOIST,  /* into the first system message */
    KL_LATE_SYSTEM_AS_USER /* in place, joined to any user message next to it */
} kl_late_system;

/* Merges the leading system messages into one, and treats later ones as `late` says. */
kl_list kl_messages_arrange_system(kl_run *run, kl_list messages, kl_late_system late);

#endif
