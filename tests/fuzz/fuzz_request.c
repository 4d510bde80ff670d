/* The input is a body, which goes to every route. A call that is accepted runs on a tiny model.
 * Each response, event and error must be JSON, and no refusal may blame the server. */
#include <semaphore.h>

#include "exercise.h"
#include "fuzz.h"
#include "openai/openai.h"

enum { MOST_CHOICES_RUN = 4 };

static const char chat_template[] =
    "{# tools <tool_call> \"arguments\" </think> #}"
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments|tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{{ '<think>' if enable_thinking }}";

static openai_service service;
static sem_t news;

static void move_in(const kl_path *folder, const char *name) {
    const kl_path from = kl_path_join(folder->text, name), to = fuzz_path(name);
    if (rename(from.text, to.text) != 0) abort();
}

void fuzz_set_up(void) {
    keel_tokenizer *tokenizer = fuzz_open_tokenizer();
    tiny_model shape = seed_model(0);
    shape.vocabulary = keel_tokenizer_size(tokenizer) + 2;
    shape.context = 96;
    keel_tokenizer_close(tokenizer);
    const kl_path folder = tiny_model_write(&shape);
    move_in(&folder, "config.json");
    move_in(&folder, "model.safetensors");
    tiny_model_remove(&folder);
    fuzz_write("chat_template.jinja", chat_template, strlen(chat_template));

    service = (openai_service){.model_name = "tiny", .defaults = OPENAI_NO_DEFAULTS};
    service.defaults.max_tokens = 4;
    service.defaults.seed.given = true;
    const keel_options options = {.size = sizeof options, .device = "cpu", .threads = 1};
    keel_error error;
    FUZZ_MUST(keel_model_open(fuzz_folder()->text, &service.model, &error));
    FUZZ_MUST(keel_engine_create(service.model, &options, &service.engine, &error));
    sem_init(&news, 0, 0);
    fuzz_seed_lines(TESTS "/fuzz/seeds/requests.txt");
}

static void check_json(buffer *text) {
    assert(fuzz_is_json(text->data, text->length));
    buffer_free(text);
}

static void check_events(buffer *text) {
    static const char data[] = "data: ";
    for (char *rest = text->data, *line; (line = strsep(&rest, "\n"));) {
        if (!*line || strncmp(line, "event: ", strlen("event: ")) == 0) continue;
        assert(strncmp(line, data, strlen(data)) == 0);
        line += strlen(data);
        assert(strcmp(line, "[DONE]") == 0 || fuzz_is_json(line, strlen(line)));
    }
    buffer_free(text);
}

static void check_refusal(const openai_error *error) {
    assert(openai_error_http_status(error) / 100 == 4);
    buffer text = {0};
    openai_write_error(&text, error);
    check_json(&text);
    openai_write_messages_error(&text, error);
    check_json(&text);
}

static void post(void *semaphore) {
    sem_post(semaphore);
}

static void run(openai_call *call) {
    const bool streams = openai_call_wants_stream(call);
    buffer text = {0};
    for (bool ended = false; !ended;) {
        sem_wait(&news);
        ended = openai_call_pump(call);
        while (streams && !openai_call_error(call) && openai_call_next_events(call, &text)) {
            check_events(&text);
        }
    }
    if (openai_call_error(call)) {
        openai_call_error_events(call, openai_call_error(call), &text);
        check_events(&text);
    } else if (!streams) {
        openai_call_response(call, &text);
        check_json(&text);
    }
    buffer_free(&text);
}

static void call_route(openai_route route, json_t *body) {
    openai_error error;
    openai_call *call = openai_call_create(&service, route, body, &error);
    if (!call) {
        check_refusal(&error);
    } else if (openai_call_choice_count(call) <= MOST_CHOICES_RUN) {
        if (openai_call_submit(call, post, &news, &error)) {
            run(call);
        } else {
            check_refusal(&error);
        }
    }
    openai_call_destroy(call);
}

static void check_answer(bool answered, buffer *text, const openai_error *error) {
    if (answered) check_json(text);
    if (!answered) check_refusal(error);
    buffer_free(text);
}

void fuzz_one(const char *data, size_t size) {
    openai_error error;
    json_t *body = openai_parse_json(data, size, &error);
    if (!body) {
        check_refusal(&error);
        return;
    }
    for (int route = OPENAI_COMPLETIONS; route <= OPENAI_MESSAGES; route++) {
        json_t *copy = json_deep_copy(body);
        call_route((openai_route)route, copy);
        json_decref(copy);
    }
    buffer text = {0};
    check_answer(openai_detokenize(&service, body, &text, &error), &text, &error);
    check_answer(openai_tokenize(&service, body, &text, &error), &text, &error);
    check_answer(openai_render(&service, OPENAI_COMPLETIONS, body, &text, &error), &text, &error);
    check_answer(openai_count_tokens(&service, body, &text, &error), &text, &error);
    json_decref(body);
}
