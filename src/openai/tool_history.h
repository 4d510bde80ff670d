/* Rewrites a chat with tools for a template that cannot take it as it is. */
#ifndef KEEL_OPENAI_TOOL_HISTORY_H
#define KEEL_OPENAI_TOOL_HISTORY_H

#include <jansson.h>

#include "keel.h"

/* New messages for a template of this format, or NULL if there is no memory. What is malformed is
 * left for the template's own checks. */
json_t *adapt_tool_history(json_t *messages, keel_tool_format format);

/* Describes the tools in messages that were adapted to the generic format, whose template must not
 * be given them as well. False if there is no memory. */
bool insert_tool_instructions(json_t *messages, const json_t *tools);

#endif
