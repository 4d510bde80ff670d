/* The tensors of a checkpoint by name, whatever format they came from. Zero-initialize it. */
#ifndef KEEL_FORMATS_WEIGHTS_H
#define KEEL_FORMATS_WEIGHTS_H

#include "base/file.h"
#include "base/tensor.h"

typedef struct kl_weights_file {
    kl_path path;
    kl_mapping mapping;
    struct kl_weights_file *next;
} kl_weights_file;

typedef struct kl_stored_tensor {
    /* With a type that Keel lacks, `dtype` is KL_DTYPE_COUNT. With a `rank` of 3, `rows` counts
     * those of all its matrices. Past that rank, or past INT32_MAX, `rows` and `columns` are 0. */
    kl_tensor tensor;
    char type[16]; /* as the file spells it */
    size_t rank;
    int32_t matrices; /* with a `rank` of 3, the outermost side */
    size_t bytes;     /* from `tensor.data` on, all inside the file */
    const kl_weights_file *file;
    bool used;     /* set by whoever binds it */
    bool is_extra; /* in a GGUF model, of a vision encoder or of layers that draft tokens */
} kl_stored_tensor;

typedef struct kl_weights {
    kl_path listing; /* the file that says which tensors there are */
    kl_weights_file *files;
    kl_stored_tensor *tensors;
    size_t count, capacity;
} kl_weights;

/* A format's reader maps its files, adds their tensors, and ends with kl_weights_sort. */
keel_status kl_weights_map(kl_weights *weights, const char *path, const kl_weights_file **file,
                           keel_error *error);

/* Copies the tensor's name. */
keel_status kl_weights_add(kl_weights *weights, const kl_stored_tensor *stored, keel_error *error);

/* Orders the tensors by name, and refuses a name that comes twice. */
keel_status kl_weights_sort(kl_weights *weights, keel_error *error);

/* Orders the tensors from `first` on by where their bytes lie. */
void kl_weights_sort_by_place(kl_weights *weights, size_t first);

/* NULL if there is none. */
kl_stored_tensor *kl_weights_find(const kl_weights *weights, const char *name);

void kl_weights_close(kl_weights *weights);

#endif
