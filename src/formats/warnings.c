#include "formats/warnings.h"

#include <stdarg.h>
#include <stdio.h>

void kl_warn(kl_warnings *warnings, const char *format, ...) {
    if (warnings->count == KL_MAX_WARNINGS) return;
    keel_error *entry = &warnings->entries[warnings->count];
    char text[sizeof entry->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    kl_set_error(entry, KEEL_OK, "", "%s", text);
    warnings->messages[warnings->count++] = entry->message;
}
