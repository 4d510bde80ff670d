#include <stdlib.h>

#include "keel.h"

const char *keel_version(void) {
    return KEEL_VERSION;
}

void keel_free(void *memory) {
    free(memory);
}
