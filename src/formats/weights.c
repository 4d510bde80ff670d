#include "formats/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

keel_status kl_weights_map(kl_weights *weights, const char *path, const kl_weights_file **file,
                           keel_error *error) {
    kl_weights_file *added = calloc(1, sizeof *added);
    if (!added) return KL_FAIL_MEMORY(error);
    snprintf(added->path.text, sizeof added->path.text, "%s", path);
    added->next = weights->files;
    *file = weights->files = added;
    return kl_mapping_open(path, &added->mapping, error);
}

keel_status kl_weights_add(kl_weights *weights, const kl_stored_tensor *stored, keel_error *error) {
    if (weights->count == weights->capacity) {
        const size_t capacity = weights->capacity ? 2 * weights->capacity : 64;
        kl_stored_tensor *tensors = reallocarray(weights->tensors, capacity, sizeof *tensors);
        if (!tensors) return KL_FAIL_MEMORY(error);
        weights->tensors = tensors;
        weights->capacity = capacity;
    }
    const char *name = strdup(stored->tensor.name);
    if (!name) return KL_FAIL_MEMORY(error);
    weights->tensors[weights->count] = *stored;
    weights->tensors[weights->count++].tensor.name = name;
    return KEEL_OK;
}

static int compare_names(const void *left, const void *right) {
    const kl_stored_tensor *a = left, *b = right;
    return strcmp(a->tensor.name, b->tensor.name);
}

keel_status kl_weights_sort(kl_weights *weights, keel_error *error) {
    if (!weights->count) return KEEL_OK;
    qsort(weights->tensors, weights->count, sizeof *weights->tensors, compare_names);
    for (size_t i = 1; i < weights->count; i++) {
        const kl_stored_tensor *a = &weights->tensors[i - 1], *b = &weights->tensors[i];
        if (compare_names(a, b) != 0) continue;
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: tensor %s is also in %s", b->file->path.text,
                       b->tensor.name, a->file->path.text);
    }
    return KEEL_OK;
}

static int compare_places(const void *left, const void *right) {
    const kl_stored_tensor *a = left, *b = right;
    if (a->tensor.data != b->tensor.data) return a->tensor.data < b->tensor.data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

void kl_weights_sort_by_place(kl_weights *weights, size_t first) {
    if (weights->count == first) return;
    qsort(weights->tensors + first, weights->count - first, sizeof *weights->tensors,
          compare_places);
}

kl_stored_tensor *kl_weights_find(const kl_weights *weights, const char *name) {
    if (!weights->count) return NULL;
    const kl_stored_tensor key = {.tensor.name = name};
    return bsearch(&key, weights->tensors, weights->count, sizeof key, compare_names);
}

void kl_weights_close(kl_weights *weights) {
    for (size_t i = 0; i < weights->count; i++) free((void *)weights->tensors[i].tensor.name);
    free(weights->tensors);
    while (weights->files) {
        kl_weights_file *file = weights->files;
        weights->files = file->next;
        kl_mapping_close(&file->mapping);
        free(file);
    }
    *weights = (kl_weights){0};
}
