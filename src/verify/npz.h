/* NumPy's .npz format: a ZIP file of .npy arrays, uncompressed, as numpy.savez writes it. */
#ifndef KEEL_VERIFY_NPZ_H
#define KEEL_VERIFY_NPZ_H

#include <jansson.h>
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

typedef struct npz_reader {
    const char *path;
    buffer file;
    json_t *entries; /* from a member's name to the offset of its entry in the directory */
} npz_reader;

/* Reads the whole file. Close the reader in either case. */
keel_status npz_open(const char *path, npz_reader *reader, keel_error *error);
void npz_close(npz_reader *reader);

/* Finds an array, which points into the reader, and tests its checksum. */
keel_status npz_find(const npz_reader *reader, const char *name, npy_array *array,
                     keel_error *error);

#endif
