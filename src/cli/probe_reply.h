/* The logprobs in a reply from /v1/completions. */
#ifndef KEEL_CLI_PROBE_REPLY_H
#define KEEL_CLI_PROBE_REPLY_H

#include "verify/probe_record.h"

/* Gives a sample the reply's first "token", its "text", "finish_reason", "logprobs" and
 * "cached_tokens". Returns NULL, or what is wrong with the reply. It may change `body`. */
const char *probe_read_reply(buffer *body, probe_record *record, json_t *sample);

#endif
