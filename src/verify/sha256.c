#include "verify/sha256.h"

#include <fcntl.h>
#include <limits.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verify/document.h"
#include "verify/failure.h"

enum { DIGEST_BYTES = SHA256_DIGITS / 2 };

static sha256 spell(const unsigned char *digest) {
    sha256 hash;
    for (size_t i = 0; i < DIGEST_BYTES; i++) snprintf(hash.text + 2 * i, 3, "%02x", digest[i]);
    return hash;
}

keel_status sha256_of_bytes(const void *bytes, size_t count, sha256 *hash, keel_error *error) {
    unsigned char digest[DIGEST_BYTES];
    if (!EVP_Digest(bytes, count, digest, NULL, EVP_sha256(), NULL)) {
        return VERIFY_FAIL(error, "libcrypto cannot hash");
    }
    *hash = spell(digest);
    return KEEL_OK;
}

static keel_status hash_descriptor(EVP_MD_CTX *state, int descriptor, const char *path,
                                   sha256 *hash, uint64_t *size, keel_error *error) {
    struct stat file;
    if (fstat(descriptor, &file) != 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    if (!S_ISREG(file.st_mode)) return VERIFY_FAIL(error, "%s is not a regular file", path);
    unsigned char piece[1 << 16], digest[DIGEST_BYTES];
    bool hashing = EVP_DigestInit_ex(state, EVP_sha256(), NULL);
    for (*size = 0; hashing;) {
        const ssize_t count = read(descriptor, piece, sizeof piece);
        if (count < 0) return VERIFY_FAIL_ERRNO(error, "read", path);
        if (count == 0) break;
        hashing = EVP_DigestUpdate(state, piece, (size_t)count);
        *size += (uint64_t)count;
    }
    if (!hashing || !EVP_DigestFinal_ex(state, digest, NULL)) {
        return VERIFY_FAIL(error, "libcrypto cannot hash %s", path);
    }
    *hash = spell(digest);
    return KEEL_OK;
}

keel_status sha256_of_file(const char *path, sha256 *hash, uint64_t *size, keel_error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    const keel_status status = state ? hash_descriptor(state, descriptor, path, hash, size, error)
                                     : VERIFY_FAIL_MEMORY(error);
    EVP_MD_CTX_free(state);
    close(descriptor);
    return status;
}

keel_status sha256_list_file(json_t *files, const char *role, const char *path, keel_error *error) {
    sha256 hash;
    uint64_t size;
    VERIFY_TRY(sha256_of_file(path, &hash, &size, error));
    /* Links stay as they are: in the Hugging Face cache they hold the files' names. */
    char folder[PATH_MAX] = "", absolute[2 * PATH_MAX];
    if (path[0] != '/' && !getcwd(folder, sizeof folder)) {
        return VERIFY_FAIL_ERRNO(error, "find", path);
    }
    snprintf(absolute, sizeof absolute, "%s%s%s", folder, folder[0] ? "/" : "", path);
    json_t *entry = json_pack("{ss so sI ss}", "role", role, "path", document_string(absolute),
                              "bytes", (json_int_t)size, "sha256", hash.text);
    return json_array_append_new(files, entry) == 0 ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

static int compare_hashes(const void *a, const void *b) {
    return memcmp(a, b, SHA256_DIGITS);
}

keel_status sha256_of_role(const json_t *files, const char *role, sha256 *hash, keel_error *error) {
    sha256 *lines = calloc(json_array_size(files) + 1, sizeof *lines);
    if (!lines) return VERIFY_FAIL_MEMORY(error);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        if (strcmp(document_text(file, "role"), role) != 0) continue;
        snprintf(lines[count++].text, sizeof lines->text, "%s", document_text(file, "sha256"));
    }
    *hash = lines[0];
    qsort(lines, count, sizeof *lines, compare_hashes);
    for (size_t i = 0; i < count; i++) lines[i].text[SHA256_DIGITS] = '\n';
    const keel_status status =
        count > 1 ? sha256_of_bytes(lines, count * sizeof *lines, hash, error) : KEEL_OK;
    free(lines);
    return status;
}
