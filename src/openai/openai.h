/* OpenAI's and Anthropic's APIs, from a request's body to its response, with no I/O.
 * Nothing here waits for the engine. A call is used by one thread at a time:
 *
 *     openai_parse_json, openai_call_create, openai_call_submit,
 *     then after each notification openai_call_pump and, if it streams, openai_call_next_events,
 *     and once it has ended openai_call_error or openai_call_response.
 *
 * docs/requests.md describes the fields. */
#ifndef KEEL_OPENAI_OPENAI_H
#define KEEL_OPENAI_OPENAI_H

#include <jansson.h>

#include "keel.h"
#include "openai/buffer.h"

enum {
    OPENAI_MAX_BODY_BYTES = 16 << 20,
    OPENAI_MAX_NESTING = 64,
    OPENAI_MAX_VALUES = 2000000, /* in one body; bounds the memory that parsing takes */
    OPENAI_MAX_N = 128,
    OPENAI_MAX_CHOICES = 2048 /* prompts times n */
};

/* The last two are translated to a chat completion. */
typedef enum openai_route {
    OPENAI_COMPLETIONS,
    OPENAI_CHAT,
    OPENAI_EMBEDDINGS,
    OPENAI_RESPONSES,
    OPENAI_MESSAGES
} openai_route;

/* ---- Errors ---- */

typedef enum openai_error_code {
    OPENAI_INVALID_JSON,
    OPENAI_TOO_LARGE,
    OPENAI_MISSING_PARAMETER,
    OPENAI_INVALID_VALUE,
    OPENAI_UNSUPPORTED_PARAMETER,
    OPENAI_CONTEXT_EXCEEDED,
    OPENAI_OUT_OF_MEMORY,
    OPENAI_ENGINE_FAILURE,

    /* Only a server has these. */
    OPENAI_INVALID_HTTP,
    OPENAI_INVALID_API_KEY,
    OPENAI_FORBIDDEN,
    OPENAI_ROUTE_NOT_FOUND,
    OPENAI_MODEL_NOT_FOUND,
    OPENAI_WRONG_METHOD,
    OPENAI_TIMEOUT,
    OPENAI_UNSUPPORTED_ENCODING,
    OPENAI_QUEUE_FULL,
    OPENAI_HEADERS_TOO_LARGE,
    OPENAI_OVERLOADED,
    OPENAI_SHUTTING_DOWN,
    OPENAI_ENGINE_STUCK,
    OPENAI_DEVICE_FAILED
} openai_error_code;

typedef struct openai_error {
    openai_error_code code;
    char param[64]; /* the field at fault; empty if none is */
    char message[1280];
} openai_error;

/* Fills in `error` and returns false. `param` may be NULL. */
bool openai_fail(openai_error *error, openai_error_code code, const char *param, const char *format,
                 ...) __attribute__((format(printf, 4, 5)));

/* The same for a lack of memory, and for a body beyond OPENAI_MAX_BODY_BYTES. */
bool fail_for_memory(openai_error *error);
bool fail_for_size(openai_error *error);

int openai_error_http_status(const openai_error *error);

/* Writes message, type, param and code into an object that is already open. */
void openai_write_error_members(buffer *out, const openai_error *error);

/* Writes a whole body, {"error": {...}}. */
void openai_write_error(buffer *out, const openai_error *error);

/* The same in Anthropic's shape. */
void openai_write_messages_error(buffer *out, const openai_error *error);

/* ---- What all calls share ---- */

/* Sampling settings that stand between a request's and the model's. A negative one is not set. */
typedef struct openai_defaults {
    int32_t max_tokens, top_k;
    float temperature, top_p;
    struct openai_default_seed {
        bool given;
        uint64_t value;
    } seed;
} openai_defaults;

#define OPENAI_NO_DEFAULTS                                                                         \
    ((openai_defaults){.max_tokens = -1, .top_k = -1, .temperature = -1, .top_p = -1})

/* The model's settings under `defaults`. Without a default seed there is a fresh one of 53 bits,
 * which a JavaScript number holds exactly. */
keel_request_options openai_default_options(const keel_model *model,
                                            const openai_defaults *defaults);

/* Reads a whole number from -2^63 to 2^64 - 1. A negative one stands for its two's complement. */
bool openai_parse_seed(const char *text, uint64_t *seed);

/* It must outlive its calls. */
typedef struct openai_service {
    keel_model *model;
    keel_engine *engine;
    const char *model_name;
    openai_defaults defaults;
    uint64_t model_digest;
} openai_service;

/* Adds `system_fingerprint` to an object that already has a member. */
void openai_write_fingerprint(buffer *out, const openai_service *service);

/* ---- Calls ---- */

/* Parses a JSON object within the limits above; NULL on failure. It may follow a byte order mark.
 * Half a surrogate pair becomes U+FFFD. An integer too large for Jansson becomes a string of its
 * digits in a "seed", and elsewhere the nearest double. */
json_t *openai_parse_json(const char *text, size_t length, openai_error *error);

/* A member of an object, or NULL if it is absent or null. */
json_t *given_field(const json_t *object, const char *name);

/* Whether a value is this string, which is not empty. */
bool is_word(const json_t *value, const char *word);

typedef struct openai_call openai_call;

/* Checks a body, tokenizes its prompts and compiles its grammar; NULL on failure. `body` need not
 * outlive this. */
openai_call *openai_call_create(const openai_service *service, openai_route route, json_t *body,
                                openai_error *error);

/* The same in two steps, for a caller that keeps slow compilations away from its other work. A call
 * that fails to compile can only be destroyed. */
openai_call *openai_call_read(const openai_service *service, openai_route route, json_t *body,
                              openai_error *error);
bool openai_call_may_compile_slowly(const openai_call *call);
bool openai_call_compile(openai_call *call, openai_error *error);

/* Cancels what still runs. Accepts NULL. */
void openai_call_destroy(openai_call *call);

/* Whether the body asks for a stream. */
bool openai_call_wants_stream(const openai_call *call);

/* For a caller that will take the whole response regardless. Call it before submitting. */
void openai_call_decline_stream(openai_call *call);

/* The sequences that the call gives the engine: its prompts times n. */
size_t openai_call_choice_count(const openai_call *call);

/* Queues the call. This is the last point at which a request can turn out to be invalid, and then
 * nothing of it keeps running. `notify` is as in keel_request_options. */
bool openai_call_submit(openai_call *call, void (*notify)(void *argument), void *argument,
                        openai_error *error);

/* Has openai_call_pump show `observer` each event, with the index of its choice in the reply. */
typedef void openai_observer(void *argument, size_t choice, const keel_event *event);
void openai_call_observe(openai_call *call, openai_observer *observer, void *argument);

/* Takes in the events that are ready, and returns whether the call has ended. */
bool openai_call_pump(openai_call *call);

/* Why the call ended early, or NULL. */
const openai_error *openai_call_error(const openai_call *call);

typedef struct openai_usage {
    size_t prompt_tokens, cached_tokens, completion_tokens;
} openai_usage;

openai_usage openai_call_usage(const openai_call *call);

/* What the call has left out of the request, or NULL. */
const char *openai_call_warning(const openai_call *call);

/* The reply's id, such as "cmpl-" and 32 digits. */
const char *openai_call_id(const openai_call *call);

/* A quick and generous estimate of what the response, or all chunks that are due, would take. */
size_t openai_call_unwritten_bytes(const openai_call *call);

/* The memory that holds what the call has gained and not yet let go of. */
size_t openai_call_held_bytes(const openai_call *call);

/* Writes the whole response of a call that has ended without an error. */
void openai_call_response(const openai_call *call, buffer *out);

/* For the two completion routes: writes the JSON of one chunk, which holds all that one choice has
 * gained, or returns false if none is due. A call that fails ends with its error's body. The stream
 * is over when the call has ended and this returns false; framing and [DONE] are the caller's. */
bool openai_call_next_chunk(openai_call *call, buffer *out);

/* Writes some server-sent events with their framing, or returns false if none is due. The call must
 * not have failed. The stream is over when the call has ended and this returns false. */
bool openai_call_next_events(openai_call *call, buffer *out);

/* Writes the last events of a stream that ends with an error. */
void openai_call_error_events(const openai_call *call, const openai_error *error, buffer *out);

/* Answers /v1/messages/count_tokens. */
bool openai_count_tokens(const openai_service *service, json_t *body, buffer *out,
                         openai_error *error);

/* Answers ROUTE/render, from which a router learns the token ids of a request's prompts. */
bool openai_render(const openai_service *service, openai_route route, json_t *body, buffer *out,
                   openai_error *error);

/* ---- The tokenizer, as vLLM offers it. Each writes a whole response, or fails. ---- */

bool openai_tokenize(const openai_service *service, json_t *body, buffer *out, openai_error *error);
bool openai_detokenize(const openai_service *service, const json_t *body, buffer *out,
                       openai_error *error);
bool openai_tokenizer_info(const openai_service *service, buffer *out, openai_error *error);

#endif
