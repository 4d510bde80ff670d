/* Files of one JSON object a line. */
#ifndef KEEL_VERIFY_JSON_LINES_H
#define KEEL_VERIFY_JSON_LINES_H

#include <stddef.h>

/* What a line that is no object suggests about how its file was saved, or NULL. It is not empty. */
const char *json_lines_mistake(const char *line, size_t length);

#endif
