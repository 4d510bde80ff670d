/* The probe's own prompts, and their tokens. */
#ifndef KEEL_VERIFY_PROBE_PROMPTS_H
#define KEEL_VERIFY_PROBE_PROMPTS_H

#include "openai/buffer.h"
#include "verify/probe_engine.h"
#include "verify/probe_plan.h"

/* Appends that many sentences of prose, of which the last stops short of its end. Each `index`
 * below PROBE_MOST_PROMPTS starts and ends differently. */
void probe_write_prose(buffer *out, int32_t index, int32_t sentences);

/* Fills in the tokens of `prompts->count` prompts. With `texts`, it sets their lengths too.
 * Without, it cuts prose to the lengths given, or makes ids up if there is no tokenizer. Free
 * `prompts->tokens` in either case. */
keel_status probe_tokenize(probe_engine *engine, const char *const *texts, probe_prompts *prompts,
                           keel_error *error);

#endif
