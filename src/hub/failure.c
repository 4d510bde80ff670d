#include "hub/failure.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

void hub_set_error(keel_error *error, keel_status status, const char *format, ...) {
    if (!error) return;
    keel_error result = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    for (char *at = result.message; *at; at++) {
        if (iscntrl((unsigned char)*at)) *at = '?';
    }
    *error = result;
}
