/* Describes a reply as grammar parts. Jansson's constructors take over their arguments and give
 * NULL if one of them is NULL, so a failed allocation needs no check until the end. */
#include <string.h>

#include "text/grammar/free_text.h"
#include "text/reply/format.h"

static json_t *appended(json_t *array, json_t *element) {
    if (json_array_append_new(array, element) == 0) return array;
    json_decref(array);
    return NULL;
}

static json_t *token(const char *text) {
    return json_pack("{s:s}", "token", text);
}

static json_t *pair(json_t *first, json_t *second) {
    return json_pack("{s:[oo]}", "sequence", first, second);
}

static json_t *arguments_of(const keel_reply_format *format, const kl_tool *tool) {
    const bool xml = format->tool_format == KEEL_TOOLS_XML;
    json_t *tags = xml ? json_pack("[sss]", KL_PARAMETER_OPEN, KL_NAME_END, KL_VALUE_END) : NULL;
    if (xml && !tags) return NULL;
    json_t *schema = tool->parameters ? json_incref(tool->parameters)
                                      : json_pack("{s:b}", "additionalProperties", false);
    return json_pack("{s:o, s:b, s:b, s:b, s:b, s:s, s:o*}", "json", schema, "object", true,
                     "closed", true, "any_order", true, "strict", tool->strict, "name",
                     tool->schema_name, "tags", tags);
}

/* ---- Calls between markers ---- */

/* A call from the character after its first, '{' or '<', to its end. */
static json_t *rest_of_marked_call(const keel_reply_format *format) {
    const bool xml = format->tool_format == KEEL_TOOLS_XML;
    json_t *branches = json_array();
    for (const kl_tool *tool = format->tools; tool < format->tools + format->tool_count; tool++) {
        json_t *name = json_sprintf(xml ? "%s>\n" : "%s\", \"arguments\": ", tool->name);
        branches = appended(branches, pair(name, arguments_of(format, tool)));
    }
    return json_pack("{s:[s{s:o}so]}", "sequence", xml ? "function=" : "\"name\": \"", "any_of",
                     branches, xml ? KL_FUNCTION_CLOSE "\n" : "}\n", token(KL_CALL_CLOSE));
}

static const char *first_character(const keel_reply_format *format) {
    return format->tool_format == KEEL_TOOLS_XML ? "<" : "{";
}

static json_t *marked_call(const keel_reply_format *format) {
    return json_pack("{s:[osso]}", "sequence", token(KL_CALL_OPEN), "\n", first_character(format),
                     rest_of_marked_call(format));
}

static json_t *trigger(const keel_reply_format *format, json_t *marker, json_t *then) {
    return json_pack("{s:o, s:o, s:b}", "marker", marker, "then", then, "resume",
                     !format->single_call);
}

/* ---- Llama's calls, which have no marker but their own start ---- */

static const char *const LLAMA_STARTS[] = {"{\"name\": \"",
                                           "{\"type\": \"function\", \"name\": \""};
static const char LLAMA_MIDDLE[] = "\", \"parameters\": ";

static json_t *llama_arguments(const keel_reply_format *format, const kl_tool *tool) {
    return pair(arguments_of(format, tool), json_string("}"));
}

static json_t *rest_of_llama_call(const keel_reply_format *format) {
    json_t *branches = json_array();
    for (const kl_tool *tool = format->tools; tool < format->tools + format->tool_count; tool++)
        branches = appended(branches, pair(json_sprintf("%s%s", tool->name, LLAMA_MIDDLE),
                                           llama_arguments(format, tool)));
    return json_pack("{s:o}", "any_of", branches);
}

/* Markers with the tools' names in them leave other JSON alone. There may be too many for that. */
static bool names_fit_markers(const keel_reply_format *format) {
    size_t bytes = strlen(KL_THINK_OPEN);
    for (size_t i = 0; i < 2 * format->tool_count; i++)
        bytes +=
            strlen(LLAMA_STARTS[i % 2]) + strlen(format->tools[i / 2].name) + strlen(LLAMA_MIDDLE);
    return bytes <= KL_MAX_MARKER_BYTES;
}

/* ---- Answers ---- */

static json_t *only_calls(const keel_reply_format *format) {
    const bool llama = format->tool_format == KEEL_TOOLS_LLAMA;
    json_t *call = llama ? pair(json_string(LLAMA_STARTS[0]), rest_of_llama_call(format))
                         : marked_call(format);
    if (format->single_call) return call;
    return json_pack("{s:o, s:i, s:s}", "repeat", call, "min", 1, "separator", llama ? "; " : "\n");
}

/* `forbidden` is a list of markers to add to. */
static json_t *free_answer(const keel_reply_format *format, bool may_call, json_t *forbidden) {
    const bool llama = format->tool_format == KEEL_TOOLS_LLAMA;
    json_t *triggers = json_array();
    const bool named = llama && names_fit_markers(format);
    for (size_t i = 0; llama && i < 2 * (named ? format->tool_count : 1); i++) {
        const kl_tool *tool = &format->tools[i / 2];
        json_t *header = json_sprintf("%s%s%s", LLAMA_STARTS[i % 2], named ? tool->name : "",
                                      named ? LLAMA_MIDDLE : "");
        if (may_call) {
            triggers = appended(triggers, trigger(format, header,
                                                  named ? llama_arguments(format, tool)
                                                        : rest_of_llama_call(format)));
        } else {
            forbidden = appended(forbidden, header);
        }
    }
    if (!llama && format->tool_count && may_call) {
        const char *first = first_character(format);
        triggers =
            appended(triggers, trigger(format, json_string(KL_CALL_OPEN "\n"),
                                       pair(json_string(first), rest_of_marked_call(format))));
        triggers = appended(triggers, trigger(format, json_sprintf(KL_CALL_OPEN "%s", first),
                                              rest_of_marked_call(format)));
    } else if (!llama && format->tool_count) {
        forbidden = appended(forbidden, json_string(KL_CALL_OPEN));
    }
    return json_pack("{s:{s:o, s:o}}", "free", "triggers", triggers, "forbid", forbidden);
}

static json_t *whole_answer(const keel_reply_format *format, json_t *answer,
                            const keel_reply_options *options) {
    const bool may_call = format->tool_count && options->tool_choice != KEEL_TOOL_CHOICE_NONE;
    if (format->calls_required) return only_calls(format);
    if (answer)
        return may_call ? json_pack("{s:[Oo]}", "any_of", answer, only_calls(format))
                        : json_incref(answer);
    /* Free text could otherwise pass for a thought, and so escape its budget. */
    const bool budgeted = options->limit_thinking && format->thinking == KL_THINKING_POSSIBLE;
    return free_answer(format, may_call, budgeted ? json_pack("[s]", KL_THINK_OPEN) : json_array());
}

static json_t *thought(const keel_reply_options *options) {
    json_t *text = options->limit_thinking ? json_pack("{s:s, s:i}", "until", KL_THINK_CLOSE,
                                                       "max_tokens", options->thinking_budget)
                                           : json_pack("{s:s}", "until", KL_THINK_CLOSE);
    return pair(json_pack("{s:o}", "free", text), json_pack("{s:s}", "regex", "\\n{0,2}"));
}

json_t *kl_reply_grammar(const keel_reply_format *format, json_t *answer,
                         const keel_reply_options *options) {
    json_t *rest = whole_answer(format, answer, options);
    if (format->thinking == KL_THINKING_NONE) return rest;
    if (format->thinking == KL_THINKING_OPEN) return pair(thought(options), rest);
    return pair(json_pack("{s:o}", "optional", pair(token(KL_THINK_OPEN), thought(options))), rest);
}
