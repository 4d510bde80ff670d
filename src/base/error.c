#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

/* Messages quote file names and users' text, and may be cut in the middle of a character. */
static void mend_utf8(char *text) {
    utf8proc_ssize_t left = (utf8proc_ssize_t)strlen(text);
    while (left > 0) {
        utf8proc_int32_t character;
        utf8proc_ssize_t used = utf8proc_iterate((const utf8proc_uint8_t *)text, left, &character);
        if (used < 0) {
            *text = '?';
            used = 1;
        }
        text += used;
        left -= used;
    }
}

void kl_set_error(keel_error *error, keel_status status, const char *field, const char *format,
                  ...) {
    if (!error) return;
    error->status = status;
    snprintf(error->field, sizeof error->field, "%s", field);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    mend_utf8(error->message);
}

void kl_prefix_error(keel_error *error, const char *format, ...) {
    if (!error) return;
    const keel_error cause = *error;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    kl_set_error(error, cause.status, cause.field, "%s: %s", context, cause.message);
}
