#include "text/chat/messages.h"

#include "base/sizes.h"
#include "text/chat/json_value.h"
#include "text/jinja/string_ops.h"

static bool is_text(kl_value value, const char *text) {
    return value.kind == KL_STRING && kl_string_is(value.string, text);
}

/* KL_ABSENT unless `object` is a dict with that key. */
static kl_value member(kl_run *run, kl_value object, const char *key) {
    return object.kind == KL_DICT ? kl_dict_field(run, object.dict, key) : (kl_value){0};
}

/* The role becomes the template's own text, since some templates build a control token from it. */
static const char *check_role(kl_run *run, size_t index, kl_value role) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    if (is_text(role, "developer")) return "system";
    for (size_t i = 0; i < KL_COUNT(roles); i++) {
        if (is_text(role, roles[i])) return roles[i];
    }
    KL_RUN_FAIL(run, "messages[%zu].role must be system, developer, user, assistant or tool",
                index);
}

static kl_value part_text(kl_run *run, size_t index, size_t part_index, kl_value part) {
    const kl_value type = member(run, part, "type");
    const bool is_refusal = is_text(type, "refusal");
    if (type.kind == KL_STRING && !is_refusal && !is_text(type, "text")) {
        KL_RUN_FAIL(run, "messages[%zu].content[%zu] has the type '%.*s'; only text is supported",
                    index, part_index, KL_QUOTE(type.string));
    }
    const kl_value text = member(run, part, is_refusal ? "refusal" : "text");
    if (text.kind != KL_STRING) {
        KL_RUN_FAIL(run, "messages[%zu].content[%zu] must be an object with a string 'text'", index,
                    part_index);
    }
    return text;
}

static kl_value flatten_content(kl_run *run, size_t index, kl_value content, bool is_optional) {
    if (content.kind == KL_STRING) return content;
    if (content.kind == KL_ABSENT && is_optional) return kl_value_text("");
    if (content.kind != KL_LIST) {
        KL_RUN_FAIL(run, "messages[%zu].content must be a string or an array of text parts", index);
    }
    const kl_list texts = kl_list_allocate(run, content.list.count);
    for (size_t i = 0; i < texts.count; i++) {
        texts.items[i] = part_text(run, index, i, content.list.items[i]);
    }
    return kl_value_string(kl_string_join(run, texts, kl_string_of("\n")));
}

/* A call that the model once got wrong stays in the history, so it must still render. */
static kl_value arguments_as_dict(kl_run *run, kl_value arguments) {
    if (arguments.kind == KL_DICT) return arguments;
    const kl_value fallback = kl_value_empty_dict(run);
    if (!kl_value_is_given(arguments)) return fallback;
    if (arguments.kind == KL_STRING) {
        const kl_string text = kl_string_strip(run, arguments.string, NULL, KL_BOTH_SIDES);
        if (!text.length) return fallback;
        json_error_t cause;
        const kl_value parsed = kl_value_parse_json(run, text.bytes, text.length, 0, &cause);
        if (parsed.kind == KL_DICT) return parsed;
    }
    kl_dict_set_field(run, fallback.dict, "raw_arguments", arguments);
    return fallback;
}

static void normalize_tool_calls(kl_run *run, size_t index, kl_value calls) {
    if (calls.kind == KL_ABSENT) return;
    if (calls.kind != KL_LIST) KL_RUN_FAIL(run, "messages[%zu].tool_calls must be an array", index);
    for (size_t i = 0; i < calls.list.count; i++) {
        const kl_value function = member(run, calls.list.items[i], "function");
        if (member(run, function, "name").kind != KL_STRING) {
            KL_RUN_FAIL(run, "messages[%zu].tool_calls[%zu].function.name must be a string", index,
                        i);
        }
        kl_dict_set_field(run, function.dict, "arguments",
                          arguments_as_dict(run, member(run, function, "arguments")));
    }
}

/* Clients and templates differ over the name. transformers looks for these in this order. */
static kl_value find_reasoning(kl_run *run, size_t index, kl_value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < KL_COUNT(names); i++) {
        const kl_value reasoning = member(run, message, names[i]);
        if (reasoning.kind == KL_STRING) return reasoning;
        if (kl_value_is_given(reasoning)) {
            KL_RUN_FAIL(run, "messages[%zu].%s must be a string", index, names[i]);
        }
    }
    return (kl_value){0};
}

/* Templates ask whether a key is present, so one that says nothing must go. */
static void copy_meaningful_fields(kl_run *run, kl_dict *to, const kl_dict *from) {
    for (size_t i = 0; i < from->keys.count; i++) {
        const kl_value key = from->keys.items[i], value = from->values.items[i];
        const bool no_calls =
            is_text(key, "tool_calls") && value.kind == KL_LIST && !value.list.count;
        if (value.kind == KL_NONE || no_calls) continue;
        /* Only this key can be there already, and to look for each would take quadratic time. */
        if (is_text(key, "thinking")) {
            kl_dict_set(run, to, key, value);
        } else {
            kl_dict_add(run, to, key, value);
        }
    }
}

static kl_value normalize_message(kl_run *run, size_t index, kl_value given) {
    if (given.kind != KL_DICT) KL_RUN_FAIL(run, "messages[%zu] must be an object", index);
    const kl_value role = kl_value_text(check_role(run, index, member(run, given, "role")));
    const kl_value reasoning = find_reasoning(run, index, given);

    const kl_value message = kl_value_empty_dict(run);
    if (reasoning.kind == KL_STRING) kl_dict_set_field(run, message.dict, "thinking", reasoning);
    copy_meaningful_fields(run, message.dict, given.dict);
    if (reasoning.kind == KL_STRING) {
        kl_dict_set_field(run, message.dict, "reasoning_content", reasoning);
    }
    kl_dict_set_field(run, message.dict, "role", role);
    const bool is_optional = is_text(role, "assistant") || is_text(role, "tool");
    kl_dict_set_field(run, message.dict, "content",
                      flatten_content(run, index, member(run, message, "content"), is_optional));
    normalize_tool_calls(run, index, member(run, message, "tool_calls"));
    return message;
}

kl_list kl_messages_normalize(kl_run *run, kl_list messages) {
    if (!messages.count) KL_RUN_FAIL(run, "messages must hold at least one message");
    const kl_list normalized = kl_list_allocate(run, messages.count);
    for (size_t i = 0; i < messages.count; i++) {
        normalized.items[i] = normalize_message(run, i, messages.items[i]);
    }
    return normalized;
}

kl_value kl_message_create(kl_run *run, const char *role, const char *content) {
    const kl_value message = kl_value_empty_dict(run);
    kl_dict_set_field(run, message.dict, "role", kl_value_text(role));
    kl_dict_set_field(run, message.dict, "content", kl_value_text(content));
    return message;
}

kl_string kl_message_content(kl_run *run, kl_value message) {
    return member(run, message, "content").string;
}

static bool has_role(kl_run *run, kl_value message, const char *role) {
    return is_text(member(run, message, "role"), role);
}

kl_string kl_messages_last_question(kl_run *run, kl_list messages) {
    for (size_t i = messages.count; i--;) {
        if (has_role(run, messages.items[i], "user"))
            return kl_message_content(run, messages.items[i]);
    }
    return kl_string_of("");
}

/* Adds the message to `list`, or with `merge` its text to the last one there. */
static void add_message(kl_run *run, kl_list *list, kl_value message, bool merge) {
    if (!merge || !list->count) {
        kl_list_append(run, list, message);
        return;
    }
    const kl_value last = list->items[list->count - 1];
    kl_string content = kl_message_content(run, last);
    kl_string_append_text(run, &content, "\n\n");
    kl_string_append(run, &content, kl_message_content(run, message));
    kl_dict_set_field(run, last.dict, "content", kl_value_string(content));
}

kl_list kl_messages_gather_system(kl_run *run, kl_list messages, bool hoists) {
    kl_list gathered = {0}, rest = {0};
    for (size_t i = 0; i < messages.count; i++) {
        const bool leads = has_role(run, messages.items[i], "system") && (!rest.count || hoists);
        add_message(run, leads ? &gathered : &rest, messages.items[i], leads);
    }
    for (size_t i = 0; i < rest.count; i++) kl_list_append(run, &gathered, rest.items[i]);
    return gathered;
}

bool kl_messages_have_system(kl_run *run, kl_list messages, size_t first) {
    for (size_t i = first; i < messages.count; i++) {
        if (has_role(run, messages.items[i], "system")) return true;
    }
    return false;
}

kl_list kl_messages_system_as_user(kl_run *run, kl_list messages, size_t first) {
    kl_list changed = {0};
    bool after_converted = false;
    for (size_t i = 0; i < messages.count; i++) {
        const kl_value message = messages.items[i];
        const bool converts = i >= first && has_role(run, message, "system");
        if (converts) kl_dict_set_field(run, message.dict, "role", kl_value_text("user"));
        /* Strict templates also want the user and the assistant to take turns. */
        add_message(run, &changed, message,
                    i && (converts || after_converted) && has_role(run, message, "user") &&
                        has_role(run, changed.items[changed.count - 1], "user"));
        after_converted = converts;
    }
    return changed;
}
