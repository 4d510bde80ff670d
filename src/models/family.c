#include "models/family.h"

#include <stdio.h>
#include <string.h>

static const kl_family *const FAMILIES[] = {&kl_llama,     &kl_mistral, &kl_qwen2,       &kl_qwen3,
                                            &kl_qwen3_moe, &kl_qwen3_5, &kl_qwen3_5_moe, NULL};

const kl_family *kl_family_find(const char *name) {
    for (size_t i = 0; FAMILIES[i]; i++) {
        if (strcmp(name, FAMILIES[i]->name) == 0) return FAMILIES[i];
        if (FAMILIES[i]->text_name && strcmp(name, FAMILIES[i]->text_name) == 0) return FAMILIES[i];
    }
    return NULL;
}

void kl_family_list(char *text, size_t size) {
    size_t length = 0;
    for (size_t i = 0; FAMILIES[i] && length < size; i++) {
        const char *separator = i == 0 ? "" : FAMILIES[i + 1] ? ", " : " and ";
        length +=
            (size_t)snprintf(text + length, size - length, "%s%s", separator, FAMILIES[i]->name);
    }
}
