#include "verify/output_file.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verify/failure.h"

static keel_status refuse_existing(const char *path, keel_error *error) {
    return VERIFY_FAIL(error, "%s exists, and will not be overwritten", path);
}

keel_status output_check_replaceable(const char *path, bool is_of_kind, const char *kind,
                                     keel_error *error) {
    struct stat file;
    const bool has_content = stat(path, &file) == 0 && S_ISREG(file.st_mode) && file.st_size;
    if (!has_content || is_of_kind) return KEEL_OK;
    return VERIFY_FAIL(error, "%s exists and is not a %s file, so it will not be overwritten", path,
                       kind);
}

keel_status output_open(output_file *file, const char *path, output_mode mode, keel_error *error) {
    *file = (output_file){.path = path, .mode = mode};
    if (!path[0]) return VERIFY_FAIL(error, "the name of a file to write is empty");
    struct stat existing;
    if (lstat(path, &existing) == 0) {
        if (mode == OUTPUT_NEW) return refuse_existing(path, error);
        if (!S_ISREG(existing.st_mode)) {
            return VERIFY_FAIL(error, "cannot write %s: it is not a regular file", path);
        }
    }
    uint32_t tag;
    if (getentropy(&tag, sizeof tag) != 0) return VERIFY_FAIL_ERRNO(error, "write", path);
    if (snprintf(file->temporary, sizeof file->temporary, "%s.%08x.tmp", path, tag) >= PATH_MAX) {
        return VERIFY_FAIL(error, "the name of a file to write is too long");
    }
    file->stream = fopen(file->temporary, "wxe");
    return file->stream ? KEEL_OK : VERIFY_FAIL_ERRNO(error, "write", path);
}

static bool give_name(const output_file *file) {
    if (file->mode == OUTPUT_REPLACE) return rename(file->temporary, file->path) == 0;
    if (renameat2(AT_FDCWD, file->temporary, AT_FDCWD, file->path, RENAME_NOREPLACE) == 0) {
        return true;
    }
    /* NFS lacks that flag, and FAT lacks links. */
    return errno == EINVAL && link(file->temporary, file->path) == 0;
}

keel_status output_commit(output_file *file, keel_error *error) {
    keel_status status = KEEL_OK;
    if (fflush(file->stream) != 0 || ferror(file->stream) || fsync(fileno(file->stream)) != 0 ||
        !give_name(file)) {
        status = errno == EEXIST ? refuse_existing(file->path, error)
                                 : VERIFY_FAIL_ERRNO(error, "write", file->path);
    }
    output_abandon(file);
    return status;
}

void output_abandon(output_file *file) {
    if (!file->stream) return;
    fclose(file->stream);
    unlink(file->temporary);
    file->stream = NULL;
}

keel_status output_write(const char *path, output_mode mode, const void *bytes, size_t count,
                         keel_error *error) {
    output_file file;
    VERIFY_TRY(output_open(&file, path, mode, error));
    fwrite(bytes, 1, count, file.stream);
    return output_commit(&file, error);
}
