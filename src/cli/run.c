#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/input.h"
#include "cli/line_editor.h"
#include "cli/report.h"
#include "cli/session.h"
#include "cli/waker.h"
#include "openai/openai.h"
#include "terminal/progress.h"

typedef struct run_settings {
    const char *system;
    bool raw;
} run_settings;

static const flag run_flags[] = {
    {"system", "TEXT", flag_text, offsetof(run_settings, system), "the system message"},
    {"raw", NULL, flag_on, offsetof(run_settings, raw), "continue the text, with no chat template"},
    {0},
};

typedef struct conversation {
    const session *opened;
    const keel_chat_template *chat_template; /* NULL with --raw */
    json_t *messages;
    keel_request_options options; /* one seed for all turns, so that it replays them all */
    waker wake;
} conversation;

typedef struct reply {
    buffer text;
    int32_t token_count;
    double first_token_time, last_token_time;
    keel_finish_reason finish_reason;
} reply;

/* ---- One turn ---- */

static bool add_message(conversation *talk, const char *role, const char *text, size_t length) {
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    if (json_array_append_new(talk->messages, message) == 0) return true;
    report("the %s message is not valid UTF-8", role);
    return false;
}

/* Also sets the two counts in the options. */
static keel_status encode_prompt(conversation *talk, const char *text, size_t length,
                                 int32_t **tokens, int32_t **marks, keel_error *error) {
    size_t *count = &talk->options.prompt_count;
    if (!talk->chat_template) {
        return keel_tokenizer_encode(talk->opened->tokenizer, text, length, KEEL_ENCODE_ADD_SPECIAL,
                                     tokens, count, error);
    }
    char *messages = json_dumps(talk->messages, JSON_COMPACT);
    if (!messages) {
        *error = (keel_error){.status = KEEL_OUT_OF_MEMORY, .message = "out of memory"};
        return error->status;
    }
    keel_chat chat = {.size = sizeof chat, .messages = messages};
    keel_status status = keel_chat_encode_with_marks(talk->chat_template, &chat, tokens, count,
                                                     marks, &talk->options.mark_count, error);
    free(messages);
    return status;
}

/* As keel_request_wait, but Ctrl-C cancels the request. */
static const keel_event *next_event(conversation *talk, keel_request *request) {
    for (;;) {
        if (take_interrupt()) keel_request_cancel(request);
        const keel_event *event = keel_request_poll(request);
        if (event) return event;
        poll(&(struct pollfd){.fd = talk->wake.descriptor, .events = POLLIN}, 1, -1);
        waker_take(&talk->wake);
    }
}

static int stream_reply(conversation *talk, keel_request *request, reply *answer) {
    const keel_event *event;
    do {
        event = next_event(talk, request);
        if (event->kind == KEEL_EVENT_TOKEN) {
            answer->last_token_time = seconds_now();
            if (!answer->token_count++) answer->first_token_time = answer->last_token_time;
        }
        buffer_append(&answer->text, event->text, event->text_length);
        print_harmless(stdout, event->text, event->text_length);
        if (event->kind == KEEL_EVENT_FINISH) putchar('\n');
        if (!flush_output()) return EXIT_FAILED;
    } while (event->kind != KEEL_EVENT_FINISH);
    answer->finish_reason = event->finish_reason;
    if (event->finish_reason != KEEL_FINISH_ERROR && !answer->text.failed) return EXIT_OK;
    report("%s", answer->text.failed ? "out of memory" : event->error->message);
    return EXIT_FAILED;
}

static void report_reply(const conversation *talk, const reply *answer) {
    const keel_runtime_info *runtime = talk->opened->runtime;
    if (answer->finish_reason == KEEL_FINISH_LENGTH) {
        if (answer->token_count == talk->options.max_tokens) {
            report("the reply was cut at --max-tokens %d", talk->options.max_tokens);
        } else {
            report("the reply was cut because the context of %d tokens is full",
                   runtime->max_model_len);
        }
    }
    char rate[48] = "";
    if (answer->token_count > 1) {
        snprintf(rate, sizeof rate, " at %.1f tokens/s",
                 (answer->token_count - 1) / (answer->last_token_time - answer->first_token_time));
    }
    report("%s, seed %" PRIu64 ": %zu tokens in, %d out%s", describe_runtime(runtime).text,
           talk->options.seed, talk->options.prompt_count, answer->token_count, rate);
}

static int answer_prompt(conversation *talk, const char *text, size_t length, reply *answer) {
    keel_error error;
    int32_t *tokens, *marks = NULL;
    if (encode_prompt(talk, text, length, &tokens, &marks, &error)) return report_error(&error);
    talk->options.prompt = tokens;
    talk->options.marks = marks;
    keel_request *request;
    keel_status queued = keel_engine_submit(talk->opened->engine, &talk->options, &request, &error);
    keel_free(tokens);
    keel_free(marks);
    if (queued != KEEL_OK) return report_error(&error);
    int status = stream_reply(talk, request, answer);
    keel_request_release(request);
    if (status == EXIT_OK) report_reply(talk, answer);
    return status;
}

static void forget_from(conversation *talk, size_t count) {
    while (json_array_size(talk->messages) > count) json_array_remove(talk->messages, count);
}

/* A turn that fails leaves the conversation as it was. */
static int take_turn(conversation *talk, const char *text, size_t length) {
    size_t earlier = json_array_size(talk->messages);
    if (!add_message(talk, "user", text, length)) return EXIT_BAD_INPUT;
    reply answer = {0};
    int status = answer_prompt(talk, text, length, &answer);
    if (status != EXIT_OK ||
        !add_message(talk, "assistant", answer.text.data, answer.text.length)) {
        forget_from(talk, earlier);
    }
    buffer_free(&answer.text);
    return status;
}

/* ---- Where the turns come from ---- */

static int converse(conversation *talk) {
    line_editor lines;
    if (!line_editor_open(&lines)) return EXIT_FAILED;
    fputs("Ctrl-C stops a reply, /clear starts over, Ctrl-D or /exit leaves, and a \\ at the end\n"
          "of a line continues it.\n",
          stderr);
    size_t opening = json_array_size(talk->messages);
    buffer message = {0};
    int status = EXIT_OK;
    while (status != EXIT_FAILED && line_editor_read(&lines, &message)) {
        if (strcmp(message.data, "/exit") == 0) break;
        if (strcmp(message.data, "/clear") == 0) {
            forget_from(talk, opening);
        } else {
            status = take_turn(talk, message.data, message.length);
        }
    }
    buffer_free(&message);
    line_editor_close(&lines);
    return status == EXIT_FAILED ? EXIT_FAILED : EXIT_OK;
}

/* A chat message gets LF for its line ends, and loses those that close a file. Raw text is
 * continued exactly as it is. */
static int answer_standard_input(conversation *talk) {
    buffer input = {0};
    int status = EXIT_BAD_INPUT;
    if (read_standard_input(&input, OPENAI_MAX_BODY_BYTES)) {
        if (talk->chat_template) unify_line_ends(&input);
        size_t start = byte_order_mark_length(input.data, input.length), end = input.length;
        while (talk->chat_template && end > start && input.data[end - 1] == '\n') end--;
        if (end > start) {
            status = take_turn(talk, input.data + start, end - start);
        } else {
            report("standard input is empty; give a PROMPT, or run on a terminal to chat");
        }
    }
    buffer_free(&input);
    return status;
}

static int prepare(conversation *talk, const run_settings *settings) {
    if (!talk->opened->tokenizer) {
        report("this model has no tokenizer; keel batch can run it on token ids");
        return EXIT_BAD_INPUT;
    }
    keel_error error;
    if (!settings->raw &&
        keel_model_get_chat_template(talk->opened->model, &talk->chat_template, &error)) {
        report("%s; --raw needs no template", error.message);
        return EXIT_BAD_INPUT;
    }
    const char *system = settings->system;
    return !system || add_message(talk, "system", system, strlen(system)) ? EXIT_OK
                                                                          : EXIT_BAD_INPUT;
}

static int run_session(const session *opened, const run_settings *settings,
                       const openai_defaults *defaults, const char *prompt) {
    conversation talk = {.opened = opened};
    if (!waker_open(&talk.wake)) return EXIT_FAILED;
    talk.messages = json_array();
    talk.options = openai_default_options(opened->model, defaults);
    talk.options.notify = waker_notify;
    talk.options.notify_argument = &talk.wake;
    int status = prepare(&talk, settings);
    if (status == EXIT_OK && !prompt && isatty(STDIN_FILENO)) {
        status = converse(&talk);
    } else if (status == EXIT_OK && (!prompt || strcmp(prompt, "-") == 0)) {
        status = answer_standard_input(&talk);
    } else if (status == EXIT_OK) {
        status = take_turn(&talk, prompt, strlen(prompt));
    }
    json_decref(talk.messages);
    waker_close(&talk.wake);
    return status;
}

int command_run(int argc, char **argv) {
    run_settings settings = {0};
    keel_options options = {.size = sizeof options};
    openai_defaults defaults = OPENAI_NO_DEFAULTS;
    const command_syntax syntax = {
        .name = "run",
        .operands = {"MODEL", "[PROMPT]"},
        .description =
            "Streams the model's reply to PROMPT. Without one, it answers standard input, or on a\n"
            "terminal it holds a conversation. Put -- before a PROMPT that starts with a dash.\n",
        .groups = {{"Options", run_flags, &settings},
                   {"Sampling", sampling_flags, &defaults},
                   {"Engine", engine_flags, &options}},
    };
    const char *operands[2];
    parse_arguments(&syntax, argc, argv, operands);
    if (settings.raw && settings.system) {
        report("--system needs the chat template, which --raw skips");
        return EXIT_BAD_INPUT;
    }
    session opened;
    int status = session_open(&opened, operands[0], &options);
    if (status == EXIT_OK) status = run_session(&opened, &settings, &defaults, operands[1]);
    session_close(&opened);
    return status;
}
