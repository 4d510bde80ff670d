/* The fields that say what a reply may be: tools, a format for its text, and thinking. */
#include <stdlib.h>
#include <string.h>

#include "openai/request.h"
#include "json/json.h"

static bool refuse(openai_error *error, const char *name, const char *expected) {
    return openai_fail(error, OPENAI_INVALID_VALUE, name, "%s must be %s", name, expected);
}

/* ---- The text's format, as a part of a grammar ---- */

typedef struct answer_format {
    json_t *part;
    const char *param; /* the field that asked for it */
} answer_format;

static bool set_part(answer_format *answer, const char *param, json_t *part, openai_error *error) {
    if (answer->part) {
        json_decref(part);
        return openai_fail(error, OPENAI_INVALID_VALUE, param,
                           "%s does not go with %s: a reply has one format", param, answer->param);
    }
    *answer = (answer_format){part, param};
    return part || fail_for_memory(error);
}

/* As in vLLM, a schema may come as a string. That is often a file's text, with its mark. */
static bool set_schema(answer_format *answer, const char *param, const char *path, json_t *schema,
                       openai_error *error) {
    const char *text = json_string_value(schema);
    if (text) text = skip_byte_order_mark(text, strlen(text));
    json_error_t cause;
    json_t *parsed = text ? kl_json_parse(text, strlen(text), KL_JSON_WIDE_AS_REAL, &cause)
                          : json_incref(schema);
    if (text && !parsed && kl_json_lacked_memory(&cause)) return fail_for_memory(error);
    if (text && !parsed) {
        return openai_fail(error, OPENAI_INVALID_VALUE, param,
                           "%s must be a JSON schema: line %d of its text: %s", path, cause.line,
                           cause.text);
    }
    if (json_is_object(parsed) || json_is_boolean(parsed))
        return set_part(answer, param, json_pack("{s:o, s:s}", "json", parsed, "name", path),
                        error);
    json_decref(parsed);
    return openai_fail(error, OPENAI_INVALID_VALUE, param, "%s must be a JSON schema", path);
}

static bool set_any_object(answer_format *answer, const char *param, openai_error *error) {
    return set_part(answer, param, json_pack("{s:{}, s:b}", "json", "object", true), error);
}

/* A schema is enforced or refused whatever `strict` says, so that no reply is loose unnoticed. */
static bool read_response_format(answer_format *answer, const json_t *format, openai_error *error) {
    const char *param = "response_format";
    const json_t *type = given_field(format, "type");
    if (is_empty_value(format) || is_word(type, "text")) return true;
    if (is_word(type, "json_object")) {
        json_t *schema = given_field(format, "schema"); /* llama-server's */
        return schema ? set_schema(answer, param, "response_format.schema", schema, error)
                      : set_any_object(answer, param, error);
    }
    if (!is_word(type, "json_schema"))
        return refuse(error, param, "an object whose type is text, json_object or json_schema");
    return set_schema(answer, param, "response_format.json_schema.schema",
                      given_field(given_field(format, "json_schema"), "schema"), error);
}

/* `name` is a key of structured_outputs, or what follows "guided_". */
static bool read_guide(answer_format *answer, const char *param, const char *name, json_t *value,
                       openai_error *error) {
    if (!value || (is_empty_value(value) && !json_is_object(value))) return true;
    if (strcmp(name, "json") == 0) return set_schema(answer, param, param, value, error);
    if (strcmp(name, "json_object") == 0) return set_any_object(answer, param, error);
    if (strcmp(name, "regex") == 0 || strcmp(name, "choice") == 0)
        return set_part(answer, param, json_pack("{s:O}", name, value), error);
    return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, param, "%s.%.64s is not supported",
                       param, name);
}

static bool read_answer_format(answer_format *answer, const json_t *body, openai_error *error) {
    static const char *const guides[] = {"guided_json", "guided_regex", "guided_choice"};
    if (!read_response_format(answer, given_field(body, "response_format"), error)) return false;
    for (size_t i = 0; i < sizeof guides / sizeof *guides; i++) {
        if (!read_guide(answer, guides[i], strchr(guides[i], '_') + 1, given_field(body, guides[i]),
                        error))
            return false;
    }
    json_t *outputs = given_field(body, "structured_outputs"), *value;
    if (!is_empty_value(outputs) && !json_is_object(outputs))
        return refuse(error, "structured_outputs", "an object");
    const char *name;
    json_object_foreach(outputs, name, value) {
        if (!read_guide(answer, "structured_outputs", name, value, error)) return false;
    }
    return true;
}

static bool read_answer(request *parsed, const json_t *body, openai_error *error) {
    answer_format answer = {0};
    bool valid = read_answer_format(&answer, body, error);
    /* A regex or a choice can describe the rest of a text, but JSON has to be whole. */
    if (valid && parsed->continue_final_message && json_object_get(answer.part, "json")) {
        valid = openai_fail(error, OPENAI_INVALID_VALUE, answer.param,
                            "%s does not go with a last message that is continued: the JSON would "
                            "start anew",
                            answer.param);
    }
    if (valid && answer.part) {
        parsed->shape.answer = kl_json_print(answer.part, JSON_COMPACT);
        parsed->shape.answer_param = answer.param;
        valid = parsed->shape.answer || fail_for_memory(error);
    }
    json_decref(answer.part);
    return valid;
}

/* ---- Tools ---- */

static bool allow_tool(buffer *names, const json_t *tool, openai_error *error) {
    const char *name = json_string_value(given_field(given_field(tool, "function"), "name"));
    if (!name)
        return refuse(error, "tool_choice",
                      "none, auto, required, or an object that names functions");
    char *copy = strdup(name);
    if (copy) buffer_append(names, &copy, sizeof copy);
    if (copy && !names->failed) return true;
    free(copy);
    return fail_for_memory(error);
}

static bool read_tool_choice(request *parsed, const json_t *choice, openai_error *error) {
    buffer *allowed = &parsed->shape.allowed_tools;
    if (is_word(given_field(choice, "type"), "allowed_tools")) {
        const json_t *subset = given_field(choice, "allowed_tools"),
                     *tools = given_field(subset, "tools");
        for (size_t i = 0; i < json_array_size(tools); i++) {
            if (!allow_tool(allowed, json_array_get(tools, i), error)) return false;
        }
        if (!allowed->length)
            return refuse(error, "tool_choice", "given at least one allowed tool");
        choice = given_field(subset, "mode");
    }
    if (is_empty_value(choice) || is_word(choice, "auto")) return true;
    parsed->shape.tool_choice =
        is_word(choice, "none") ? KEEL_TOOL_CHOICE_NONE : KEEL_TOOL_CHOICE_REQUIRED;
    if (is_word(choice, "none") || is_word(choice, "required")) return true;
    parsed->single_call = true;
    return allow_tool(allowed, choice, error);
}

static bool read_tools(request *parsed, const json_t *body, openai_error *error) {
    const json_t *tools = given_field(body, "tools");
    if (!is_empty_value(tools)) {
        parsed->shape.tools = kl_json_print(tools, JSON_COMPACT | JSON_ENCODE_ANY);
        if (!parsed->shape.tools) return fail_for_memory(error);
    }
    return read_tool_choice(parsed, given_field(body, "tool_choice"), error);
}

static size_t allowed_tool_count(const reply_shape *shape) {
    return shape->allowed_tools.length / sizeof(char *);
}

/* ---- The whole ---- */

bool read_reply_shape(request *parsed, const json_t *body, openai_error *error) {
    return read_answer(parsed, body, error) &&
           (parsed->route != OPENAI_CHAT || read_tools(parsed, body, error));
}

static bool fail_for_shape(openai_error *error, const keel_error *cause, const reply_shape *shape) {
    const bool about_tools =
        !shape->answer || strncmp(cause->message, "tools", strlen("tools")) == 0;
    const char *param = strcmp(cause->field, "tool_choice") == 0 ? cause->field
                        : about_tools                            ? "tools"
                                                                 : shape->answer_param;
    return fail_from_library(error, cause, param);
}

static bool shape_chat(request *parsed, keel_model *model, openai_error *error) {
    const reply_shape *shape = &parsed->shape;
    const buffer *ids = &parsed->prompts[0].ids;
    const keel_reply_options options = {
        .size = sizeof options,
        .prompt = ids_in(ids),
        .prompt_count = id_count(ids),
        .tools = shape->tools,
        .allowed_tools = (const char *const *)shape->allowed_tools.data,
        .allowed_tool_count = allowed_tool_count(shape),
        .answer = shape->answer,
        .tool_choice = shape->tool_choice,
        .single_call = parsed->single_call,
        .keep_reasoning_in_content = parsed->keep_reasoning_in_content,
        .limit_thinking = parsed->thinking_budget >= 0,
        .thinking_budget = parsed->thinking_budget,
    };
    const keel_chat_template *chat_template;
    keel_error cause;
    if (keel_model_get_chat_template(model, &chat_template, &cause) ||
        keel_reply_format_create(chat_template, &options, &parsed->format, &cause))
        return fail_for_shape(error, &cause, shape);
    parsed->options.reply_format = parsed->format;
    return true;
}

static bool shape_completion(request *parsed, openai_error *error) {
    const reply_shape *shape = &parsed->shape;
    if (!shape->answer) return true;
    if (!parsed->tokenizer)
        return openai_fail(error, OPENAI_INVALID_VALUE, shape->answer_param,
                           "this model has no tokenizer, so there is no text to give a format");
    keel_error cause;
    if (keel_grammar_compile(parsed->tokenizer, KEEL_GRAMMAR_PARTS, shape->answer,
                             strlen(shape->answer), &parsed->grammar, &cause))
        return fail_for_shape(error, &cause, shape);
    parsed->options.grammar = parsed->grammar;
    return true;
}

bool compile_reply_shape(request *parsed, keel_model *model, openai_error *error) {
    const bool valid = parsed->route == OPENAI_CHAT ? shape_chat(parsed, model, error)
                                                    : shape_completion(parsed, error);
    reply_shape_free(&parsed->shape);
    return valid;
}

void reply_shape_free(reply_shape *shape) {
    char **names = (char **)shape->allowed_tools.data;
    for (size_t i = 0; i < allowed_tool_count(shape); i++) free(names[i]);
    buffer_free(&shape->allowed_tools);
    free(shape->tools);
    free(shape->answer);
    *shape = (reply_shape){0};
}
