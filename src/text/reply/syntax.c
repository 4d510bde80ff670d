#include "text/reply/syntax.h"

#include <string.h>

#include "base/sizes.h"

enum { LONGEST_MATCH = 2 * KEEL_MAX_TOOL_NAME_BYTES + 256 };

bool kl_is_reply_marker(const char *bytes, size_t length) {
    static const char *const MARKERS[] = {KL_THINK_OPEN, KL_THINK_CLOSE, KL_CALL_OPEN,
                                          KL_CALL_CLOSE};
    for (size_t i = 0; i < KL_COUNT(MARKERS); i++) {
        if (strlen(MARKERS[i]) == length && memcmp(MARKERS[i], bytes, length) == 0) return true;
    }
    return false;
}

kl_match kl_match_pattern(const char *pattern, const char *text, size_t length) {
    const size_t end = KL_MIN(length, LONGEST_MATCH);
    kl_match match = {KL_MATCH, 0, 0, 0};
    size_t at = 0;
    for (; *pattern; pattern++) {
        if (*pattern == '~') {
            while (at < end && kl_is_white_space(text[at])) at++;
        } else if (*pattern == '@') {
            match.name_start = at;
            while (at < end && text[at] != pattern[1] && text[at] != '\n') at++;
            match.name_length = at - match.name_start;
        } else if (at == end) {
            return (kl_match){.outcome = end < LONGEST_MATCH ? KL_MAY_MATCH : KL_MISMATCH};
        } else if (text[at++] != *pattern) {
            return (kl_match){.outcome = KL_MISMATCH};
        }
    }
    match.length = at;
    return match;
}

/* Each header starts with a text after which the grammar takes over, so that no call can slip past
 * its schema. `The <tool_call> tag` is not one. */
const kl_call_syntax *kl_call_syntax_of(keel_tool_format format) {
    static const kl_call_syntax JSON = {{KL_CALL_OPEN "\n~{~\"name\"~:~\"@\"~,~\"arguments\"~:~{",
                                         KL_CALL_OPEN "{~\"name\"~:~\"@\"~,~\"arguments\"~:~{"},
                                        "~}~" KL_CALL_CLOSE};
    static const kl_call_syntax XML = {
        {KL_CALL_OPEN "\n~<function=@>", KL_CALL_OPEN "<function=@>"}, "~" KL_CALL_CLOSE};
    static const kl_call_syntax LLAMA = {
        {"{\"name\": \"@\", \"parameters\": {",
         "{\"type\": \"function\", \"name\": \"@\", \"parameters\": {"},
        "~}"};
    return format == KEEL_TOOLS_XML ? &XML : format == KEEL_TOOLS_LLAMA ? &LLAMA : &JSON;
}
