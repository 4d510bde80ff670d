/* The input is a byte that picks the format, and then a model's reply. Its pieces must not depend
 * on how it is split. If the format's grammar allows it, each call must be whole and hold JSON. */
#include <stdio.h>

#include "fuzz.h"
#include "support/testing.h"
#include "text/chat/template.h"

/* Each holds what shows one form of tool calls. */
static const char *const templates[] = {
    "</think>", "</think> tools <tool_call> \"arguments\"",
    "</think> tools <tool_call> <function=", "</think> tools <|start_header_id|> \"parameters\": "};
static const char *const prompts[] = {"a", "<think>", "</think>"};

static const char tools[] =
    "[{\"function\": {\"name\": \"f\"}}, {\"function\": {\"name\": \"edit\", \"parameters\":"
    " {\"properties\": {\"old\": {\"type\": \"string\"}, \"all\": {\"type\": \"boolean\"},"
    "  \"tags\": {\"type\": [\"array\", \"null\"]}, \"n\": {\"type\": [\"number\", "
    "\"string\"]}}}}},"
    " {\"function\": {\"name\": \"find\", \"parameters\": {\"anyOf\": ["
    "  {\"properties\": {\"n\": {\"type\": \"number\"}, \"all\": {}}, \"required\": [\"all\"]},"
    "  {\"properties\": {\"n\": {\"type\": \"string\"}, \"old\": {}}}]}}},"
    " {\"function\": {\"name\": \"exact\", \"strict\": true, \"parameters\": {}}}]";

enum { FORMATS = KL_COUNT(templates) * KL_COUNT(prompts) * 3, CUT = 0x80 };

static keel_tokenizer *tokenizer;
static keel_reply_format *formats[FORMATS];
static keel_matcher *matchers[FORMATS];

static void create_format(size_t index) {
    const char *source = templates[index % KL_COUNT(templates)];
    const char *prompt = prompts[index / KL_COUNT(templates) % KL_COUNT(prompts)];
    const size_t variant = index / KL_COUNT(templates) / KL_COUNT(prompts);
    keel_reply_options options = {.size = sizeof options,
                                  .tools = tools,
                                  .tool_choice = variant == 1 ? KEEL_TOOL_CHOICE_REQUIRED
                                                              : KEEL_TOOL_CHOICE_AUTO,
                                  .answer = variant == 2 ? "{\"json\": {}}" : NULL,
                                  .single_call = variant == 2};
    keel_error error;
    keel_chat_template *chat_template;
    int32_t *tokens;
    FUZZ_MUST(kl_chat_template_compile(source, strlen(source), tokenizer, &chat_template, &error));
    FUZZ_MUST(keel_tokenizer_encode(tokenizer, prompt, strlen(prompt), 0, &tokens,
                                    &options.prompt_count, &error));
    options.prompt = tokens;
    FUZZ_MUST(keel_reply_format_create(chat_template, &options, &formats[index], &error));
    FUZZ_MUST(keel_matcher_create(keel_reply_format_get_grammar(formats[index]), NULL,
                                  &matchers[index], &error));
    keel_free(tokens);
    keel_chat_template_close(chat_template);
}

void fuzz_set_up(void) {
    static const char json_call[] =
        "<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"old\": \"}\\\" é\"}}\n</tool_call>";
    static const char *const calls[] = {
        json_call, json_call,
        "<tool_call>\n<function=edit>\n<parameter=old>\n a\"\n</parameter>\n<parameter=tags>\n[1]\n"
        "</parameter>\n<parameter=n>\n1.5\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n"
        "<function=find>\n<parameter=n>\n1\n</parameter>\n<parameter=old>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        "{\"name\": \"f\", \"parameters\": {\"a\": [{}]}}"};
    static const char *const thoughts[] = {"<think>\nhm\n</think>\n\n", "hm\n</think>\n\n", ""};
    tokenizer = fuzz_open_tokenizer();
    for (size_t i = 0; i < FORMATS; i++) {
        create_format(i);
        char seed[512];
        const int length = snprintf(seed, sizeof seed, "%c%s%s", (int)i,
                                    thoughts[i / KL_COUNT(templates) % KL_COUNT(prompts)],
                                    calls[i % KL_COUNT(templates)]);
        fuzz_seed(seed, (size_t)length);
    }
}

/* The pieces joined, with a label wherever their kind changes. */
typedef struct transcript {
    kl_buffer text;
    keel_reply_piece_kind last;
    size_t arguments_start;
    bool in_call, has_bad_arguments;
} transcript;

static void write_down(void *argument, const keel_reply_piece *piece) {
    transcript *out = argument;
    const bool belongs_to_call =
        piece->kind == KEEL_PIECE_ARGUMENTS || piece->kind == KEEL_PIECE_CALL_END;
    assert(out->in_call || !belongs_to_call);
    if (piece->kind == KEEL_PIECE_CALL_END) {
        out->has_bad_arguments |= !fuzz_is_json(out->text.data + out->arguments_start,
                                                out->text.length - out->arguments_start);
    }
    if (!out->text.length || piece->kind != out->last) {
        kl_buffer_append(&out->text, (const char[]){'\xff', (char)piece->kind}, 2);
        out->arguments_start = out->text.length;
    }
    kl_buffer_append(&out->text, piece->text, piece->length);
    out->in_call = piece->kind == KEEL_PIECE_CALL || piece->kind == KEEL_PIECE_ARGUMENTS;
    out->last = piece->kind;
}

static transcript parse(const keel_reply_format *format, const char *reply, size_t length, bool cut,
                        int32_t longest_step) {
    keel_error error;
    transcript out = {0};
    keel_reply_parser *parser;
    uint64_t random = length;
    FUZZ_MUST(keel_reply_parser_create(format, write_down, &out, &parser, &error));
    for (size_t at = 0, step; at < length; at += step) {
        step = (size_t)test_random_between(&random, 1, longest_step);
        step = KL_MIN(step, length - at);
        FUZZ_MUST(keel_reply_parser_push(parser, reply + at, step, &error));
    }
    FUZZ_MUST(keel_reply_parser_finish(parser, cut, &error));
    keel_reply_parser_destroy(parser);
    return out;
}

static bool grammar_allows(keel_matcher *matcher, const char *reply, size_t length) {
    keel_error error;
    int32_t *tokens;
    size_t count, taken = 0;
    FUZZ_MUST(keel_tokenizer_encode(tokenizer, reply, length, 0, &tokens, &count, &error));
    keel_matcher_reset(matcher);
    while (taken < count && keel_matcher_accept(matcher, tokens[taken], NULL) == KEEL_OK) taken++;
    keel_free(tokens);
    return taken == count && keel_matcher_is_complete(matcher);
}

void fuzz_one(const char *data, size_t size) {
    if (!size || !fuzz_is_utf8(data + 1, size - 1)) return;
    const size_t index = ((unsigned char)*data & (CUT - 1)) % FORMATS, length = size - 1;
    const bool cut = (unsigned char)*data & CUT;
    const char *reply = data + 1;
    const transcript whole = parse(formats[index], reply, length, cut, INT32_MAX),
                     by_bytes = parse(formats[index], reply, length, cut, 1),
                     by_words = parse(formats[index], reply, length, cut, 12);
    assert(fuzz_same(&whole.text, &by_bytes.text) && fuzz_same(&whole.text, &by_words.text));
    if (!cut && (whole.has_bad_arguments || whole.in_call)) {
        assert(!grammar_allows(matchers[index], reply, length));
    }
    free(whole.text.data);
    free(by_bytes.text.data);
    free(by_words.text.data);
}
