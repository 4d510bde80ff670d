/* A trace on disk: JSON alone, or an .npz file with the JSON and an array for each output. */
#include "verify/failure.h"
#include "verify/npz.h"
#include "verify/trace.h"
#include "verify/whole_file.h"

#define DOCUMENT_ARRAY "trace"
#define FLOAT_TYPE "<f4"

/* Another archive, such as a PyTorch checkpoint, starts as a trace does. */
static bool is_replaceable(const char *path) {
    trace old;
    const bool readable = trace_read(path, &old, NULL) == KEEL_OK;
    trace_free(&old);
    return readable;
}

keel_status trace_open_output(output_file *file, const char *path, keel_error *error) {
    VERIFY_TRY(output_check_replaceable(path, is_replaceable(path), TRACE_FORMAT.name, error));
    return output_open(file, path, OUTPUT_REPLACE, error);
}

keel_status trace_write(const trace *traced, FILE *stream, keel_error *error) {
    npz_writer writer = {.stream = stream};
    buffer text = {0};
    document_print(&text, traced->document);
    char shape[48];
    snprintf(shape, sizeof shape, "%zu,", text.length);
    npz_add(&writer, DOCUMENT_ARRAY, "|u1", shape, &text);
    writer.out_of_memory |= text.failed;
    buffer_free(&text);

    size_t index, place;
    json_t *op, *output;
    json_array_foreach(json_object_get(traced->document, "ops"), index, op) {
        json_array_foreach(json_object_get(op, "outputs"), place, output) {
            const trace_array *array = trace_values(traced, output);
            snprintf(shape, sizeof shape, "%lld, %lld", document_integer(op, "rows"),
                     document_integer(output, "width"));
            if (array) npz_add(&writer, array->name, FLOAT_TYPE, shape, &array->values);
        }
    }
    return npz_finish(&writer, error);
}

bool is_trace_file(const char *path) {
    return file_starts_with(path, NPZ_MAGIC) || document_has_format(path, TRACE_FORMAT);
}

static bool is_absent_or_of_size(const json_t *array, json_int_t size) {
    return !array || (json_int_t)json_array_size(array) == size;
}

static bool is_valid_op(const json_t *op, size_t token_count) {
    const json_int_t first = document_integer(op, "first_position");
    const json_int_t rows = document_integer(op, "rows");
    bool valid = document_text(op, "name")[0] && json_array_size(json_object_get(op, "outputs")) &&
                 first >= 0 && rows > 0 && rows <= (json_int_t)token_count - first;
    size_t index;
    json_t *output;
    json_array_foreach(json_object_get(op, "outputs"), index, output) {
        valid = valid && document_integer(output, "width") > 0 &&
                is_absent_or_of_size(json_object_get(output, "row_hashes"), rows) &&
                is_absent_or_of_size(json_object_get(output, "bf16_row_hashes"), rows);
    }
    return valid;
}

static keel_status check_ops(const char *path, const json_t *document, keel_error *error) {
    const json_t *ops = json_object_get(document, "ops");
    const size_t token_count = json_array_size(json_object_get(document, "token_ids"));
    if (!json_array_size(ops)) return VERIFY_FAIL(error, "%s lists no ops", path);
    for (size_t i = 0; i < json_array_size(ops); i++) {
        if (!is_valid_op(json_array_get(ops, i), token_count)) {
            return VERIFY_FAIL(error, "%s: op %zu is damaged", path, i);
        }
    }
    return KEEL_OK;
}

static keel_status read_values(const npz_reader *archive, const json_t *op, const json_t *output,
                               trace *traced, keel_error *error) {
    const char *path = archive->path, *name = document_text(output, "array");
    if (!name[0]) return KEEL_OK;
    if (trace_values(traced, output)) {
        return VERIFY_FAIL(error, "%s uses the array %s twice", path, name);
    }
    npy_array array;
    VERIFY_TRY(npz_find(archive, name, &array, error));
    const json_int_t rows = document_integer(op, "rows"), width = document_integer(output, "width");
    if (array.kind != 'f' || array.item_size != sizeof(float) || array.big_endian ||
        array.fortran_order || array.rank != 2 || array.shape[0] != (size_t)rows ||
        array.shape[1] != (size_t)width) {
        return VERIFY_FAIL(error, "%s in %s must be float32 in C order, of shape (%lld, %lld)",
                           name, path, rows, width);
    }
    trace_array *kept = trace_add_values(traced, output);
    if (kept) buffer_append(&kept->values, array.data, array.size);
    return kept && !kept->values.failed ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

static keel_status read_archive(const npz_reader *archive, trace *traced, keel_error *error) {
    const char *path = archive->path;
    npy_array text;
    VERIFY_TRY(npz_find(archive, DOCUMENT_ARRAY, &text, error));
    traced->document = json_loadb((const char *)text.data, text.size, 0, NULL);
    VERIFY_TRY(document_check_format(path, TRACE_FORMAT, traced->document, error));
    VERIFY_TRY(check_ops(path, traced->document, error));
    size_t index, place;
    json_t *op, *output;
    json_array_foreach(json_object_get(traced->document, "ops"), index, op) {
        json_array_foreach(json_object_get(op, "outputs"), place, output) {
            VERIFY_TRY(read_values(archive, op, output, traced, error));
        }
    }
    return KEEL_OK;
}

keel_status trace_read(const char *path, trace *traced, keel_error *error) {
    *traced = (trace){0};
    if (!file_starts_with(path, NPZ_MAGIC)) {
        VERIFY_TRY(document_read(path, TRACE_FORMAT, &traced->document, error));
        return check_ops(path, traced->document, error);
    }
    npz_reader archive;
    keel_status status = npz_open(path, &archive, error);
    if (status == KEEL_OK) status = read_archive(&archive, traced, error);
    npz_close(&archive);
    return status;
}
