#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/input.h"
#include "cli/report.h"
#include "hub/hub.h"

enum { LARGEST_TEXT = 256 << 20 };

static const flag tokenize_flags[] = {
    {"add-special-tokens", NULL, flag_on, 0, "add what the tokenizer puts around a text"},
    {0},
};

static int print_ids(const keel_tokenizer *tokenizer, const buffer *text, uint32_t flags) {
    if (byte_order_mark_length(text->data, text->length)) {
        report("warning: standard input starts with a byte order mark, which counts as text");
    }
    int32_t *tokens;
    size_t count;
    keel_error error;
    if (keel_tokenizer_encode(tokenizer, text->data, text->length, flags, &tokens, &count,
                              &error)) {
        report("standard input: %s", error.message);
        return EXIT_BAD_INPUT;
    }
    buffer line = {0};
    buffer_text(&line, "[");
    buffer_ids(&line, tokens, count);
    buffer_text(&line, "]");
    keel_free(tokens);
    return print_line(&line) ? EXIT_OK : EXIT_FAILED;
}

int command_tokenize(int argc, char **argv) {
    bool add_special = false;
    const command_syntax syntax = {
        .name = "tokenize",
        .operands = {"MODEL"},
        .description =
            "Prints the token ids of standard input as a JSON array. Every byte counts, a last\n"
            "newline too, and no BOS is added. The weights are not read, and are downloaded only\n"
            "where they share a GGUF file with the tokenizer.\n"
            "\n"
            "  printf 'Once upon a time' | keel tokenize MODEL\n",
        .groups = {{"Options", tokenize_flags, &add_special}},
    };
    const char *name;
    parse_arguments(&syntax, argc, argv, &name);

    char *path;
    keel_error error;
    if (hub_resolve_tokenizer(name, &path, &error) != KEEL_OK) return report_error(&error);
    keel_tokenizer *tokenizer;
    keel_status opened = keel_tokenizer_open(path, &tokenizer, &error);
    free(path);
    if (opened != KEEL_OK) return report_error(&error);

    buffer text = {0};
    int status = EXIT_BAD_INPUT;
    if (read_standard_input(&text, LARGEST_TEXT)) {
        status = print_ids(tokenizer, &text, add_special ? KEEL_ENCODE_ADD_SPECIAL : 0);
    }
    buffer_free(&text);
    keel_tokenizer_close(tokenizer);
    return status;
}
