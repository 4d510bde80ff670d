/* libFuzzer's entry points, and the helpers of fuzz.h. libFuzzer passes no state of ours around,
 * so the fuzzers keep theirs in static variables. */
#include "fuzz.h"

#include <stdio.h>
#include <unistd.h>
#include <utf8proc.h>
#include <xxhash.h>

#include "json_mutator.h"
#include "tokenizer/tiny_tokenizer.h"

static const char *seed_folder;
static void *folder;

static void remove_files(void) {
    remove_folder(&folder);
}

int LLVMFuzzerInitialize(const int *count, char ***arguments);
int LLVMFuzzerInitialize(const int *count, char ***arguments) {
    static const char seeds[] = "--seeds=", dictionary[] = "-dict=";
    for (int i = 1; i < *count; i++) {
        const char *word = (*arguments)[i];
        if (strncmp(word, seeds, strlen(seeds)) == 0) seed_folder = word + strlen(seeds);
        if (strncmp(word, dictionary, strlen(dictionary)) == 0) {
            json_mutator_load_words(word + strlen(dictionary));
        }
    }
    if (create_folder(&folder) != 0 || atexit(remove_files) != 0) abort();
    fuzz_set_up();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_one((const char *)data, size);
    return 0;
}

static void write_file(const char *path, const void *data, size_t size) {
    unlink(path); /* truncating makes some file systems wait for the disk */
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) abort();
}

void fuzz_seed(const void *data, size_t size) {
    if (!seed_folder) return;
    char name[32];
    snprintf(name, sizeof name, "seed-%016llx", (unsigned long long)fuzz_hash(data, size));
    write_file(kl_path_join(seed_folder, name).text, data, size);
}

void fuzz_seed_file(const char *path) {
    const kl_buffer file = fuzz_read(path);
    fuzz_seed(file.data, file.length);
    free(file.data);
}

void fuzz_seed_lines(const char *path) {
    static const char line_break[] = "⏎";
    const kl_buffer file = fuzz_read(path);
    for (char *rest = file.data, *line; (line = strsep(&rest, "\n"));) {
        for (char *found; (found = strstr(line, line_break));) {
            *found = '\n';
            memmove(found + 1, found + strlen(line_break), strlen(found + strlen(line_break)) + 1);
        }
        if (strncmp(line, "##", 2) != 0) fuzz_seed(line, strlen(line));
    }
    free(file.data);
}

const kl_path *fuzz_folder(void) {
    return folder;
}

kl_path fuzz_path(const char *name) {
    return kl_path_join(fuzz_folder()->text, name);
}

kl_path fuzz_write(const char *name, const void *data, size_t size) {
    const kl_path path = fuzz_path(name);
    write_file(path.text, data, size);
    return path;
}

kl_buffer fuzz_read(const char *path) {
    keel_error error;
    kl_mapping mapping;
    FUZZ_MUST(kl_mapping_open(path, &mapping, &error));
    kl_buffer copy = {0};
    if (!kl_buffer_append(&copy, mapping.data, mapping.size)) abort();
    kl_mapping_close(&mapping);
    return copy;
}

void fuzz_write_member(const json_t *files, const char *name) {
    const kl_path path = fuzz_path(name);
    unlink(path.text);
    const json_t *member = json_object_get(files, name);
    if (member && json_dump_file(member, path.text, JSON_ENCODE_ANY) != 0) abort();
}

bool fuzz_succeeded(keel_status status, const keel_error *error) {
    if (status == KEEL_OK) return true;
    if (status == KEEL_OUT_OF_MEMORY) fuzz_must(status, error);
    assert(error->status == status && error->message[0]);
    return false;
}

void fuzz_must(keel_status status, const keel_error *error) {
    if (status == KEEL_OK) return;
    fprintf(stderr, "status %d: %s\n", status, error->message);
    abort();
}

bool fuzz_is_utf8(const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        utf8proc_int32_t code;
        const utf8proc_ssize_t used = utf8proc_iterate((const utf8proc_uint8_t *)text + at,
                                                       (utf8proc_ssize_t)(length - at), &code);
        if (used < 0) return false;
        at += (size_t)used;
    }
    return true;
}

bool fuzz_is_json(const char *text, size_t length) {
    json_error_t cause;
    json_t *value = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &cause);
    const bool valid = value || json_error_code(&cause) == json_error_numeric_overflow ||
                       json_error_code(&cause) == json_error_null_byte_in_key;
    json_decref(value);
    return valid;
}

bool fuzz_same(const kl_buffer *a, const kl_buffer *b) {
    return a->length == b->length && (!a->length || memcmp(a->data, b->data, a->length) == 0);
}

uint64_t fuzz_hash(const char *data, size_t size) {
    return XXH3_64bits(data, size);
}

keel_tokenizer *fuzz_open_tokenizer(void) {
    static const char json[] =
        "{`added_tokens`: [{`id`: 268, `content`: `<|im_start|>`, `special`: true},\n"
        "  {`id`: 269, `content`: `<|im_end|>`, `special`: true},\n"
        "  {`id`: 270, `content`: `<think>`}, {`id`: 271, `content`: `</think>`},\n"
        "  {`id`: 272, `content`: `<tool_call>`}, {`id`: 273, `content`: `</tool_call>`}],\n"
        " `pre_tokenizer`: {`type`: `ByteLevel`, `add_prefix_space`: false},\n"
        " `decoder`: {`type`: `ByteLevel`},\n"
        " `model`: {`type`: `BPE`, `merges`: [[`a`, `b`], [`ab`, `c`]],\n"
        "  `vocab`: {BYTES `ab`: 256, `abc`: 257, `{\\``: 258, `\\`:`: 259, `\\`,\\``: 260,\n"
        "   `\\`}`: 261, `true`: 262, `12`: 263, `Ã©`: 264, `©Ã`: 265, `]}`: 266, `ĊĊ`: 267}}}";
    write_json_file(fuzz_folder(), "tokenizer_config.json", "{`eos_token`: `<|im_end|>`}");
    return open_tokenizer(fuzz_folder(), json, NULL, NULL);
}
