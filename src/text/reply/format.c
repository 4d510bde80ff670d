#include "text/reply/format.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/options.h"
#include "base/sizes.h"
#include "text/chat/template.h"
#include "json/json.h"

enum { PROMPT_TAIL_TOKENS = 24 };

#define REFUSE(field, ...) KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, field, __VA_ARGS__)

keel_tool_format keel_chat_template_tool_format(const keel_chat_template *chat_template) {
    const char *source =
        kl_jinja_source(chat_template->tool_use ? chat_template->tool_use : chat_template->plain);
    if (!strstr(source, "tools")) return KEEL_TOOLS_GENERIC;
    if (strstr(source, KL_CALL_OPEN)) {
        if (strstr(source, "<function=")) return KEEL_TOOLS_XML;
        return strstr(source, "\"arguments\"") || strstr(source, "\\\"arguments\\\"")
                   ? KEEL_TOOLS_JSON
                   : KEEL_TOOLS_GENERIC;
    }
    return strstr(source, "<|start_header_id|>") && strstr(source, "\"parameters\": ")
               ? KEEL_TOOLS_LLAMA
               : KEEL_TOOLS_GENERIC;
}

static bool ends_with(const char *text, size_t length, const char *suffix) {
    return length >= strlen(suffix) &&
           memcmp(text + length - strlen(suffix), suffix, strlen(suffix)) == 0;
}

/* A template may leave a thought open, or close an empty one to turn thinking off. */
static keel_status find_thinking(const keel_chat_template *chat_template,
                                 const keel_reply_options *options, kl_thinking *thinking,
                                 keel_error *error) {
    *thinking = KL_THINKING_NONE;
    if (options->keep_reasoning_in_content ||
        !strstr(keel_chat_template_source(chat_template), KL_THINK_CLOSE))
        return KEEL_OK;
    const size_t count = KL_MIN(options->prompt_count, PROMPT_TAIL_TOKENS);
    char *tail;
    size_t length;
    KL_TRY(keel_tokenizer_decode(chat_template->tokenizer,
                                 options->prompt + options->prompt_count - count, count, 0, &tail,
                                 &length, error));
    while (length && kl_is_white_space(tail[length - 1])) length--;
    if (!ends_with(tail, length, KL_THINK_CLOSE))
        *thinking =
            ends_with(tail, length, KL_THINK_OPEN) ? KL_THINKING_OPEN : KL_THINKING_POSSIBLE;
    keel_free(tail);
    return KEEL_OK;
}

static keel_status parse(const char *text, const char *field, json_t **value, keel_error *error) {
    if (!text) return KEEL_OK;
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | KL_JSON_WIDE_AS_REAL;
    json_error_t cause;
    *value = kl_json_parse(text, strlen(text), flags, &cause);
    if (*value) return KEEL_OK;
    if (kl_json_lacked_memory(&cause)) return KL_FAIL_MEMORY(error);
    return REFUSE(field, "%s is not JSON: %s", field, cause.text);
}

/* Every form of call writes the name as it is. */
static bool is_tool_name(const json_t *name) {
    const char *text = json_string_value(name);
    const size_t length = json_string_length(name);
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)text[i] < ' ' || strchr("\"\\<>{", text[i])) return false;
    }
    return length && length <= KEEL_MAX_TOOL_NAME_BYTES;
}

static keel_status read_tool(kl_tool *tool, const json_t *declared, size_t index,
                             keel_error *error) {
    const json_t *function = json_object_get(json_array_get(declared, index), "function");
    const json_t *name = json_object_get(function, "name");
    if (!json_is_object(function))
        return REFUSE("tools",
                      "tools[%zu] must have a function; no other kind of tool is supported", index);
    if (!is_tool_name(name)) {
        return REFUSE("tools",
                      "tools[%zu].function.name must be a string of 1 to %d bytes with no control "
                      "character and none of \" \\ < > {",
                      index, KEEL_MAX_TOOL_NAME_BYTES);
    }
    *tool = (kl_tool){.name = json_string_value(name),
                      .parameters = json_object_get(function, "parameters"),
                      .strict = json_is_true(json_object_get(function, "strict"))};
    snprintf(tool->schema_name, sizeof tool->schema_name, "tools[%zu].function.parameters", index);
    if (json_is_null(tool->parameters)) tool->parameters = NULL;
    return KEEL_OK;
}

static bool has_tool(const keel_reply_format *format, const char *name) {
    for (size_t i = 0; i < format->tool_count; i++) {
        assert(format->tools[i].name);
        if (strcmp(format->tools[i].name, name) == 0) return true;
    }
    return false;
}

static bool is_allowed(const keel_reply_options *options, const char *name) {
    for (size_t i = 0; i < options->allowed_tool_count; i++) {
        if (strcmp(options->allowed_tools[i], name) == 0) return true;
    }
    return !options->allowed_tool_count;
}

/* Of two tools with one name, the first counts. */
static keel_status read_tools(keel_reply_format *format, const keel_reply_options *options,
                              keel_error *error) {
    KL_TRY(parse(options->tools, "tools", &format->declared, error));
    const size_t count = json_array_size(format->declared);
    if ((format->declared && !json_is_array(format->declared)) || count > KEEL_MAX_TOOLS ||
        options->allowed_tool_count > KEEL_MAX_TOOLS)
        return REFUSE("tools", "tools must be a list of at most %d", KEEL_MAX_TOOLS);
    format->tools = calloc(count + 1, sizeof *format->tools);
    if (!format->tools) return KL_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        kl_tool *tool = &format->tools[format->tool_count];
        KL_TRY(read_tool(tool, format->declared, i, error));
        if (is_allowed(options, tool->name) && !has_tool(format, tool->name)) format->tool_count++;
    }
    for (size_t i = 0; i < options->allowed_tool_count; i++) {
        if (!has_tool(format, options->allowed_tools[i]))
            return REFUSE("tool_choice", "tool_choice names '%.200s', which is not among the tools",
                          options->allowed_tools[i]);
    }
    if (format->calls_required && !count)
        return REFUSE("tool_choice", "tool_choice asks for a call, but there are no tools");
    return KEEL_OK;
}

static keel_status compile_grammar(keel_reply_format *format, const keel_tokenizer *tokenizer,
                                   const keel_reply_options *options, keel_error *error) {
    const bool budgeted = options->limit_thinking && format->thinking != KL_THINKING_NONE;
    if (!format->tool_count && !options->answer && !budgeted) return KEEL_OK;
    json_t *answer = NULL;
    KL_TRY(parse(options->answer, "answer", &answer, error));
    json_t *parts = kl_reply_grammar(format, answer, options);
    char *source = parts ? kl_json_print(parts, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
    json_decref(parts);
    json_decref(answer);
    if (!source) return KL_FAIL_MEMORY(error);
    const keel_status status = keel_grammar_compile(tokenizer, KEEL_GRAMMAR_PARTS, source,
                                                    strlen(source), &format->grammar, error);
    free(source);
    return status;
}

static keel_status fill_in(keel_reply_format *format, const keel_chat_template *chat_template,
                           const keel_reply_options *options, keel_error *error) {
    if (options->tool_choice > KEEL_TOOL_CHOICE_REQUIRED)
        return REFUSE("tool_choice", "tool_choice has an unknown value");
    if (options->limit_thinking && options->thinking_budget < 0)
        return REFUSE("thinking_budget", "thinking_budget must not be negative");
    if (!options->prompt || !options->prompt_count) return REFUSE("prompt", "the prompt is empty");
    format->tool_format = keel_chat_template_tool_format(chat_template);
    format->calls_required = options->tool_choice == KEEL_TOOL_CHOICE_REQUIRED;
    format->single_call = options->single_call;
    format->answer_constrained = options->answer != NULL;
    KL_TRY(find_thinking(chat_template, options, &format->thinking, error));
    KL_TRY(read_tools(format, options, error));
    KL_TRY(compile_grammar(format, chat_template->tokenizer, options, error));
    if (options->tool_choice == KEEL_TOOL_CHOICE_NONE) format->tool_count = 0;
    return KEEL_OK;
}

keel_status keel_reply_format_create(const keel_chat_template *chat_template,
                                     const keel_reply_options *given, keel_reply_format **format,
                                     keel_error *error) {
    *format = NULL;
    keel_reply_options options = {0};
    KL_TRY(kl_copy_options(&options, sizeof options, given, error));
    keel_reply_format *created = calloc(1, sizeof *created);
    if (!created) return KL_FAIL_MEMORY(error);
    const keel_status status = fill_in(created, chat_template, &options, error);
    if (status == KEEL_OK) {
        *format = created;
    } else {
        keel_reply_format_destroy(created);
    }
    return status;
}

void keel_reply_format_destroy(keel_reply_format *format) {
    if (!format) return;
    keel_grammar_release(format->grammar);
    json_decref(format->declared);
    free(format->tools);
    free(format);
}

const keel_grammar *keel_reply_format_get_grammar(const keel_reply_format *format) {
    return format->grammar;
}
