/* Turns the MODEL of a command line into a local path. MODEL is an existing path, which is returned
 * as it is, or a Hugging Face name: org/name, with any :quantization and @revision.
 * docs/downloads.md describes the cache and the environment variables.
 *
 * Progress goes to standard error. On success, free `*path` with free(); on failure it is NULL. */
#ifndef KEEL_HUB_HUB_H
#define KEEL_HUB_HUB_H

#include "keel.h"

/* Opens no connection and writes nothing if the cache holds the model; else fetches what it lacks.
 * A revision that the cache knows stays at its commit. */
keel_status hub_resolve(const char *model, char **path, keel_error *error);

/* As hub_resolve, without the weights, but for those in a GGUF model's first file. */
keel_status hub_resolve_tokenizer(const char *model, char **path, keel_error *error);

/* As hub_resolve, but first asks the Hub for the revision's latest commit. */
keel_status hub_pull(const char *model, char **path, keel_error *error);

#endif
