/* NumPy's .npy format, for arrays of whole numbers and of floats. */
#ifndef KEEL_VERIFY_NPY_H
#define KEEL_VERIFY_NPY_H

#include "keel.h"
#include "openai/buffer.h"

#define NPY_MAGIC "\x93NUMPY"

enum { NPY_MOST_DIMENSIONS = 3 };

typedef struct npy_array {
    char kind; /* 'i', 'u' or 'f' */
    size_t item_size;
    bool big_endian, fortran_order;
    size_t rank, shape[NPY_MOST_DIMENSIONS]; /* sides from `rank` on are 1 */
    const unsigned char *data;               /* in the bytes that were parsed */
    size_t size;                             /* of the data, in bytes */
} npy_array;

/* Fails unless `bytes` is one whole array. `name` is for messages. */
keel_status npy_parse(const char *name, const buffer *bytes, npy_array *array, keel_error *error);

/* The element [i][j][k] of an array of whole numbers. */
int64_t npy_integer(const npy_array *array, size_t i, size_t j, size_t k);

/* Writes all that comes before the data of an array in C order. `type` is such as "<f4", and
 * `shape` such as "2, 3" or "6,". */
void npy_write_header(buffer *out, const char *type, const char *shape);

#endif
