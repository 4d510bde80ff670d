/* Filling in a keel_error. `error` may be NULL everywhere. */
#ifndef KEEL_BASE_ERROR_H
#define KEEL_BASE_ERROR_H

#include "keel.h"

#define KL_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* The message is always valid UTF-8: stray bytes in the arguments become '?'. */
void kl_set_error(keel_error *error, keel_status status, const char *field, const char *format, ...)
    KL_PRINTF(4);

/* Puts "<context>: " before the message that `error` already holds. */
void kl_prefix_error(keel_error *error, const char *format, ...) KL_PRINTF(2);

/* These are macros so that the static analyzer sees which status they give. */
#define KL_FAIL(error, status, ...)                                                                \
    (kl_set_error(error, status, "", __VA_ARGS__), (keel_status)(status))
#define KL_FAIL_FIELD(error, status, field, ...)                                                   \
    (kl_set_error(error, status, field, __VA_ARGS__), (keel_status)(status))
#define KL_FAIL_MEMORY(error) KL_FAIL(error, KEEL_OUT_OF_MEMORY, "out of memory")

#define KL_TRY(call)                                                                               \
    do {                                                                                           \
        const keel_status try_status = (call);                                                     \
        if (try_status != KEEL_OK) return try_status;                                              \
    } while (0)

#endif
