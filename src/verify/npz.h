/* NumPy's .npz format: a ZIP file of .npy arrays, uncompressed, as numpy.savez writes it. */
#ifndef KEEL_VERIFY_NPZ_H
#define KEEL_VERIFY_NPZ_H

#include <stdio.h>

#include "verify/npy.h"

#define NPZ_MAGIC "PK\3\4"

/* Past this, Python writes ZIP64 directories. */
enum { NPZ_MOST_BYTES = INT32_MAX, NPZ_MOST_ARRAYS = UINT16_MAX };

/* Zero all but the stream, and call npz_finish in any case. */
typedef struct npz_writer {
    FILE *stream;
    buffer directory;
    size_t count, offset;
    bool out_of_memory;
} npz_writer;

/* `type` and `shape` are as in npy_write_header. */
void npz_add(npz_writer *writer, const char *name, const char *type, const char *shape,
             const buffer *data);
keel_status npz_finish(npz_writer *writer, keel_error *error);

/* Finds an array in a file's bytes and tests its checksum. `path` is for messages. */
keel_status npz_find(const char *path, const buffer *file, const char *name, npy_array *array,
                     keel_error *error);

#endif
