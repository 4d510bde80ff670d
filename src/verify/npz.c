#include "verify/npz.h"

#include "verify/failure.h"
#include "verify/whole_file.h"

#define ENTRY_MAGIC "PK\1\2"
#define END_MAGIC "PK\5\6"
#define SUFFIX ".npy"

enum { ZIP_VERSION = 20, FIRST_DATE = 0x21 };

/* Offsets in a member's own header, in its entry in the directory, and in the file's last record.
 */
enum { LOCAL_NAME_LENGTH = 26, LOCAL_EXTRA_LENGTH = 28, LOCAL_SIZE = 30 };
enum {
    ENTRY_METHOD = 10,
    ENTRY_CHECKSUM = 16,
    ENTRY_BYTES = 20,
    ENTRY_NAME_LENGTH = 28,
    ENTRY_EXTRA_LENGTH = 30,
    ENTRY_COMMENT_LENGTH = 32,
    ENTRY_OFFSET = 42,
    ENTRY_SIZE = 46
};
enum { END_DIRECTORY_OFFSET = 16, END_SIZE = 22 };

static uint32_t crc32_of(const buffer *bytes) {
    uint32_t table[256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int bit = 0; bit < 8; bit++) value = value >> 1 ^ (value & 1 ? 0xedb88320U : 0);
        table[byte] = value;
    }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < bytes->length; i++) {
        crc = table[(crc ^ (unsigned char)bytes->data[i]) & 0xff] ^ crc >> 8;
    }
    return ~crc;
}

/* ---- Writing ---- */

static void put(buffer *out, size_t value, size_t size) {
    for (size_t i = 0; i < size; i++, value >>= 8) buffer_append(out, &(char){(char)value}, 1);
}

/* The fields that a member's header shares with its entry. */
static void put_description(buffer *out, const char *name, uint32_t checksum, size_t size) {
    put(out, ZIP_VERSION, 2);
    put(out, 0, 6); /* no flags, no compression, midnight */
    put(out, FIRST_DATE, 2);
    put(out, checksum, 4);
    put(out, size, 4);
    put(out, size, 4);
    put(out, strlen(name) + strlen(SUFFIX), 2);
    put(out, 0, 2); /* no extra fields */
}

static void write_and_free(npz_writer *writer, buffer *bytes) {
    writer->out_of_memory |= bytes->failed;
    if (bytes->length) writer->offset += fwrite(bytes->data, 1, bytes->length, writer->stream);
    buffer_free(bytes);
}

void npz_add(npz_writer *writer, const char *name, const char *type, const char *shape,
             const buffer *data) {
    buffer array = {0}, header = {0}, *entry = &writer->directory;
    npy_write_header(&array, type, shape);
    buffer_append(&array, data->data, data->length);
    const uint32_t checksum = crc32_of(&array);

    buffer_text(entry, ENTRY_MAGIC);
    put(entry, ZIP_VERSION, 2);
    put_description(entry, name, checksum, array.length);
    put(entry, 0, 10); /* no comment, the first disk, no attributes */
    put(entry, writer->offset, 4);
    buffer_format(entry, "%s" SUFFIX, name);
    writer->count++;

    buffer_text(&header, NPZ_MAGIC);
    put_description(&header, name, checksum, array.length);
    buffer_format(&header, "%s" SUFFIX, name);
    write_and_free(writer, &header);
    write_and_free(writer, &array);
}

keel_status npz_finish(npz_writer *writer, keel_error *error) {
    buffer *end = &writer->directory;
    const size_t directory_size = end->length;
    buffer_text(end, END_MAGIC);
    put(end, 0, 4); /* the first disk */
    put(end, writer->count, 2);
    put(end, writer->count, 2);
    put(end, directory_size, 4);
    put(end, writer->offset, 4);
    put(end, 0, 2); /* no comment */
    write_and_free(writer, end);
    if (writer->out_of_memory) return VERIFY_FAIL_MEMORY(error);
    if (writer->offset <= NPZ_MOST_BYTES && writer->count <= NPZ_MOST_ARRAYS) return KEEL_OK;
    return VERIFY_FAIL(error, "a file of values holds at most 2 GiB and %d arrays",
                       NPZ_MOST_ARRAYS);
}

/* ---- Reading ---- */

static bool holds(const buffer *file, size_t offset, size_t size) {
    return offset <= file->length && size <= file->length - offset;
}

/* Zero past the end of the file. */
static size_t get(const buffer *file, size_t offset, size_t size) {
    size_t value = 0;
    if (!holds(file, offset, size)) return 0;
    while (size--) value = value << 8 | (unsigned char)file->data[offset + size];
    return value;
}

static bool has_text(const buffer *file, size_t offset, const char *text) {
    return holds(file, offset, strlen(text)) &&
           memcmp(file->data + offset, text, strlen(text)) == 0;
}

static keel_status read_member(const char *label, const buffer *file, size_t entry,
                               npy_array *array, keel_error *error) {
    if (get(file, entry + ENTRY_METHOD, 2)) {
        return VERIFY_FAIL(error, "%s is compressed; save it with numpy.savez", label);
    }
    const size_t header = get(file, entry + ENTRY_OFFSET, 4);
    const size_t size = get(file, entry + ENTRY_BYTES, 4);
    const size_t start = header + LOCAL_SIZE + get(file, header + LOCAL_NAME_LENGTH, 2) +
                         get(file, header + LOCAL_EXTRA_LENGTH, 2);
    if (!holds(file, start, size)) return VERIFY_FAIL(error, "%s is cut short", label);
    const buffer member = {.data = file->data + start, .length = size};
    if (crc32_of(&member) != get(file, entry + ENTRY_CHECKSUM, 4)) {
        return VERIFY_FAIL(error, "%s is damaged: its checksum is wrong", label);
    }
    return npy_parse(label, &member, array, error);
}

keel_status npz_open(const char *path, npz_reader *reader, keel_error *error) {
    *reader = (npz_reader){.path = path, .entries = json_object()};
    VERIFY_TRY(read_whole_file(path, NPZ_MOST_BYTES, &reader->file, error));
    const buffer *file = &reader->file;
    const size_t end = file->length - END_SIZE;
    if (!has_text(file, end, END_MAGIC)) return VERIFY_FAIL(error, "%s is cut short", path);
    size_t entry = get(file, end + END_DIRECTORY_OFFSET, 4);
    while (has_text(file, entry, ENTRY_MAGIC)) {
        const size_t name = entry + ENTRY_SIZE, length = get(file, entry + ENTRY_NAME_LENGTH, 2);
        const size_t stem = length - strlen(SUFFIX);
        if (stem < length && has_text(file, name + stem, SUFFIX) &&
            json_object_setn_new_nocheck(reader->entries, file->data + name, stem,
                                         json_integer((json_int_t)entry)) != 0) {
            return VERIFY_FAIL_MEMORY(error);
        }
        entry = name + length + get(file, entry + ENTRY_EXTRA_LENGTH, 2) +
                get(file, entry + ENTRY_COMMENT_LENGTH, 2);
    }
    return KEEL_OK;
}

void npz_close(npz_reader *reader) {
    buffer_free(&reader->file);
    json_decref(reader->entries);
}

keel_status npz_find(const npz_reader *reader, const char *name, npy_array *array,
                     keel_error *error) {
    const json_t *entry = json_object_get(reader->entries, name);
    if (!entry) return VERIFY_FAIL(error, "%s has no array named %s", reader->path, name);
    char label[sizeof error->message];
    snprintf(label, sizeof label, "%s in %s", name, reader->path);
    return read_member(label, &reader->file, (size_t)json_integer_value(entry), array, error);
}
