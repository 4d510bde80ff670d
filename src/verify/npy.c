#include "verify/npy.h"

#include <assert.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "verify/failure.h"

enum { MAGIC_LENGTH = sizeof NPY_MAGIC - 1, ALIGNMENT = 64, LONGEST_HEADER = 1024 };

static uint64_t read_unsigned(const unsigned char *bytes, size_t size, bool big_endian) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++) value = value << 8 | bytes[big_endian ? i : size - 1 - i];
    return value;
}

/* The header is a Python dict. This gives the text after a key and its colon, or "". */
static const char *value_of(const char *header, const char *quoted_key) {
    const char *key = strstr(header, quoted_key);
    if (!key) return "";
    key += strlen(quoted_key);
    return key + strspn(key, ": ");
}

static bool read_type(const char *text, npy_array *array) {
    char order, size, quote;
    if (sscanf(text, "'%c%c%c%c", &order, &array->kind, &size, &quote) != 4) return false;
    array->item_size = (size_t)(size - '0');
    array->big_endian = order == '>';
    return strchr("<>|", order) && strchr("iuf", array->kind) && strchr("1248", size) &&
           quote == '\'';
}

static bool read_shape(const char *text, npy_array *array) {
    if (*text++ != '(') return false;
    array->size = array->item_size;
    for (size_t i = 0; i < NPY_MOST_DIMENSIONS; i++) {
        array->shape[i] = 1;
        if (!isdigit((unsigned char)*text)) continue;
        char *end;
        array->shape[array->rank++] = strtoull(text, &end, 10);
        if (__builtin_mul_overflow(array->size, array->shape[i], &array->size)) return false;
        text = end + strspn(end, ", ");
    }
    return *text == ')';
}

keel_status npy_parse(const char *name, const buffer *bytes, npy_array *array, keel_error *error) {
    const unsigned char *start = (const unsigned char *)bytes->data;
    if (bytes->length < ALIGNMENT || memcmp(start, NPY_MAGIC, MAGIC_LENGTH) != 0) {
        return VERIFY_FAIL(error, "%s is cut short, or is not a NumPy array", name);
    }
    const size_t length_size = start[MAGIC_LENGTH] == 1 ? 2 : 4;
    const size_t header_start = MAGIC_LENGTH + 2 + length_size;
    const size_t header_length = read_unsigned(start + MAGIC_LENGTH + 2, length_size, false);
    if (header_length > bytes->length - header_start) {
        return VERIFY_FAIL(error, "%s is cut short in its header", name);
    }
    char header[LONGEST_HEADER] = "";
    if (header_length < sizeof header) memcpy(header, start + header_start, header_length);
    *array = (npy_array){.fortran_order = *value_of(header, "'fortran_order'") == 'T',
                         .data = start + header_start + header_length};
    if (!read_type(value_of(header, "'descr'"), array)) {
        return VERIFY_FAIL(error, "%s is not an array of plain numbers", name);
    }
    if (!read_shape(value_of(header, "'shape'"), array)) {
        return VERIFY_FAIL(error, "%s has a damaged shape, or more than %d dimensions", name,
                           NPY_MOST_DIMENSIONS);
    }
    const size_t present = bytes->length - header_start - header_length;
    if (present == array->size) return KEEL_OK;
    return VERIFY_FAIL(error, "%s is %s: its shape needs %zu bytes of data, and it has %zu", name,
                       present < array->size ? "cut short" : "too long", array->size, present);
}

int64_t npy_integer(const npy_array *array, size_t i, size_t j, size_t k) {
    assert(array->kind != 'f' && array->item_size);
    const size_t *sides = array->shape;
    const size_t index = array->fortran_order ? (k * sides[1] + j) * sides[0] + i
                                              : (i * sides[1] + j) * sides[2] + k;
    const uint64_t bits =
        read_unsigned(array->data + index * array->item_size, array->item_size, array->big_endian);
    const uint64_t sign = array->kind == 'i' ? UINT64_C(1) << (8 * array->item_size - 1) : 0;
    return (int64_t)((bits ^ sign) - sign);
}

void npy_write_header(buffer *out, const char *type, const char *shape) {
    enum { START = MAGIC_LENGTH + 4, LENGTH = 2 * ALIGNMENT - START };
    char fields[LENGTH];
    snprintf(fields, sizeof fields, "{'descr': '%s', 'fortran_order': False, 'shape': (%s)}", type,
             shape);
    buffer_text(out, NPY_MAGIC);
    buffer_append(out, (const char[]){1, 0, LENGTH, 0}, START - MAGIC_LENGTH);
    buffer_format(out, "%-*s\n", LENGTH - 1, fields);
}
