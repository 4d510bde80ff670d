/* From a chat to its prompt. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/options.h"
#include "base/sizes.h"
#include "text/chat/json_value.h"
#include "text/chat/marks.h"
#include "text/chat/messages.h"
#include "text/chat/template.h"
#include "text/jinja/string_ops.h"
#include "text/tokenizer.h"
#include "json/json.h"

enum { MAX_JSON = 16 << 20 };

/* The steps allowed grow with the chat, so a runaway template on a short one stops early. */
enum { LEAST_STEPS = 5000000, STEPS_PER_BYTE = 100, MOST_STEPS = 100000000 };

static const kl_run_limits limits = {
    .steps = LEAST_STEPS, .memory = 512 << 20, .text = 32 << 20, .depth = 400};

typedef struct rendering {
    const keel_chat_template *chat_template;
    keel_chat chat;
    const char *field; /* of keel_chat, which a failure now would be blamed on */
    const kl_jinja *jinja;
    kl_dict variables;
    kl_string prompt;
    kl_chat_tails tails;
} rendering;

/* Parses a field of the chat, which must hold `kind`. NULL and JSON's null give none. */
static kl_value read_field(kl_run *run, rendering *job, const char *field, const char *json,
                           kl_value_kind kind) {
    job->field = field;
    if (!json) return kl_value_none();
    const size_t length = strnlen(json, MAX_JSON + 1);
    if (length > MAX_JSON)
        KL_RUN_FAIL(run, "%s is past the limit of %d MiB", field, MAX_JSON >> 20);
    run->limits.steps = KL_MIN(run->limits.steps + length * STEPS_PER_BYTE, MOST_STEPS);
    json_error_t cause;
    const kl_value value = kl_value_parse_json(run, json, length, KL_JSON_WIDE_AS_REAL, &cause);
    if (value.kind == KL_ABSENT) {
        KL_RUN_FAIL(run, "%s cannot be read as JSON at line %d, column %d: %s", field, cause.line,
                    cause.column, cause.text);
    }
    if (value.kind != kind && value.kind != KL_NONE) {
        KL_RUN_FAIL(run, "%s must be a JSON %s", field, kind == KL_LIST ? "array" : "object");
    }
    return value;
}

static void set_tools(kl_run *run, rendering *job) {
    const kl_value tools = read_field(run, job, "tools", job->chat.tools, KL_LIST);
    const bool has_tools = kl_value_is_true(tools);
    for (size_t i = 0; has_tools && i < tools.list.count; i++) {
        if (tools.list.items[i].kind != KL_DICT)
            KL_RUN_FAIL(run, "tools[%zu] must be an object", i);
    }
    kl_dict_set_field(run, &job->variables, "tools", has_tools ? tools : kl_value_none());

    const keel_chat_template *templates = job->chat_template;
    job->jinja = has_tools && templates->tool_use ? templates->tool_use : templates->plain;
    if (!job->jinja) KL_RUN_FAIL(run, "the model's only chat template is for chats with tools");
}

static void set_template_argument(kl_run *run, rendering *job, kl_value name, kl_value value) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt",
                                           "continue_final_message"};
    for (size_t i = 0; i < KL_COUNT(reserved); i++) {
        if (!kl_string_is(name.string, reserved[i])) continue;
        KL_RUN_FAIL(run, "%s is an option of the chat, not a template argument", reserved[i]);
    }
    if (kl_string_is(name.string, "strftime_now")) {
        value = value.kind == KL_STRING ? kl_jinja_pinned_clock(run, value.string) : (kl_value){0};
        if (value.kind == KL_ABSENT) {
            KL_RUN_FAIL(run, "strftime_now must be a date such as \"2025-01-31\" or "
                             "\"2025-01-31T09:30:00\"");
        }
    }
    kl_dict_set(run, &job->variables, name, value);
}

static void set_variables(kl_run *run, rendering *job) {
    const json_t *special_tokens = kl_tokenizer_special_tokens(job->chat_template->tokenizer);
    job->variables = *kl_value_from_json(run, special_tokens, KL_FROM_TEMPLATE).dict;
    const bool opens_turn = !job->chat.omit_generation_prompt && !job->chat.continue_final_message;
    kl_dict_set_field(run, &job->variables, "add_generation_prompt", kl_value_boolean(opens_turn));
    kl_dict_set_field(run, &job->variables, "documents", kl_value_none());
    set_tools(run, job);
    const kl_value arguments =
        read_field(run, job, "template_arguments", job->chat.template_arguments, KL_DICT);
    for (size_t i = 0; arguments.kind == KL_DICT && i < arguments.dict->keys.count; i++) {
        set_template_argument(run, job, arguments.dict->keys.items[i],
                              arguments.dict->values.items[i]);
    }
}

static void run_template(kl_run *run, void *argument) {
    rendering *job = argument;
    job->prompt = kl_jinja_render(run, job->jinja, &job->variables);
}

static keel_status try_messages(kl_run *run, rendering *job, kl_list messages) {
    kl_dict_set_field(run, &job->variables, "messages", kl_value_list(KL_LIST, messages));
    return kl_run_guard(run, run_template, job);
}

static void render_messages(kl_run *run, rendering *job, kl_list messages) {
    if (try_messages(run, job, messages) == KEEL_OK) return;
    kl_prefix_error(&run->error, "chat template");
    kl_run_fail_again(run);
}

static bool prompt_holds(kl_run *run, const rendering *job, kl_string text) {
    return kl_string_find(run, job->prompt, text, 0) != SIZE_MAX;
}

static const char *const TRIAL[][2] = {{"system", "first probe"},
                                       {"user", "second probe"},
                                       {"assistant", "b"},
                                       {"system", "third probe"},
                                       {"user", "c"}};

/* Whether the template shows all of these messages of a small chat. That tells what kind it is, and
 * the answer cannot change as a conversation grows. */
static bool shows_trial(kl_run *run, rendering *job, size_t first, size_t count) {
    const kl_list messages = kl_list_allocate(run, count);
    for (size_t i = 0; i < count; i++) {
        messages.items[i] = kl_message_create(run, TRIAL[first + i][0], TRIAL[first + i][1]);
    }
    const keel_status status = try_messages(run, job, messages);
    if (status == KEEL_OUT_OF_MEMORY) kl_run_fail_again(run);
    bool shows = status == KEEL_OK;
    for (size_t i = 0; shows && i < count; i++) {
        shows = prompt_holds(run, job, kl_string_of(TRIAL[first + i][1]));
    }
    return shows;
}

/* Some templates refuse a late system message, and some drop it or the first. */
static bool keeps_late_system(kl_run *run, rendering *job) {
    return shows_trial(run, job, 0, KL_COUNT(TRIAL));
}

/* A template that cannot show the user's message alone has some other need. */
static bool lacks_system_role(kl_run *run, rendering *job) {
    return !shows_trial(run, job, 0, 2) && shows_trial(run, job, 1, 1);
}

static kl_list read_messages(kl_run *run, rendering *job) {
    const kl_value given = read_field(run, job, "messages", job->chat.messages, KL_LIST);
    kl_list messages =
        kl_messages_normalize(run, given.kind == KL_LIST ? given.list : (kl_list){0});
    messages = kl_messages_gather_system(run, messages, job->chat.hoist_system_messages);
    if (kl_messages_have_system(run, messages, 1) && !keeps_late_system(run, job))
        messages = kl_messages_system_as_user(run, messages, 1);
    if (kl_messages_have_system(run, messages, 0) && lacks_system_role(run, job))
        messages = kl_messages_system_as_user(run, messages, 0);
    return messages;
}

/* As transformers does, ends the last message with a tag and cuts the prompt there. The space
 * after the tag shows whether the template trims messages. */
static void render_continuation(kl_run *run, rendering *job, kl_list messages) {
    const kl_string spaced_tag = kl_string_of("CONTINUE_FINAL_MESSAGE_TAG ");
    const kl_string tag = kl_string_slice(spaced_tag, 0, spaced_tag.length - 1);
    const kl_value last = messages.items[messages.count - 1];
    const kl_string content = kl_message_content(run, last);
    kl_string tagged = content;
    kl_string_append(run, &tagged, spaced_tag);
    kl_dict_set_field(run, last.dict, "content", kl_value_string(tagged));
    render_messages(run, job, messages);

    job->field = "continue_final_message";
    const size_t cut = kl_string_find_last(run, job->prompt, tag);
    if (cut == SIZE_MAX ||
        !prompt_holds(run, job, kl_string_strip(run, content, NULL, KL_BOTH_SIDES))) {
        KL_RUN_FAIL(run, "the chat template drops or changes the last message, so it cannot be "
                         "continued");
    }
    const bool trims = !kl_string_has_at(job->prompt, cut, spaced_tag);
    job->prompt = kl_string_slice(job->prompt, 0, cut);
    if (trims) job->prompt = kl_string_strip(run, job->prompt, NULL, KL_RIGHT);
}

static void render_chat(kl_run *run, void *argument) {
    rendering *job = argument;
    set_variables(run, job);
    const kl_list messages = read_messages(run, job);
    const kl_string question = kl_messages_last_question(run, messages);
    if (job->chat.continue_final_message) {
        render_continuation(run, job, messages);
    } else {
        render_messages(run, job, messages);
    }
    if (!job->prompt.length) job->prompt = kl_string_of("");
    job->tails = kl_find_chat_tails(run, job->prompt, question);
    if (job->chat.parse_control_tokens) job->prompt.origins = NULL;
}

/* The prompt lives in `run`, which the caller releases. */
static keel_status render(kl_run *run, rendering *job, const keel_chat_template *chat_template,
                          const keel_chat *chat, keel_error *error) {
    *job = (rendering){.chat_template = chat_template, .field = ""};
    KL_TRY(kl_copy_options(&job->chat, sizeof job->chat, chat, error));
    const keel_status status = kl_run_guard(run, render_chat, job);
    if (status == KEEL_OK) return KEEL_OK;
    const char *field = status == KEEL_INVALID_ARGUMENT ? job->field : "";
    return KL_FAIL_FIELD(error, status, field, "%s", run->error.message);
}

keel_status keel_chat_render(const keel_chat_template *chat_template, const keel_chat *chat,
                             char **text, size_t *length, keel_error *error) {
    kl_run run = {.limits = limits};
    rendering job;
    kl_buffer copy = {0};
    keel_status status = render(&run, &job, chat_template, chat, error);
    if (status == KEEL_OK && !kl_buffer_append(&copy, job.prompt.bytes, job.prompt.length)) {
        status = KL_FAIL_MEMORY(error);
    }
    kl_run_release(&run);
    *text = copy.data;
    if (length) *length = copy.length;
    return status;
}

keel_status keel_chat_encode_with_marks(const keel_chat_template *chat_template,
                                        const keel_chat *chat, int32_t **tokens, size_t *count,
                                        int32_t **marks, size_t *mark_count, keel_error *error) {
    *tokens = NULL;
    *count = *mark_count = 0;
    *marks = calloc(KL_CHAT_MARKS, sizeof **marks);
    if (!*marks) return KL_FAIL_MEMORY(error);
    const keel_tokenizer *tokenizer = chat_template->tokenizer;
    kl_run run = {.limits = limits};
    rendering job;
    keel_status status = render(&run, &job, chat_template, chat, error);
    if (status == KEEL_OK) {
        /* The template writes any BOS that the model wants, so the tokenizer must add none. */
        status = kl_tokenizer_encode_marked(tokenizer, job.prompt.bytes, job.prompt.length,
                                            job.prompt.origins, 0, job.chat.token_limit, tokens,
                                            count, error);
    }
    kl_run_release(&run);
    if (status == KEEL_OK) {
        *mark_count = kl_find_chat_marks(tokenizer, *tokens, *count, job.tails, *marks);
    } else {
        free(*marks);
        *marks = NULL;
    }
    return status;
}

keel_status keel_chat_encode(const keel_chat_template *chat_template, const keel_chat *chat,
                             int32_t **tokens, size_t *count, keel_error *error) {
    int32_t *marks;
    size_t mark_count;
    KL_TRY(keel_chat_encode_with_marks(chat_template, chat, tokens, count, &marks, &mark_count,
                                       error));
    free(marks);
    return KEEL_OK;
}
