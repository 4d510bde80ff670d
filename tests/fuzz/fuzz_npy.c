/* The input is an .npy array, which is read as another engine's tokens, or an .npz archive, which
 * is read as a trace. An archive's checksums are mended first, or no change would get past them. */
#include <stdio.h>

#include "fuzz.h"
#include "verify/anchor.h"
#include "verify/npz.h"
#include "verify/trace_diff.h"

static void seed_array(const char *type, const char *shape, size_t bytes) {
    buffer array = {0};
    npy_write_header(&array, type, shape);
    for (size_t i = 0; i < bytes; i++) buffer_append(&array, &(char){i % 4 ? 0 : 1}, 1);
    fuzz_seed(array.data, array.length);
    buffer_free(&array);
}

/* Nearly all of the committed archives is values and hashes. Here the structure is most of it. */
static void seed_small_archive(void) {
    static char document[] =
        "{\"format\":\"keel-trace\",\"version\":1,\"token_ids\":[1],\"ops\":[{\"name\":\"a\","
        "\"rows\":1,\"outputs\":[{\"width\":2,\"array\":\"a\"}]}]}";
    const kl_path path = fuzz_path("input");
    npz_writer writer = {.stream = fopen(path.text, "wb")};
    char shape[32];
    snprintf(shape, sizeof shape, "%zu,", strlen(document));
    npz_add(&writer, "trace", "|u1", shape,
            &(buffer){.data = document, .length = strlen(document)});
    npz_add(&writer, "a", "<f4", "1, 2", &(buffer){.data = document, .length = 2 * sizeof(float)});
    keel_error error;
    FUZZ_MUST(npz_finish(&writer, &error));
    fclose(writer.stream);
    fuzz_seed_file(path.text);
}

void fuzz_set_up(void) {
    seed_array("<i4", "2, 3", 24);
    seed_array(">u2", "1, 2, 2", 8);
    seed_array("<i8", "1, 1", 8);
    seed_array("|i1", "3,", 3);
    seed_small_archive();
    fuzz_seed_file(TESTS "/formats/v1/trace.npz");
    fuzz_seed_file(TESTS "/formats/v1/oracle.npz");
    fuzz_write("p0_prompt.i32", (const int32_t[]){1, 2}, 2 * sizeof(int32_t));
}

static uint32_t crc32_of(const char *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned char)bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0xedb88320U;
    }
    return ~crc;
}

static size_t field(const char *at, size_t size) {
    size_t value = 0;
    memcpy(&value, at, size);
    return value;
}

static void mend_checksums(char *file, size_t size) {
    enum { CHECKSUM = 16, BYTES = 20, OFFSET = 42, ENTRY_SIZE = 46, LENGTHS = 26, LOCAL_SIZE = 30 };
    for (char *entry = file; entry + ENTRY_SIZE <= file + size; entry++) {
        entry = memmem(entry, size - (size_t)(entry - file), "PK\1\2", 4);
        if (!entry || entry + ENTRY_SIZE > file + size) return;
        const size_t header = field(entry + OFFSET, 4), bytes = field(entry + BYTES, 4);
        if (header + LOCAL_SIZE > size) continue;
        const char *lengths = file + header + LENGTHS;
        const size_t start = header + LOCAL_SIZE + field(lengths, 2) + field(lengths + 2, 2);
        if (start + bytes > size) continue;
        memcpy(entry + CHECKSUM, &(uint32_t){crc32_of(file + start, bytes)}, sizeof(uint32_t));
    }
}

static void read_archive(const char *data, size_t size) {
    kl_buffer mended = {0};
    kl_buffer_append(&mended, data, size);
    mend_checksums(mended.data, size);
    const kl_path path = fuzz_write("input", mended.data, size);
    free(mended.data);
    keel_error error;
    trace read;
    if (fuzz_succeeded(trace_read(path.text, &read, &error), &error)) {
        trace_compare(&read, &read, (trace_tolerance){0.5, 0.1}, NULL);
    }
    trace_free(&read);
}

static void read_array(const char *data, size_t size) {
    keel_error error;
    npy_array array;
    const buffer exact = {.data = (char *)data, .length = size};
    if (!fuzz_succeeded(npy_parse("input", &exact, &array, &error), &error)) return;
    assert(array.data + array.size == (const unsigned char *)data + size);
    if (array.kind != 'f' && array.size) {
        npy_integer(&array, array.shape[0] - 1, array.shape[1] - 1, array.shape[2] - 1);
    }
    const kl_path path = fuzz_write("input", data, size);
    anchor read;
    if (fuzz_succeeded(anchor_read(path.text, &read, &error), &error)) {
        assert(case_count(&read) == array.shape[0] * array.shape[2]);
    }
    anchor_free(&read);
}

void fuzz_one(const char *data, size_t size) {
    const bool is_archive =
        size >= strlen(NPZ_MAGIC) && memcmp(data, NPZ_MAGIC, strlen(NPZ_MAGIC)) == 0;
    (is_archive ? read_archive : read_array)(data, size);
}
