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

/* Merges the leading system messages into one, or with `hoists` all of them. */
kl_list kl_messages_gather_system(kl_run *run, kl_list messages, bool hoists);

/* These two leave out the messages before `first`. The second gives each system message to the
 * user, in place and joined to any user message next to it. */
bool kl_messages_have_system(kl_run *run, kl_list messages, size_t first);
kl_list kl_messages_system_as_user(kl_run *run, kl_list messages, size_t first);

#endif
