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

/* ---- Tools ---- */

static bool allow_tool(buffer *names, const json_t *tool, openai_error *error) {
    const char *name = json_string_value(given_field(given_field(tool, "function"), "name"));
    if (!name)
        return refuse(error, "tool_choice",
                      "none, auto, required, or an object that names functions");
    buffer_append(names, &name, sizeof name);
    return !names->failed || fail_for_memory(error);
}

/* The names in `allowed` point into `choice`. */
static bool read_tool_choice(keel_reply_options *options, buffer *allowed, const json_t *choice,
                             openai_error *error) {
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
    options->tool_choice =
        is_word(choice, "none") ? KEEL_TOOL_CHOICE_NONE : KEEL_TOOL_CHOICE_REQUIRED;
    if (is_word(choice, "none") || is_word(choice, "required")) return true;
    options->single_call = true;
    return allow_tool(allowed, choice, error);
}

/* ---- The whole ---- */

static bool fail_for_shape(openai_error *error, const keel_error *cause,
                           const answer_format *answer) {
    const bool about_tools =
        !answer->param || strncmp(cause->message, "tools", strlen("tools")) == 0;
    const char *param = strcmp(cause->field, "tool_choice") == 0 ? cause->field
                        : about_tools                            ? "tools"
                                                                 : answer->param;
    return fail_from_library(error, cause, param);
}

static bool shape_chat(request *parsed, keel_model *model, const json_t *body, const char *part,
                       const answer_format *answer, openai_error *error) {
    const json_t *tools = given_field(body, "tools");
    const buffer *ids = &parsed->prompts[0].ids;
    char *tools_text =
        is_empty_value(tools) ? NULL : kl_json_print(tools, JSON_COMPACT | JSON_ENCODE_ANY);
    keel_reply_options options = {.size = sizeof options,
                                  .prompt = ids_in(ids),
                                  .prompt_count = id_count(ids),
                                  .tools = tools_text,
                                  .answer = part,
                                  .single_call = parsed->single_call,
                                  .keep_reasoning_in_content = parsed->keep_reasoning_in_content,
                                  .limit_thinking = parsed->thinking_budget >= 0,
                                  .thinking_budget = parsed->thinking_budget};
    buffer allowed = {0};
    bool valid = (tools_text || is_empty_value(tools) || fail_for_memory(error)) &&
                 read_tool_choice(&options, &allowed, given_field(body, "tool_choice"), error);
    options.allowed_tools = (const char *const *)allowed.data;
    options.allowed_tool_count = allowed.length / sizeof(const char *);
    const keel_chat_template *chat_template;
    keel_error cause;
    if (valid && (keel_model_get_chat_template(model, &chat_template, &cause) ||
                  keel_reply_format_create(chat_template, &options, &parsed->format, &cause))) {
        valid = fail_for_shape(error, &cause, answer);
    }
    parsed->options.reply_format = parsed->format;
    buffer_free(&allowed);
    free(tools_text);
    return valid;
}

static bool shape_completion(request *parsed, const char *part, const answer_format *answer,
                             openai_error *error) {
    if (!part) return true;
    if (!parsed->tokenizer)
        return openai_fail(error, OPENAI_INVALID_VALUE, answer->param,
                           "this model has no tokenizer, so there is no text to give a format");
    keel_error cause;
    if (keel_grammar_compile(parsed->tokenizer, KEEL_GRAMMAR_PARTS, part, strlen(part),
                             &parsed->grammar, &cause))
        return fail_for_shape(error, &cause, answer);
    parsed->options.grammar = parsed->grammar;
    return true;
}

bool read_reply_shape(request *parsed, keel_model *model, const json_t *body, openai_error *error) {
    answer_format answer = {0};
    bool valid = read_answer_format(&answer, body, error);
    char *part = valid && answer.part ? kl_json_print(answer.part, JSON_COMPACT) : NULL;
    if (valid && answer.part && !part) valid = fail_for_memory(error);
    if (valid) {
        valid = parsed->route == OPENAI_CHAT ? shape_chat(parsed, model, body, part, &answer, error)
                                             : shape_completion(parsed, part, &answer, error);
    }
    free(part);
    json_decref(answer.part);
    return valid;
}
