#include "verify/whole_file.h"

#include <stdio.h>
#include <sys/stat.h>

#include "verify/failure.h"

enum { READ_SIZE = 1 << 16 };

static keel_status open_regular(const char *path, size_t most_bytes, FILE **stream,
                                keel_error *error) {
    struct stat file;
    if (stat(path, &file) != 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    if (!S_ISREG(file.st_mode)) return VERIFY_FAIL(error, "%s is not a regular file", path);
    if ((size_t)file.st_size > most_bytes) {
        return VERIFY_FAIL(error, "%s is larger than %zu MiB", path, most_bytes >> 20);
    }
    *stream = fopen(path, "re");
    return *stream ? KEEL_OK : VERIFY_FAIL_ERRNO(error, "read", path);
}

keel_status read_whole_file(const char *path, size_t most_bytes, buffer *bytes, keel_error *error) {
    FILE *stream;
    VERIFY_TRY(open_regular(path, most_bytes, &stream, error));
    char piece[READ_SIZE];
    size_t length;
    do {
        length = fread(piece, 1, sizeof piece, stream);
        buffer_append(bytes, piece, length);
    } while (length == sizeof piece);
    const keel_status status = ferror(stream) ? VERIFY_FAIL_ERRNO(error, "read", path) : KEEL_OK;
    fclose(stream);
    return bytes->failed ? VERIFY_FAIL_MEMORY(error) : status;
}

bool file_starts_with(const char *path, const char *magic) {
    FILE *stream;
    if (open_regular(path, SIZE_MAX, &stream, NULL) != KEEL_OK) return false;
    while (*magic && getc(stream) == (unsigned char)*magic) magic++;
    fclose(stream);
    return !*magic;
}
