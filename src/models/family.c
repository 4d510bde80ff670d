#include "models/family.h"

#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

static const kl_family *const FAMILIES[] = {&kl_llama, &kl_mistral, &kl_qwen2, &kl_qwen3};

const kl_family *kl_family_find(const char *name) {
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        if (strcmp(name, FAMILIES[i]->name) == 0) return FAMILIES[i];
    }
    return NULL;
}

void kl_family_list(char *text, size_t size) {
    size_t length = 0;
    for (size_t i = 0; i < KL_COUNT(FAMILIES) && length < size; i++) {
        const char *separator = i == 0 ? "" : i + 1 < KL_COUNT(FAMILIES) ? ", " : " and ";
        length +=
            (size_t)snprintf(text + length, size - length, "%s%s", separator, FAMILIES[i]->name);
    }
}
