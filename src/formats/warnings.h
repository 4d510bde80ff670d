/* Oddities in a model's files that do not stop it from loading. Zero-initialize the list. */
#ifndef KEEL_FORMATS_WARNINGS_H
#define KEEL_FORMATS_WARNINGS_H

#include "base/error.h"

enum { KL_MAX_WARNINGS = 16 };

typedef struct kl_warnings {
    keel_error entries[KL_MAX_WARNINGS];
    const char *messages[KL_MAX_WARNINGS]; /* those of `entries` */
    size_t count;
} kl_warnings;

/* Does nothing once the list is full. */
void kl_warn(kl_warnings *warnings, const char *format, ...) KL_PRINTF(2);

#endif
