/* Streams a model's greedy continuation of a text: generate MODEL_FOLDER "Once upon a time" */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <keel.h>

static void die(const char *message) {
    fprintf(stderr, "generate: %s\n", message);
    exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    if (argc != 3) die("give a model's folder and a prompt");
    keel_error error;
    keel_model *model;
    keel_engine *engine;
    const keel_tokenizer *tokenizer;
    if (keel_model_open(argv[1], &model, &error)) die(error.message);
    if (keel_engine_create(model, NULL, &engine, &error)) die(error.message);
    if (keel_model_get_tokenizer(model, &tokenizer, &error)) die(error.message);
    if (!tokenizer) die("the model has no tokenizer");

    keel_request_options options;
    keel_request_defaults(model, &options, sizeof options);
    int32_t *prompt;
    if (keel_tokenizer_encode(tokenizer, argv[2], strlen(argv[2]), KEEL_ENCODE_ADD_SPECIAL, &prompt,
                              &options.prompt_count, &error)) {
        die(error.message);
    }
    options.prompt = prompt;
    options.max_tokens = 32;
    options.temperature = 0;

    keel_request *request;
    if (keel_engine_submit(engine, &options, &request, &error)) die(error.message);
    for (const keel_event *event; (event = keel_request_wait(request));) {
        fwrite(event->text, 1, event->text_length, stdout);
        fflush(stdout);
        if (event->error) die(event->error->message);
    }
    putchar('\n');

    keel_request_release(request);
    keel_free(prompt);
    keel_engine_destroy(engine);
    keel_model_close(model);
}
