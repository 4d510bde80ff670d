/* Tiny models, engines that the test turns by hand, and transcripts of what requests gave. */
#ifndef KEEL_TESTS_ENGINE_HARNESS_H
#define KEEL_TESTS_ENGINE_HARNESS_H

#include "engine/engine.h"
#include "support/testing.h"
#include "support/tiny_model.h"

typedef struct test_model {
    kl_path folder;
    keel_model *model;
    int32_t vocabulary;
} test_model;

/* One layer and 61 tokens, for tests in which the arithmetic hardly matters. */
tiny_model cheap_shape(void);

/* Likewise, with a recurrent layer before the one that attends, and a context of 2,048. */
tiny_model cheap_hybrid_shape(void);

/* Adds the fields of `text` to a JSON file, which need not exist. */
void amend_json(const kl_path *folder, const char *name, const char *text);

/* Opens a folder from tiny_model_write, which close_model removes. */
test_model open_model(kl_path folder);
void close_model(test_model *model);

/* cmocka group fixtures whose state is a test_model of cheap_shape. */
int set_up_cheap_model(void **state);
int tear_down_model(void **state);

/* Sets the size, and picks one CPU thread and a small pool unless the test has chosen. */
keel_options complete_options(keel_options options);

/* An engine without a thread. */
keel_engine *open_engine(keel_model *model, keel_options options);

/* kl_engine_turn, followed by the scheduler's audit. */
bool turn(keel_engine *engine);
keel_engine_stats stats_of(keel_engine *engine);

/* Sets every byte of each page and state slot that is neither held nor cached, which gives NaNs. */
void poison_free_pages(keel_engine *engine);

void fill_tokens(int32_t *tokens, int32_t count, int32_t vocabulary, uint64_t seed);

/* Greedy, with logprobs and whole logits. */
keel_request_options greedy_request(const keel_model *model, const int32_t *prompt,
                                    int32_t prompt_count, int32_t max_tokens);

typedef struct token_record {
    int32_t token, position, top_count;
    float logprob;
    keel_token_logprob top[KEEL_MAX_TOP_LOGPROBS];
    uint64_t logits_hash;
    float *logits; /* NULL if not asked for */
} token_record;

/* The scored prompt, or one choice. */
typedef struct token_stream {
    token_record *tokens;
    int32_t count;
    char text[256], stop_string[32];
    keel_finish_reason finish_reason;
    int32_t stop_token;
    keel_error error;
} token_stream;

/* Reading an event also checks the order that keel.h promises. */
typedef struct transcript {
    keel_request *request;
    int32_t vocabulary, prompt_count, choice_count, finished_count, cached_tokens;
    bool scores_prompt;
    token_stream prompt, *choices;
} transcript;

transcript submit(keel_engine *engine, const keel_request_options *options);

/* Reads the events that are ready; true once every choice has finished. */
bool read_events(transcript *log);

/* Waits for the request's end, turning the engine if it has no thread. */
void finish(keel_engine *engine, transcript *log);
transcript run(keel_engine *engine, const keel_request_options *options);

/* Runs the request on a fresh engine that takes one sequence at a time and caches nothing. */
transcript run_solo(keel_model *model, const keel_request_options *options);

/* Lets go of the request, and keeps what has been read. */
void release_request(transcript *log);
void free_transcript(transcript *log);

/* These compare bits. A cancelled choice need only match as far as it got. */
void expect_same_record(const token_record *actual, const token_record *expected,
                        int32_t vocabulary);
void expect_same_transcript(const transcript *actual, const transcript *expected);
void expect_same_as_solo(const transcript *actual, keel_model *model,
                         const keel_request_options *options);

#endif
