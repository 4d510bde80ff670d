#include "verify/json_lines.h"

#include <ctype.h>
#include <string.h>

const char *json_lines_mistake(const char *line, size_t length) {
    const char *first = line, *last = line + length - 1;
    while (first < last && isspace((unsigned char)*first)) first++;
    while (last > first && isspace((unsigned char)*last)) last--;
    const size_t inner = (size_t)(last - first);
    if (memchr(first, '\0', inner)) return "it has NUL bytes, as UTF-16 does; save it as UTF-8";
    if (*first == '[' || (*first == '{' && *last == ',')) {
        return "put one object on each line, not in a JSON array (jq -c '.[]' converts one)";
    }
    if (*first == '"' || *last == '{' || *last == '[') {
        return "put each object on one line, not pretty-printed (jq -c . converts a file)";
    }
    if (memchr(first, '\r', inner)) return "end lines with LF or CRLF, not CR";
    return NULL;
}
