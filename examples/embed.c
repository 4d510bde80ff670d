/* Prints the embedding of each text on a line: embed MODEL_FOLDER "a cat" "a dog" */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <keel.h>

static void die(const char *message) {
    fprintf(stderr, "embed: %s\n", message);
    exit(EXIT_FAILURE);
}

static void print_embedding(keel_model *model, keel_engine *engine, const char *text) {
    keel_error error;
    const keel_tokenizer *tokenizer;
    if (keel_model_get_tokenizer(model, &tokenizer, &error)) die(error.message);
    if (!tokenizer) die("the model has no tokenizer");

    /* An embedding model's tokenizer adds the token whose state is pooled. */
    keel_request_options options;
    keel_request_defaults(model, &options, sizeof options);
    int32_t *tokens;
    if (keel_tokenizer_encode(tokenizer, text, strlen(text), KEEL_ENCODE_ADD_SPECIAL, &tokens,
                              &options.prompt_count, &error)) {
        die(error.message);
    }
    options.prompt = tokens;
    options.embedding = true;

    keel_request *request;
    if (keel_engine_submit(engine, &options, &request, &error)) die(error.message);
    const keel_event *finish = keel_request_wait(request);
    if (finish->error) die(finish->error->message);
    for (int32_t i = 0; i < finish->embedding_size; i++)
        printf("%s%.9g", i ? " " : "", finish->embedding[i]);
    putchar('\n');
    keel_request_release(request);
    keel_free(tokens);
}

int main(int argc, char **argv) {
    if (argc < 3) die("give a model's folder and some texts");
    keel_error error;
    keel_model *model;
    keel_engine *engine;
    if (keel_model_open(argv[1], &model, &error)) die(error.message);
    if (keel_engine_create(model, NULL, &engine, &error)) die(error.message);
    for (int i = 2; i < argc; i++) print_embedding(model, engine, argv[i]);
    keel_engine_destroy(engine);
    keel_model_close(model);
}
