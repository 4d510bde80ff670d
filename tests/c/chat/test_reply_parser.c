/* Scripted replies in every format, however they are split or cut. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "text/reply/format.h"
#include "tokenizer/tiny_tokenizer.h"

#define JSON_CALL(name, arguments)                                                                 \
    "<tool_call>\n{\"name\": \"" name "\", \"arguments\": " arguments "}\n</tool_call>"
#define XML_CALL(name, values)                                                                     \
    "<tool_call>\n<function=" name ">\n" values "</function>\n</tool_call>"
#define VALUE(name, text) "<parameter=" name ">\n" text "\n</parameter>\n"
#define LLAMA_CALL(name, arguments) "{\"name\": \"" name "\", \"parameters\": " arguments "}"
#define AWKWARD "{\"old\": \"}\\\" </tool_call> \\\\\", \"tags\": [{}]}"

static const char SCHEMA[] =
    "{\"properties\": {\"old\": {\"type\": \"string\"}, \"zip\": {\"$ref\": \"#/$defs/zip\"},"
    " \"tags\": {\"anyOf\": [{\"type\": \"array\"}, {\"type\": \"null\"}]},"
    " \"note\": {\"type\": [\"string\", \"null\"]}, \"all\": {\"type\": \"boolean\"},"
    " \"cache\": {\"enum\": [\"None\", \"True\", null, false]}},"
    " \"$defs\": {\"zip\": {\"type\": \"string\"}}}";

static const char BRANCHES[] =
    "{\"anyOf\": [{\"properties\": {\"id\": {\"type\": \"integer\"}, \"row\": {\"type\": "
    "\"string\"}},"
    "  \"required\": [\"row\"]},"
    " {\"properties\": {\"id\": {\"type\": \"string\"}, \"name\": {\"type\": \"string\"}}}]}";

/* Pieces are written down joined, with a label wherever their kind changes. */
typedef struct script {
    const char *reply, *pieces; /* `pieces` is NULL if all of it is content or all is thought */
} script;

typedef struct transcript {
    char text[8192];
    size_t length;
    keel_reply_piece_kind last;
} transcript;

static void append(transcript *out, const char *text, size_t length) {
    assert_true(out->length + length < sizeof out->text);
    memcpy(out->text + out->length, text, length);
    out->length += length;
}

static void write_down(void *argument, const keel_reply_piece *piece) {
    static const char *const LABELS[] = {"[think]", "[say]", "[call]", "", "[end]"};
    transcript *out = argument;
    if (!out->length || piece->kind != out->last)
        append(out, LABELS[piece->kind], strlen(LABELS[piece->kind]));
    append(out, piece->text, piece->length);
    out->last = piece->kind;
}

/* Pushes the first `split` bytes, and then the rest `step` at a time. */
static transcript parse(const keel_reply_format *format, const char *reply, size_t length, bool cut,
                        size_t split, size_t step) {
    keel_error error;
    transcript out = {0};
    keel_reply_parser *parser;
    assert_ok(keel_reply_parser_create(format, write_down, &out, &parser, &error));
    assert_ok(keel_reply_parser_push(parser, reply, split, &error));
    for (size_t at = split; at < length; at += step)
        assert_ok(keel_reply_parser_push(parser, reply + at, KL_MIN(step, length - at), &error));
    assert_ok(keel_reply_parser_finish(parser, cut, &error));
    keel_reply_parser_destroy(parser);
    return out;
}

static transcript parse_whole_and_by_bytes(const keel_reply_format *format, const char *reply,
                                           size_t length, bool cut) {
    const transcript whole = parse(format, reply, length, cut, length, 1),
                     by_bytes = parse(format, reply, length, cut, 0, 1);
    assert_string_equal(by_bytes.text, whole.text);
    return whole;
}

static void check(keel_reply_format format, const script *scripts, size_t count) {
    for (const script *each = scripts; each < scripts + count; each++) {
        const size_t length = strlen(each->reply);
        transcript unchanged = {0};
        const bool thinks = format.thinking == KL_THINKING_OPEN;
        write_down(&unchanged,
                   &(keel_reply_piece){thinks ? KEEL_PIECE_REASONING : KEEL_PIECE_CONTENT,
                                       each->reply, length});
        for (size_t at = 0; at <= length; at++) {
            const transcript split = parse(&format, each->reply, length, false, at, length);
            assert_string_equal(split.text, each->pieces ? each->pieces : unchanged.text);
            parse_whole_and_by_bytes(&format, each->reply, at, false);
            parse_whole_and_by_bytes(&format, each->reply, at, true);
        }
    }
}

static kl_tool tools[] = {{.name = "edit", .schema_name = "edit"},
                          {.name = "find", .schema_name = "find"},
                          {.name = "f", .schema_name = "f"},
                          {.name = "exact", .schema_name = "exact", .strict = true}};
static keel_tokenizer *tokenizer;
enum { FORMATS = KEEL_TOOLS_LLAMA + 1 };
static keel_grammar *grammars[FORMATS];

static keel_reply_format format_of(keel_tool_format calls, kl_thinking thinking) {
    return (keel_reply_format){.thinking = thinking,
                               .tool_format = calls,
                               .tools = tools,
                               .tool_count = KL_COUNT(tools),
                               .grammar = grammars[calls]};
}

static int set_up(void **state) {
    create_folder(state);
    tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    tools[0].parameters = json_loads(SCHEMA, 0, NULL);
    tools[1].parameters = json_loads(BRANCHES, 0, NULL);
    for (size_t i = 0; i < FORMATS; i++) {
        const keel_reply_format format = format_of((keel_tool_format)i, KL_THINKING_NONE);
        json_t *parts = kl_reply_grammar(&format, NULL, &(keel_reply_options){0});
        char *source = json_dumps(parts, 0);
        keel_error error;
        assert_ok(keel_grammar_compile(tokenizer, KEEL_GRAMMAR_PARTS, source, strlen(source),
                                       &grammars[i], &error));
        free(source);
        json_decref(parts);
    }
    return 0;
}

static int tear_down(void **state) {
    for (size_t i = 0; i < FORMATS; i++) keel_grammar_release(grammars[i]);
    keel_tokenizer_close(tokenizer);
    for (size_t i = 0; i < KL_COUNT(tools); i++) json_decref(tools[i].parameters);
    return remove_folder(state);
}

static void json_calls(void **state) {
    (void)state;
    static const script scripts[] = {
        {JSON_CALL("edit", AWKWARD), "[call]edit" AWKWARD "[end]"},
        {"Both.\n\n" JSON_CALL("f", "{}") "\n" JSON_CALL("f", "{\"a\": 1}") "\nDone.",
         "[say]Both.[call]f{}[end][call]f{\"a\": 1}[end][say]Done."},
        {"<tool_call>{\"name\":\"f\",\"arguments\":{}}</tool_call>", "[call]f{}[end]"},
        {"The <tool_call> tag opens a call.\n", NULL},
        {"It ends in <tool_call>", NULL},
        {JSON_CALL("unknown", "{}"), NULL},
        {"<think>This model does not.</think>", NULL},
    };
    check(format_of(KEEL_TOOLS_JSON, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
    check(format_of(KEEL_TOOLS_GENERIC, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
}

static void xml_values_keep_their_text_and_get_their_type(void **state) {
    (void)state;
    static const script scripts[] = {
        {XML_CALL("edit", VALUE("old", "  x = 1\n") VALUE("zip", "00123") VALUE("tags", "[1,2]")),
         "[call]edit{\"old\": \"  x = 1\\n\", \"zip\": \"00123\", \"tags\": [1,2]}[end]"},
        {XML_CALL("edit", VALUE("tags", "None") VALUE("zip", "123") VALUE("old", "")),
         "[call]edit{\"tags\": null, \"zip\": \"123\", \"old\": \"\"}[end]"},
        {XML_CALL("edit", VALUE("old", "a </parameter> b\n</parameter> \"\\\x01")),
         "[call]edit{\"old\": \"a </parameter> b\\n</parameter> \\\"\\\\\\u0001\"}[end]"},
        {XML_CALL("edit", VALUE("note", "12") VALUE("all", "True") VALUE("other", "1.5")),
         "[call]edit{\"note\": \"12\", \"all\": true, \"other\": 1.5}[end]"},
        {XML_CALL("edit", VALUE("other", "1") VALUE("all", "5") VALUE("zip", "1")),
         "[call]edit{\"other\": 1, \"all\": 5, \"zip\": \"1\"}[end]"},
        {XML_CALL("edit", "<parameter=old>\n</parameter>\n<parameter=note>\n</parameter>\n" VALUE(
                              "zip", "</parameter>1")),
         "[call]edit{\"old\": \"\", \"note\": \"\", \"zip\": \"</parameter>1\"}[end]"},
        {"Both.\n\n" XML_CALL("f", "") "\n" XML_CALL("f", VALUE("a", "b")),
         "[say]Both.[call]f{}[end][call]f{\"a\": \"b\"}[end]"},
        {"The <tool_call> tag opens a call.", NULL},
        {XML_CALL("unknown", ""), NULL},
    };
    check(format_of(KEEL_TOOLS_XML, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
}

static void pythons_words_are_json_unless_the_schema_singles_them_out(void **state) {
    (void)state;
    static const script scripts[] = {
        {XML_CALL("edit", VALUE("cache", "None") VALUE("note", "None")),
         "[call]edit{\"cache\": \"None\", \"note\": null}[end]"},
        {XML_CALL("edit", VALUE("cache", "True")), "[call]edit{\"cache\": \"True\"}[end]"},
        {XML_CALL("edit", VALUE("cache", "False")), "[call]edit{\"cache\": false}[end]"},
        {XML_CALL("edit", VALUE("cache", "null")), "[call]edit{\"cache\": null}[end]"},
    };
    check(format_of(KEEL_TOOLS_XML, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
}

static void later_parameters_choose_the_type_of_a_value(void **state) {
    (void)state;
    static const script scripts[] = {
        {XML_CALL("find", VALUE("id", "7") VALUE("row", "1")),
         "[call]find{\"id\": 7, \"row\": \"1\"}[end]"},
        {XML_CALL("find", VALUE("id", "7") VALUE("name", "1")),
         "[call]find{\"id\": \"7\", \"name\": \"1\"}[end]"},
        {XML_CALL("find", VALUE("id", "7")), "[call]find{\"id\": \"7\"}[end]"},
    };
    check(format_of(KEEL_TOOLS_XML, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
}

static void a_value_waits_for_no_text_that_cannot_change_it(void **state) {
    (void)state;
    static const script scripts[] = {
        {"<tool_call>\n<function=edit>\n" VALUE("note", "null"), "[call]edit{\"note\": null"},
        {"<tool_call>\n<function=find>\n" VALUE("id", "7") "<parameter=row>\nab",
         "[call]find{\"id\": 7, \"row\": \"ab"},
        {"<tool_call>\n<function=find>\n" VALUE("id", "7") "<parameter=name>\nab",
         "[call]find{\"id\": \"7\", \"name\": \"ab"},
    };
    const keel_reply_format format = format_of(KEEL_TOOLS_XML, KL_THINKING_NONE);
    for (const script *each = scripts; each < scripts + KL_COUNT(scripts); each++) {
        keel_error error;
        transcript out = {0};
        keel_reply_parser *parser;
        assert_ok(keel_reply_parser_create(&format, write_down, &out, &parser, &error));
        assert_ok(keel_reply_parser_push(parser, each->reply, strlen(each->reply), &error));
        assert_string_equal(out.text, each->pieces);
        assert_ok(keel_reply_parser_finish(parser, true, &error));
        assert_string_equal(out.text, each->pieces);
        keel_reply_parser_destroy(parser);
    }
}

static void llama_calls(void **state) {
    (void)state;
    static const script scripts[] = {
        {LLAMA_CALL("edit", AWKWARD), "[call]edit" AWKWARD "[end]"},
        {LLAMA_CALL("f", "{}") "; " LLAMA_CALL("f", "{}"), "[call]f{}[end][call]f{}[end]"},
        {"{\"type\": \"function\", \"name\": \"f\", \"parameters\": {}}", "[call]f{}[end]"},
        {"{\"name\": \"f\", \"age\": 3}", NULL},
        {LLAMA_CALL("unknown", "{}"), NULL},
    };
    check(format_of(KEEL_TOOLS_LLAMA, KL_THINKING_NONE), scripts, KL_COUNT(scripts));
}

static void beside_a_format_a_llama_call_must_follow_its_schema(void **state) {
    (void)state;
    static const script scripts[] = {
        {LLAMA_CALL("edit", AWKWARD) "; " LLAMA_CALL("f", "{}"),
         "[call]edit" AWKWARD "[end][call]f{}[end]"},
        {LLAMA_CALL("edit", "{\"old\": 1}"), NULL},
        {LLAMA_CALL("f", "{}, \"more\": 1"), NULL},
    };
    keel_reply_format format = format_of(KEEL_TOOLS_LLAMA, KL_THINKING_NONE);
    format.answer_constrained = true;
    check(format, scripts, KL_COUNT(scripts));
}

static void thoughts(void **state) {
    (void)state;
    static const script scripts[] = {
        {"<think>\na < b\n</think>\n\n 4 </think>", "[think]a < b[say] 4 </think>"},
        {"\n<think>\n\n</think>\n\n\n4", "[say]\n4"},
        {"<think>unfinished </thin", "[think]unfinished </thin"},
        {"<think>hm</think>" JSON_CALL("f", "{}"), "[think]hm[call]f{}[end]"},
        {" <thinker> <think>", NULL},
    };
    check(format_of(KEEL_TOOLS_JSON, KL_THINKING_POSSIBLE), scripts, KL_COUNT(scripts));
}

static void a_call_in_a_thought_counts_only_if_whole_and_last(void **state) {
    (void)state;
    static const script json[] = {
        {"hm\n" JSON_CALL("f", "{}") "\n</think>\n\n", "[think]hm[call]f{}[end]"},
        {"hm\n" JSON_CALL("f", "{}"), "[think]hm[call]f{}[end]"},
        {JSON_CALL("f", "{}") "</think>No.", "[think]" JSON_CALL("f", "{}") "[say]No."},
        {JSON_CALL("f", "{}") "</think>" JSON_CALL("edit", "{}"),
         "[think]" JSON_CALL("f", "{}") "[call]edit{}[end]"},
        {JSON_CALL("f", "{}") " or not", NULL},
        {JSON_CALL("f", "{broken}"), NULL},
        {JSON_CALL("unknown", "{}"), NULL},
        {JSON_CALL("exact", "{}"), NULL},
        {"<tool_call>\n{\"name\": \"f\", \"arguments\": {}", NULL},
    };
    static const script xml[] = {
        {"hm\n\n" XML_CALL("f", VALUE("a", "1")) "\n</think>", "[think]hm[call]f{\"a\": 1}[end]"},
        {XML_CALL("find", VALUE("id", "7") "\n" VALUE("row", "a")),
         "[call]find{\"id\": 7, \"row\": \"a\"}[end]"},
        {"<tool_call>\n<function=f>\n</think>", "[think]<tool_call>\n<function=f>"},
        {"<tool_call>\n<function=f>\n<parameter=a>\nx</think>" XML_CALL("f", VALUE("a", "1")),
         "[think]<tool_call>\n<function=f>\n<parameter=a>\nx[call]f{\"a\": 1}[end]"},
    };
    check(format_of(KEEL_TOOLS_JSON, KL_THINKING_OPEN), json, KL_COUNT(json));
    check(format_of(KEEL_TOOLS_XML, KL_THINKING_OPEN), xml, KL_COUNT(xml));
}

static void a_thought_has_only_so_many_calls_tried(void **state) {
    (void)state;
    static const char discarded[] = JSON_CALL("f", "{}") " No. ", last[] = JSON_CALL("f", "{}");
    const keel_reply_format format = format_of(KEEL_TOOLS_JSON, KL_THINKING_OPEN);
    for (int count = KL_MOST_DRAFTS - 1; count <= KL_MOST_DRAFTS; count++) {
        transcript reply = {0};
        for (int i = 0; i < count; i++) append(&reply, discarded, strlen(discarded));
        append(&reply, last, strlen(last));
        const transcript pieces =
            parse_whole_and_by_bytes(&format, reply.text, reply.length, false);
        if (count < KL_MOST_DRAFTS) {
            assert_int_equal(pieces.last, KEEL_PIECE_CALL_END);
        } else {
            assert_string_equal(pieces.text + strlen("[think]"), reply.text);
        }
    }
}

static void a_cut_call_gives_the_start_of_its_pieces(void **state) {
    (void)state;
    static const char *const calls[] = {
        [KEEL_TOOLS_GENERIC] = JSON_CALL("edit", AWKWARD),
        [KEEL_TOOLS_JSON] = JSON_CALL("f", "{}") "\n" JSON_CALL("edit", AWKWARD),
        [KEEL_TOOLS_XML] = XML_CALL("edit", VALUE("old", "a\nb") VALUE("tags", "[1, 2]")),
        [KEEL_TOOLS_LLAMA] = LLAMA_CALL("f", "{}") "; " LLAMA_CALL("edit", AWKWARD)};
    for (size_t i = 0; i < KL_COUNT(calls); i++) {
        keel_reply_format format = format_of((keel_tool_format)i, KL_THINKING_POSSIBLE);
        format.calls_required = true;
        const transcript whole =
            parse_whole_and_by_bytes(&format, calls[i], strlen(calls[i]), true);
        assert_int_equal(whole.last, KEEL_PIECE_CALL_END);
        assert_string_equal(parse_whole_and_by_bytes(&format, "<think", 6, true).text, "");
        for (size_t length = 0; length < strlen(calls[i]); length++) {
            const transcript cut = parse_whole_and_by_bytes(&format, calls[i], length, true);
            assert_int_equal(strncmp(cut.text, whole.text, cut.length), 0);
        }
    }
}

static size_t count_payload(const char *text) {
    size_t count = 0;
    for (; *text; text++) count += *text == 'Z';
    return count;
}

static void no_text_vanishes_from_a_jumble_of_markup(void **state) {
    (void)state;
    /* clang-format off */
    static const char *const fragments[] = {
        "Z", "Z", "\n", " ", "\"", "\\", "{", "}", ";", "<think>", "</think>", "<tool_call>",
        "</tool_call>", "}\n</tool_call>", "<tool_call>\n{\"name\": \"f\", \"arguments\": {",
        "<tool_call>\n<function=edit>\n", "<parameter=old>\n", "<parameter=tags>", "</parameter>",
        "\n</parameter>\n", "</function>\n", "{\"name\": \"f\", \"parameters\": {"};
    /* clang-format on */
    uint64_t random = 1;
    for (int round = 0; round < 6000; round++) {
        const keel_reply_format format =
            format_of((keel_tool_format)(round % 4), (kl_thinking)(round % 3));
        transcript reply = {0};
        for (int i = 0; i < 12; i++) {
            random = random * UINT64_C(6364136223846793005) + 1;
            const char *fragment = fragments[(random >> 33) % KL_COUNT(fragments)];
            append(&reply, fragment, strlen(fragment));
        }
        const transcript pieces =
            parse_whole_and_by_bytes(&format, reply.text, reply.length, round % 5 == 0);
        assert_int_equal(count_payload(pieces.text), count_payload(reply.text));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_calls),
        cmocka_unit_test(xml_values_keep_their_text_and_get_their_type),
        cmocka_unit_test(pythons_words_are_json_unless_the_schema_singles_them_out),
        cmocka_unit_test(later_parameters_choose_the_type_of_a_value),
        cmocka_unit_test(a_value_waits_for_no_text_that_cannot_change_it),
        cmocka_unit_test(llama_calls),
        cmocka_unit_test(beside_a_format_a_llama_call_must_follow_its_schema),
        cmocka_unit_test(thoughts),
        cmocka_unit_test(a_call_in_a_thought_counts_only_if_whole_and_last),
        cmocka_unit_test(a_thought_has_only_so_many_calls_tried),
        cmocka_unit_test(a_cut_call_gives_the_start_of_its_pieces),
        cmocka_unit_test(no_text_vanishes_from_a_jumble_of_markup),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
