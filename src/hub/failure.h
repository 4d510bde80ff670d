/* Filling in a keel_error, which may be NULL. */
#ifndef KEEL_HUB_FAILURE_H
#define KEEL_HUB_FAILURE_H

#include "keel.h"

#include <errno.h>
#include <string.h>

#define HUB_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* The arguments may include the message that `error` already holds. Control characters become '?',
 * since messages quote the server. */
void hub_set_error(keel_error *error, keel_status status, const char *format, ...) HUB_PRINTF(3);

/* These are macros so that the static analyzer sees which status they give. */
#define HUB_FAIL_AS(error, status, ...)                                                            \
    (hub_set_error(error, status, __VA_ARGS__), (keel_status)(status))
#define HUB_FAIL(error, ...) HUB_FAIL_AS(error, KEEL_BAD_FILE, __VA_ARGS__)
#define HUB_FAIL_MEMORY(error) HUB_FAIL_AS(error, KEEL_OUT_OF_MEMORY, "out of memory")
#define HUB_FAIL_ERRNO(error, action, path)                                                        \
    HUB_FAIL(error, "cannot %s %s: %s", action, path, strerror(errno))

#define HUB_TRY(call)                                                                              \
    do {                                                                                           \
        const keel_status try_status = (call);                                                     \
        if (try_status != KEEL_OK) return try_status;                                              \
    } while (0)

#endif
