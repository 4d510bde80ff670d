#include "tiny_tokenizer.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char byte_level_json[] =
    "{`added_tokens`: [{`id`: 263, `content`: `<|end|>`, `special`: true, `normalized`: false},\n"
    "  {`id`: 264, `content`: `<think>`, `special`: false, `normalized`: false}],\n"
    " `normalizer`: {`type`: `NFC`},\n"
    " `pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: [\n"
    "  {`type`: `Split`, `behavior`: `Isolated`, `invert`: false, `pattern`:\n"
    "   {`Regex`: ` ?\\\\p{L}+|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+`}},\n"
    "  {`type`: `ByteLevel`, `add_prefix_space`: false, `use_regex`: false}]},\n"
    " `post_processor`: {`type`: `ByteLevel`},\n"
    " `decoder`: {`type`: `ByteLevel`},\n"
    " `model`: {`type`: `BPE`, `dropout`: null, `ignore_merges`: false,\n"
    "  `vocab`: {BYTES `ab`: 256, `abc`: 257, `ĠĠ`: 258, `goĠE`: 259, `ND`: 260, `!x`: 261,\n"
    "   `ok`: 262},\n"
    "  `merges`: [[`a`, `b`], [`ab`, `c`], [`Ġ`, `Ġ`]]}}";

const char fallback_json[] =
    "{`added_tokens`: [{`id`: 256, `content`: `<unk>`, `special`: true, `normalized`: false},\n"
    "  {`id`: 257, `content`: `<s>`, `special`: true, `normalized`: false},\n"
    "  {`id`: 264, `content`: `</s>`, `special`: true, `normalized`: true}],\n"
    " `normalizer`: {`type`: `Sequence`, `normalizers`: [{`type`: `Prepend`, `prepend`: `▁`},\n"
    "  {`type`: `Replace`, `pattern`: {`String`: ` `}, `content`: `▁`}]},\n"
    " `pre_tokenizer`: null,\n"
    " `post_processor`: {`type`: `TemplateProcessing`,\n"
    "  `single`: [{`SpecialToken`: {`id`: `<s>`}}, {`Sequence`: {`id`: `A`}}],\n"
    "  `special_tokens`: {`<s>`: {`ids`: [257]}}},\n"
    " `decoder`: {`type`: `Sequence`, `decoders`: [\n"
    "  {`type`: `Replace`, `pattern`: {`String`: `▁`}, `content`: ` `}, {`type`: `ByteFallback`},\n"
    "  {`type`: `Fuse`}, {`type`: `Strip`, `content`: ` `, `start`: 1, `stop`: 0}]},\n"
    " `model`: {`type`: `BPE`, `unk_token`: `<unk>`, `byte_fallback`: true, `fuse_unk`: true,\n"
    "  `vocab`: {FALLBACK `<unk>`: 256, `<s>`: 257, `▁`: 258, `a`: 259, `b`: 260, `▁a`: 261,\n"
    "   `▁ab`: 262, `ba`: 263},\n"
    "  `merges`: [`▁ a`, `▁a b`, `b a`]}}";

int create_folder(void **state) {
    kl_path *folder = test_allocate(1, sizeof *folder);
    const char *parent = getenv("TMPDIR");
    *folder = kl_path_join(parent ? parent : "/tmp", "keel-tokenizer-XXXXXX");
    *state = folder;
    return mkdtemp(folder->text) ? 0 : -1;
}

void empty_folder(const kl_path *folder) {
    DIR *listing = opendir(folder->text);
    if (!listing) abort();
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

int remove_folder(void **state) {
    kl_path *folder = *state;
    empty_folder(folder);
    const int result = rmdir(folder->text);
    free(folder);
    return result;
}

static void write_byte_alphabet(FILE *file) {
    unsigned next_spare = 0x100;
    for (unsigned byte = 0; byte < 256; byte++) {
        const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        fprintf(file, "\"\\u%04X\":%u,", printable ? byte : next_spare++, byte);
    }
}

void write_json_file(const kl_path *folder, const char *name, const char *json) {
    const kl_path path = kl_path_join(folder->text, name);
    unlink(path.text);
    FILE *file = fopen(path.text, "wb");
    if (!file) abort();
    while (*json) {
        if (strncmp(json, "BYTES", 5) == 0) {
            write_byte_alphabet(file);
            json += 5;
        } else if (strncmp(json, "FALLBACK", 8) == 0) {
            for (unsigned byte = 0; byte < 256; byte++)
                fprintf(file, "\"<0x%02X>\":%u,", byte, byte);
            json += 8;
        } else {
            fputc(*json == '`' ? '"' : *json, file);
            json++;
        }
    }
    assert_int_equal(fclose(file), 0);
}

void write_tokenizer(const kl_path *folder, const char *json, const char *from, const char *to) {
    char edited[4096];
    if (from) {
        const char *found = strstr(json, from);
        if (!found) abort();
        snprintf(edited, sizeof edited, "%.*s%s%s", (int)(found - json), json, to,
                 found + strlen(from));
    }
    write_json_file(folder, "tokenizer.json", from ? edited : json);
}

keel_tokenizer *open_tokenizer(const kl_path *folder, const char *json, const char *from,
                               const char *to) {
    write_tokenizer(folder, json, from, to);
    keel_error error;
    keel_tokenizer *tokenizer;
    assert_ok(keel_tokenizer_open(folder->text, &tokenizer, &error));
    return tokenizer;
}
