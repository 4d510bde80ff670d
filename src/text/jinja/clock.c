/* strftime_now: the one way in which a prompt can depend on something besides the chat. */
#include <string.h>
#include <time.h>

#include "text/jinja/builtins.h"
#include "text/jinja/jinja.h"

/* Appends the directive that starts `format`, and gives its length. */
static size_t append_directive(kl_run *run, kl_string *out, kl_string format,
                               const struct tm *moment, long microseconds) {
    const size_t length = format.length > 2 && format.bytes[1] == '-' ? 3 : 2;
    const int letter = length <= format.length ? format.bytes[length - 1] : '\0';
    if (!letter || !strchr("aAbBcCdDeFfgGhHIjklmMnpPrRStTuUVwWxXyYzZ%", letter)) {
        kl_run_fail_as(run, KEEL_UNSUPPORTED, "the date format '%.*s' is not supported",
                       KL_QUOTE(format));
    }
    const kl_origin origin = kl_string_origin(format, 0);
    if (letter == 'f') {
        kl_string_append_format(run, out, origin, "%06ld", microseconds);
    } else if (letter != 'z' && letter != 'Z') { /* Python's datetime.now() has no time zone */
        const char *directive = kl_string_terminated(run, kl_string_slice(format, 0, length));
        char text[64];
        kl_string_append_bytes(run, out, text, strftime(text, sizeof text, directive, moment),
                               origin);
    }
    return length;
}

kl_value kl_jinja_strftime_now(const kl_call *call) {
    kl_run *run = call->run;
    struct timespec now = {0};
    struct tm moment = {0};
    if (call->self.kind == KL_INTEGER) {
        now.tv_sec = call->self.integer;
        gmtime_r(&now.tv_sec, &moment);
    } else {
        clock_gettime(CLOCK_REALTIME, &now);
        localtime_r(&now.tv_sec, &moment);
    }
    kl_string format = kl_value_to_string(run, call->given[0]), out = {0};
    for (size_t sign; (sign = kl_string_find(run, format, kl_string_of("%"), 0)) != SIZE_MAX;) {
        kl_string_append(run, &out, kl_string_slice(format, 0, sign));
        format = kl_string_slice(format, sign, format.length);
        const size_t used = append_directive(run, &out, format, &moment, now.tv_nsec / 1000);
        format = kl_string_slice(format, used, format.length);
    }
    kl_string_append(run, &out, format);
    return kl_value_string(out);
}

kl_value kl_jinja_pinned_clock(kl_run *run, kl_string moment) {
    const char *text = kl_string_terminated(run, moment);
    struct tm fields = {0};
    const char *end = strptime(text, strchr(text, 'T') ? "%Y-%m-%dT%H:%M:%S" : "%Y-%m-%d", &fields);
    const int day = fields.tm_mday;
    const kl_value seconds = kl_value_integer(timegm(&fields));
    /* timegm turns the 30th of February into a day in March. */
    if (end != text + moment.length || fields.tm_mday != day) return (kl_value){0};
    return (kl_value){.kind = KL_FUNCTION,
                      .function = {kl_jinja_find_global(kl_string_of("strftime_now")),
                                   kl_run_keep(run, &seconds, sizeof seconds)}};
}
