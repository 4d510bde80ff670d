/* What a check found, in both of the forms that a command can print. */
#ifndef KEEL_VERIFY_FINDING_H
#define KEEL_VERIFY_FINDING_H

#include <jansson.h>

#include "openai/buffer.h"

typedef struct finding {
    bool passed;
    json_t *json;
    buffer text; /* whole lines, which may quote files and servers */
} finding;

void finding_free(finding *found);

#endif
