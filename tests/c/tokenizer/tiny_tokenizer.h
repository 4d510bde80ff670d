/* Two small tokenizers, and a temporary folder for their files. In all JSON here ` stands for ". */
#ifndef KEEL_TESTS_TINY_TOKENIZER_H
#define KEEL_TESTS_TINY_TOKENIZER_H

#include "base/file.h"
#include "support/testing.h"

/* Laid out like Qwen's. Ids below 256 are the bytes. */
extern const char byte_level_json[];
enum { B_AB = 256, B_ABC, B_TWO_SPACES, B_GO_E, B_ND, B_BANG_X, B_OK, B_END, B_THINK, B_SIZE };

/* Laid out like Llama 2's. Ids below 256 are the fallback bytes. */
extern const char fallback_json[];
enum { F_UNK = 256, F_BOS, F_SPACE, F_A, F_B, F_SPACE_A, F_SPACE_AB, F_BA, F_EOS, F_SIZE };

/* cmocka's group fixtures. They make `*state` a kl_path. */
int create_folder(void **state);
int remove_folder(void **state);

void empty_folder(const kl_path *folder);
void write_json_file(const kl_path *folder, const char *name, const char *json);

/* Writes tokenizer.json, with `to` for the first `from` unless that is NULL. The word BYTES or
 * FALLBACK in `json` stands for the first 256 entries of the vocabulary. */
void write_tokenizer(const kl_path *folder, const char *json, const char *from, const char *to);

/* Writes it likewise, and opens the folder. */
keel_tokenizer *open_tokenizer(const kl_path *folder, const char *json, const char *from,
                               const char *to);

/* An array of ids and its length, as two arguments. */
#define IDS(...) (const int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t)

#endif
