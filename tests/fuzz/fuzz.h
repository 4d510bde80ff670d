/* What the fuzzers share. docs/fuzzing.md says how to run them and how to add one. */
#ifndef KEEL_TESTS_FUZZ_H
#define KEEL_TESTS_FUZZ_H

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/file.h"
#include "base/sizes.h"

/* ---- What each fuzzer defines ---- */

/* Called once. It makes what every input needs, and gives fuzz_seed the first inputs. */
void fuzz_set_up(void);

/* `data` has no final NUL, so that ASan sees a read past its end. */
void fuzz_one(const char *data, size_t size);

/* ---- Seeds ---- */

void fuzz_seed(const void *data, size_t size);
void fuzz_seed_file(const char *path);

/* Each line of a file is a seed, but for comments, which start with ##. A ⏎ is a line break. */
void fuzz_seed_lines(const char *path);

/* ---- Files ---- */

/* A folder of this process's own, and a path in it. */
const kl_path *fuzz_folder(void);
kl_path fuzz_path(const char *name);

kl_path fuzz_write(const char *name, const void *data, size_t size);

/* Free the buffer's `data`, which has a final NUL. */
kl_buffer fuzz_read(const char *path);

/* Writes the member `name` of an object as the file of that name, or removes the file if there is
 * no such member. So one input, and one mutator, can stand for a whole folder. */
void fuzz_write_member(const json_t *files, const char *name);

/* ---- Checks ---- */

/* Whether `status` is KEEL_OK. If not, the error must agree with it and have a message, and must
 * not blame a lack of memory, which there never is here. */
bool fuzz_succeeded(keel_status status, const keel_error *error);

/* Ends the process with the message in a variable named `error` unless `call` gives KEEL_OK. */
#define FUZZ_MUST(call) fuzz_must(call, &error)
void fuzz_must(keel_status status, const keel_error *error);

bool fuzz_is_utf8(const char *text, size_t length);

/* Whether Jansson reads it, or stops only at what JSON allows: a huge number or a NUL in a key. */
bool fuzz_is_json(const char *text, size_t length);

bool fuzz_same(const kl_buffer *a, const kl_buffer *b);

/* A seed for choices that must be the same whenever the input is. */
uint64_t fuzz_hash(const char *data, size_t size);

/* A byte-level tokenizer with no normalizer and the control tokens of a chat, whose files are left
 * in the folder. Ids below 256 are the bytes. */
keel_tokenizer *fuzz_open_tokenizer(void);

#endif
