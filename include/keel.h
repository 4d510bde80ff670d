/* Keel: LLM inference whose answers do not drift.
 *
 * A token's logits depend on the model, the tokens before it and the numerics profile, and on
 * nothing else. docs/library.md is the guide to this header.
 *
 * Conventions:
 *   - A function that can fail returns a keel_status and, if `error` is not NULL, describes the
 *     failure there. The library never prints and never exits.
 *   - An options struct starts with `size`, which the caller sets to its sizeof. Later releases
 *     only append fields, and give a field that the caller's struct lacks its default.
 *   - A struct that the library hands out singly, by pointer, may gain fields at its end, and an
 *     enum may gain values: treat an unknown status as a failure, and skip an unknown event.
 *   - Leave `reserved` fields zero.
 *   - Text is UTF-8. Functions that destroy something accept NULL. */
#ifndef KEEL_H
#define KEEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KEEL_API __attribute__((visibility("default")))

KEEL_API const char *keel_version(void);

/* Frees memory that a function documents as "free with keel_free". */
KEEL_API void keel_free(void *memory);

/* ---- Errors ---- */

typedef enum keel_status {
    KEEL_OK = 0,
    KEEL_INVALID_ARGUMENT = 1, /* an option, prompt or message is wrong, or past a limit */
    KEEL_BAD_FILE = 2,         /* a file is missing, unreadable, damaged or inconsistent */
    KEEL_UNSUPPORTED = 3,      /* valid, but not implemented or not available on this machine */
    KEEL_OUT_OF_MEMORY = 4,
    KEEL_DEVICE_FAILURE = 5,
    KEEL_NOT_FINITE = 6 /* the model produced NaN or infinite logits */
} keel_status;

typedef struct keel_error {
    keel_status status;
    char field[60]; /* the option at fault, as this header spells it; empty if none is */
    char message[1024];
} keel_error;

/* ---- Tokenizers ---- */

/* Immutable once open, so any number of threads may share one. */
typedef struct keel_tokenizer keel_tokenizer;

/* Opens the tokenizer of the model at `path` without touching its weights. */
KEEL_API keel_status keel_tokenizer_open(const char *path, keel_tokenizer **tokenizer,
                                         keel_error *error);
KEEL_API void keel_tokenizer_close(keel_tokenizer *tokenizer);

/* One more than the largest token id. A model's head may be wider. */
KEEL_API int32_t keel_tokenizer_size(const keel_tokenizer *tokenizer);

enum {
    KEEL_ENCODE_ADD_SPECIAL = 1,    /* add what the tokenizer puts around a text, such as BOS */
    KEEL_ENCODE_LITERAL_CONTROL = 2 /* spell control tokens such as <|im_end|> as plain text */
};

/* Free `*tokens` with keel_free. Invalid UTF-8 is refused with its offset. Control tokens are the
 * added tokens that the model marks as special; <think> and its like usually are not. */
KEEL_API keel_status keel_tokenizer_encode(const keel_tokenizer *tokenizer, const char *text,
                                           size_t length, uint32_t flags, int32_t **tokens,
                                           size_t *count, keel_error *error);

/* The same, but gives up as soon as the text proves to have more than `token_limit` tokens, with
 * KEEL_INVALID_ARGUMENT and the field "token_limit". 0 is no limit. */
KEEL_API keel_status keel_tokenizer_encode_within(const keel_tokenizer *tokenizer, const char *text,
                                                  size_t length, uint32_t flags, size_t token_limit,
                                                  int32_t **tokens, size_t *count,
                                                  keel_error *error);

enum { KEEL_DECODE_SKIP_SPECIAL = 1 };

/* Gives valid UTF-8 with a final NUL; free it with keel_free. Unknown ids give no text. */
KEEL_API keel_status keel_tokenizer_decode(const keel_tokenizer *tokenizer, const int32_t *tokens,
                                           size_t count, uint32_t flags, char **text,
                                           size_t *length, keel_error *error);

/* The bytes that one token stands for, which need not be whole characters; NULL if the id is
 * unknown. They live as long as the tokenizer. */
KEEL_API const char *keel_tokenizer_token_bytes(const keel_tokenizer *tokenizer, int32_t token,
                                                size_t *length);

/* The id of the token in a role such as "bos_token" or "eos_token", or -1. */
KEEL_API int32_t keel_tokenizer_special_token(const keel_tokenizer *tokenizer, const char *role);

/* ---- Chat templates ---- */

/* A model's compiled Jinja template. Immutable once open. */
typedef struct keel_chat_template keel_chat_template;

/* Opens the template of the model at `path`; KEEL_UNSUPPORTED if it has none. `tokenizer` must
 * outlive the template. */
KEEL_API keel_status keel_chat_template_open(const char *path, const keel_tokenizer *tokenizer,
                                             keel_chat_template **chat_template, keel_error *error);
KEEL_API void keel_chat_template_close(keel_chat_template *chat_template);

/* The Jinja text that renders a chat without tools. It lives as long as the template. */
KEEL_API const char *keel_chat_template_source(const keel_chat_template *chat_template);

typedef struct keel_chat {
    size_t size;
    const char *messages;           /* a JSON array of OpenAI chat messages */
    const char *tools;              /* a JSON array, or NULL */
    const char *template_arguments; /* a JSON object of extra template variables, or NULL */
    bool omit_generation_prompt;    /* do not open an assistant turn at the end */
    bool continue_final_message;    /* leave the last message open, for the model to go on */
    bool parse_control_tokens;  /* let message text spell control tokens, as transformers does */
    bool hoist_system_messages; /* merge late system messages into the first one */
    uint8_t reserved[4];
    size_t token_limit; /* when encoding, as in keel_tokenizer_encode_within */
} keel_chat;

/* Renders a chat to prompt text; free it with keel_free. */
KEEL_API keel_status keel_chat_render(const keel_chat_template *chat_template,
                                      const keel_chat *chat, char **text, size_t *length,
                                      keel_error *error);

/* Renders a chat to prompt tokens; free them with keel_free. Prefer this to encoding the rendered
 * text, which can no longer tell the template's control tokens from a user's imitation. */
KEEL_API keel_status keel_chat_encode(const keel_chat_template *chat_template,
                                      const keel_chat *chat, int32_t **tokens, size_t *count,
                                      keel_error *error);

/* As keel_chat_encode, and gives `marks` for keel_request_options, to free with keel_free: where
 * the first message, the user's last and the last two end, as far as the template's control tokens
 * show that. */
KEEL_API keel_status keel_chat_encode_with_marks(const keel_chat_template *chat_template,
                                                 const keel_chat *chat, int32_t **tokens,
                                                 size_t *count, int32_t **marks, size_t *mark_count,
                                                 keel_error *error);

/* ---- Grammars ---- */

/* The texts that a reply may be, compiled for one tokenizer. Immutable, so any number of requests
 * and threads may share one. docs/structured-output.md has the languages and their limits. */
typedef struct keel_grammar keel_grammar;

typedef enum keel_grammar_kind {
    KEEL_GRAMMAR_JSON_SCHEMA = 0, /* a JSON value under this schema */
    KEEL_GRAMMAR_REGEX = 1,       /* a text that this pattern matches as a whole */
    KEEL_GRAMMAR_CHOICE = 2,      /* one of this JSON array of strings */
    KEEL_GRAMMAR_PARTS = 3        /* a JSON description that puts such parts together */
} keel_grammar_kind;

/* Compiles on the caller's thread. What is wrong or past a limit gives KEEL_INVALID_ARGUMENT, and
 * what cannot be enforced KEEL_UNSUPPORTED; the message starts with its path. `tokenizer` must
 * outlive the grammar. */
KEEL_API keel_status keel_grammar_compile(const keel_tokenizer *tokenizer, keel_grammar_kind kind,
                                          const char *source, size_t length, keel_grammar **grammar,
                                          keel_error *error);

/* Matchers and submitted requests keep their grammar alive, so this may come at any time. */
KEEL_API void keel_grammar_release(keel_grammar *grammar);

/* Follows one reply through a grammar. What it allows depends only on the tokens that it has
 * accepted, and it allocates nothing once created. One thread at a time. */
typedef struct keel_matcher keel_matcher;

typedef struct keel_matcher_options {
    size_t size;
    const int32_t *end_tokens; /* allowed where the text is complete, such as the model's EOS */
    size_t end_token_count;
    int32_t vocabulary_size; /* the number of logits in a row; 0 for the tokenizer's size */
    uint8_t reserved[4];
} keel_matcher_options;

/* `options` may be NULL. */
KEEL_API keel_status keel_matcher_create(const keel_grammar *grammar,
                                         const keel_matcher_options *options,
                                         keel_matcher **matcher, keel_error *error);
KEEL_API void keel_matcher_destroy(keel_matcher *matcher);

/* The tokens that may come next: token t is bit t % 32 of word t / 32. Gives NULL if all may. The
 * mask is valid until the next keel_matcher_get_mask, and empty only if the matcher is finished
 * and has no end tokens. */
KEEL_API keel_status keel_matcher_get_mask(keel_matcher *matcher, const uint32_t **mask,
                                           keel_error *error);

/* Moves past a token. One that the mask lacks gives KEEL_INVALID_ARGUMENT and changes nothing. */
KEEL_API keel_status keel_matcher_accept(keel_matcher *matcher, int32_t token, keel_error *error);

/* Whether the text may end here, and whether it must. */
KEEL_API bool keel_matcher_is_complete(const keel_matcher *matcher);
KEEL_API bool keel_matcher_is_finished(const keel_matcher *matcher);

/* Goes back to the start of the text. */
KEEL_API void keel_matcher_reset(keel_matcher *matcher);

/* ---- Reasoning and tool calls ---- */

typedef enum keel_tool_format {
    /* The template has no tools, or none of the forms below. Calls are as in KEEL_TOOLS_JSON, and
     * the caller must describe the tools in the messages. */
    KEEL_TOOLS_GENERIC = 0,
    KEEL_TOOLS_JSON = 1, /* Qwen2.5, Qwen3: <tool_call>{"name": ..., "arguments": ...} */
    KEEL_TOOLS_XML = 2,  /* Qwen3.5, Qwen3-Coder: <tool_call><function=...><parameter=...> */
    KEEL_TOOLS_LLAMA = 3 /* Llama 3: {"name": ..., "parameters": ...} */
} keel_tool_format;

KEEL_API keel_tool_format keel_chat_template_tool_format(const keel_chat_template *chat_template);

typedef enum keel_tool_choice {
    KEEL_TOOL_CHOICE_AUTO = 0,
    KEEL_TOOL_CHOICE_NONE = 1,
    KEEL_TOOL_CHOICE_REQUIRED = 2
} keel_tool_choice;

/* A later release may raise these. */
enum { KEEL_MAX_TOOLS = 512, KEEL_MAX_TOOL_NAME_BYTES = 256 };

typedef struct keel_reply_options {
    size_t size;
    const int32_t *prompt; /* the encoded chat, whose end shows whether a thought is open */
    size_t prompt_count;
    const char *tools;                /* as in keel_chat */
    const char *const *allowed_tools; /* if there are any, only these may be called */
    size_t allowed_tool_count;
    const char *answer; /* a part of KEEL_GRAMMAR_PARTS for a reply that is no call; may be NULL */
    keel_tool_choice tool_choice;
    int32_t thinking_budget; /* tokens, with limit_thinking */
    bool limit_thinking;
    bool single_call;
    bool keep_reasoning_in_content; /* treat the model as one that does not think */
    uint8_t reserved[5];
} keel_reply_options;

/* What the reply to one chat may hold: thinking, and then text or calls. Immutable. It serves the
 * request, whose tokens it constrains, and the parsers of its text. */
typedef struct keel_reply_format keel_reply_format;

/* Compiles a grammar if one is needed, and fails as keel_grammar_compile does. The template's
 * tokenizer must outlive the format. */
KEEL_API keel_status keel_reply_format_create(const keel_chat_template *chat_template,
                                              const keel_reply_options *options,
                                              keel_reply_format **format, keel_error *error);
KEEL_API void keel_reply_format_destroy(keel_reply_format *format);

/* For a keel_matcher; NULL if any text will do. It lives as long as the format. */
KEEL_API const keel_grammar *keel_reply_format_get_grammar(const keel_reply_format *format);

typedef enum keel_reply_piece_kind {
    KEEL_PIECE_REASONING = 0,
    KEEL_PIECE_CONTENT = 1,
    KEEL_PIECE_CALL = 2,      /* a call begins; the text is its tool's whole name */
    KEEL_PIECE_ARGUMENTS = 3, /* more of that call's JSON object */
    KEEL_PIECE_CALL_END = 4   /* its arguments are complete */
} keel_reply_piece_kind;

typedef struct keel_reply_piece {
    keel_reply_piece_kind kind;
    const char *text; /* with no final NUL; valid only during the call */
    size_t length;
} keel_reply_piece;

typedef void keel_reply_listener(void *argument, const keel_reply_piece *piece);

/* Splits one choice's text into pieces, which it gives to the listener as soon as they are certain.
 * Joined, they do not depend on how the text was cut. The format must outlive the parser. */
typedef struct keel_reply_parser keel_reply_parser;

KEEL_API keel_status keel_reply_parser_create(const keel_reply_format *format,
                                              keel_reply_listener *listener, void *argument,
                                              keel_reply_parser **parser, keel_error *error);
KEEL_API void keel_reply_parser_destroy(keel_reply_parser *parser);
KEEL_API keel_status keel_reply_parser_push(keel_reply_parser *parser, const char *text,
                                            size_t length, keel_error *error);

/* Gives what was held back. `cut` says that something other than the model ended the reply. */
KEEL_API keel_status keel_reply_parser_finish(keel_reply_parser *parser, bool cut,
                                              keel_error *error);

/* ---- Models ---- */

/* A checked, memory-mapped checkpoint. It must outlive its engines and contexts. Thread-safe. */
typedef struct keel_model keel_model;

/* Opens a folder with config.json and safetensors weights, a GGUF file, any part of a split one,
 * or a folder that holds one GGUF model. */
KEEL_API keel_status keel_model_open(const char *path, keel_model **model, keel_error *error);
KEEL_API void keel_model_close(keel_model *model);

typedef struct keel_model_info {
    const char *architecture; /* such as "qwen3" */
    int32_t layers, hidden_size, feed_forward_size, heads, kv_heads, head_size;
    int32_t vocabulary_size; /* the number of logits in a row */
    int32_t context_length;
    bool tied_head;
    const char *rotary; /* the rotary settings in use, in words */
    uint64_t parameters, weight_bytes, kv_bytes_per_token;
    size_t tensor_count;
    const int32_t *eos_tokens; /* from config.json and generation_config.json */
    size_t eos_token_count;
    const char *const *warnings; /* oddities that did not stop the load */
    size_t warning_count;

    int32_t rotary_width; /* how much of each attention head turns */
    /* Gated DeltaNet layers, which stand in for attention. These are all 0 without any. */
    int32_t recurrent_layers;
    int32_t recurrent_key_heads, recurrent_value_heads, recurrent_key_size, recurrent_value_size;
    uint64_t state_bytes_per_sequence;
    /* Layers with experts, likewise. If all have them, feed_forward_size is 0. */
    int32_t expert_layers, experts, experts_per_token, expert_size, shared_expert_size;
    uint64_t active_parameters; /* `parameters`, less the experts that a token leaves out */
    bool lacks_head;            /* it gives embeddings, but no logits */
} keel_model_info;

KEEL_API const keel_model_info *keel_model_get_info(const keel_model *model);

/* A 64-bit digest of the weights and of every setting that reaches the logits, however the files
 * are sharded or named. It reads all the weights, and is no defence against forgery. */
KEEL_API uint64_t keel_model_digest(const keel_model *model);

typedef struct keel_tensor_info {
    const char *name, *type; /* as the file spells them */
    int64_t rows, columns;   /* a vector is one row */
    uint64_t bytes;
} keel_tensor_info;

/* The tensors that the model uses; NULL from `tensor_count` on. */
KEEL_API const keel_tensor_info *keel_model_get_tensor(const keel_model *model, size_t index);

/* The model's own tokenizer, which loads in the background; this waits for it. A model without
 * one gives KEEL_OK and NULL, and runs on token ids. */
KEEL_API keel_status keel_model_get_tokenizer(keel_model *model, const keel_tokenizer **tokenizer,
                                              keel_error *error);

/* The model's own template, compiled on first use; KEEL_UNSUPPORTED if it has none. */
KEEL_API keel_status keel_model_get_chat_template(keel_model *model,
                                                  const keel_chat_template **chat_template,
                                                  keel_error *error);

/* ---- Engines and contexts: shared options ---- */

/* Zero or NULL picks the default of any field. Only the numerics profile can change a bit of a
 * result, and expand_weights if the model is quantized. Left at "auto", the profile follows the
 * device. */
typedef struct keel_options {
    size_t size;
    const char *device;   /* "auto", "cpu", "cuda" or "rocm" */
    const char *numerics; /* "auto" (the device's fastest), "portable", "hopper" or "ampere" */
    const char *cpu_isa;  /* "auto", "scalar", "avx2", "avx512", "avx512-vnni" or "neon" */
    int32_t threads;
    int32_t max_model_len;          /* tokens in one sequence */
    int32_t max_num_seqs;           /* sequences that run at once */
    int32_t max_num_batched_tokens; /* rows in one step */
    int32_t block_size;             /* tokens in one KV page */
    int32_t num_blocks;             /* KV pages in the pool */
    float gpu_memory_utilization;   /* share of the GPU's memory that sizes the default pool */
    bool disable_prefix_caching;
    bool enforce_eager; /* launch GPU kernels one by one instead of replaying graphs */
    uint8_t reserved[2];
    /* With recurrent layers: states in the pool, for running sequences and for snapshots. */
    int32_t num_state_slots;
    bool expand_weights; /* widen every weight to F32 at load, as a check */
    uint8_t reserved_2[3];
    /* For a tensor-core profile: "auto", "hopper" (Hopper GPUs only) or "mma" (from Ampere on). */
    const char *gpu_kernels;
} keel_options;

/* What the options came to. */
typedef struct keel_runtime_info {
    const char *device;      /* "cpu", "cuda" or "rocm" */
    const char *device_name; /* the card, or the instruction set */
    const char *numerics;
    int32_t numerics_version; /* rises whenever a bit of the profile changes */
    int32_t threads, max_model_len, max_num_seqs, max_num_batched_tokens, block_size, num_blocks;
    const char *notice;      /* why a default is not the usual one, for the user to read; or NULL */
    int32_t num_state_slots; /* at least max_num_seqs, or 0 for a model with no recurrent layer */
    bool dequantized;   /* expand_weights has widened quantized weights, which changes results */
    const char *driver; /* a GPU's runtime and its version, such as "HIP 6.4"; NULL on the CPU */
} keel_runtime_info;

/* A 64-bit digest of a row of logits, the same on every machine. All NaNs count as one. */
KEEL_API uint64_t keel_hash_logits(const float *logits, size_t count);

/* ---- Whole requests ---- */

/* Schedules requests on a thread of its own. Every engine and request function is thread-safe,
 * but only one thread at a time may read a given request's events. */
typedef struct keel_engine keel_engine;
typedef struct keel_request keel_request;

/* `options` may be NULL. */
KEEL_API keel_status keel_engine_create(keel_model *model, const keel_options *options,
                                        keel_engine **engine, keel_error *error);

/* Release every request first. */
KEEL_API void keel_engine_destroy(keel_engine *engine);

KEEL_API const keel_runtime_info *keel_engine_get_info(const keel_engine *engine);

typedef struct keel_engine_stats {
    size_t size;
    int32_t running, waiting; /* sequences */
    int32_t used_blocks;      /* pages that sequences hold */
    int32_t cached_blocks;    /* pages that only the prefix cache holds */
    uint64_t steps, prompt_tokens, cached_tokens, generated_tokens, preemptions;
    uint64_t failed_steps;      /* those that the device has failed since one last succeeded */
    uint64_t overlapped_steps;  /* those submitted before the one before them was waited for */
    int32_t used_state_slots;   /* recurrent states that sequences hold */
    int32_t cached_state_slots; /* snapshots that only the prefix cache holds */
} keel_engine_stats;

/* Set `stats->size` first. Does not wait for the running step. */
KEEL_API void keel_engine_get_stats(keel_engine *engine, keel_engine_stats *stats);

/* What the machine allows an engine's threads. The times are those of the model's multiply-adds
 * alone, at the peak rate of the instructions that its types use; NaN when replaying a GPU. */
typedef struct keel_limits {
    size_t size;
    double bytes_per_second; /* of reading the weights and doing nothing with them */
    double seconds_per_token;
    double seconds_per_key;        /* on top of that, for each position that a token attends to */
    double seconds_per_logits_row; /* and for each token whose logits are wanted */
} keel_limits;

/* Set `limits->size` first. Takes up to a second, in which the machine should be idle. A GPU and
 * the scalar reference give KEEL_UNSUPPORTED. */
KEEL_API keel_status keel_engine_measure_limits(keel_engine *engine, keel_limits *limits,
                                                keel_error *error);

typedef struct keel_logit_bias {
    int32_t token;
    float bias;
} keel_logit_bias;

/* The limits of one request. A later release may raise them. */
enum {
    KEEL_MAX_TOP_LOGPROBS = 20,
    KEEL_MAX_CHOICES = 256,
    KEEL_MAX_LOGIT_BIASES = 4096,
    KEEL_MAX_STOP_STRINGS = 64,
    KEEL_MAX_STOP_TOKENS = 256,
    KEEL_MAX_MARKS = 16,
    KEEL_MAX_STRING_BYTES = 1024 /* of a stop string or a cache salt */
};

/* Start from keel_request_defaults. Submitting copies everything that this points to. */
typedef struct keel_request_options {
    size_t size;
    const int32_t *prompt;
    size_t prompt_count;
    int32_t max_tokens; /* for each choice, cut to the context; 0 only scores the prompt */
    int32_t n;          /* choices */

    uint64_t seed;
    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 is off */
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    const keel_logit_bias *logit_bias;
    size_t logit_bias_count;

    const char *const *stop; /* strings that end a choice and are left out of its text */
    size_t stop_count;
    const int32_t *stop_token_ids;
    size_t stop_token_count;
    bool ignore_eos;
    bool keep_special_tokens; /* show control tokens in the text */

    bool logprobs;        /* fill in the logprob of each generated token */
    bool prompt_logprobs; /* send a KEEL_EVENT_PROMPT for each prompt token but the first */
    bool logits;          /* attach the whole row of logits to each token's event */
    bool logits_hash;     /* attach keel_hash_logits of that row */
    int32_t top_logprobs; /* the likeliest tokens to list beside each logprob */

    const char *cache_salt; /* only requests with equal salts share cached pages; may be NULL */

    /* Called on the engine's thread when events become available, and not again until they have
     * been read: poll until NULL each time. It must be quick and must not call into the library:
     * wake another thread. keel_request_release waits for a call in progress, and none follows. */
    void (*notify)(void *argument);
    void *notify_argument;

    /* Lengths of starts of the prompt that later prompts may share, such as those that
     * keel_chat_encode_with_marks gives. A model with recurrent layers takes a snapshot of its
     * state for each, at the cost of a step. They change no result. */
    const int32_t *marks;
    size_t mark_count;

    /* Constrains every choice's tokens; may be NULL. It must be compiled for the model's own
     * tokenizer, and may be released once the request is submitted. */
    const keel_grammar *grammar;

    /* Generate nothing, and give the finish event the prompt's embedding: its last token's hidden
     * state after the final norm, scaled to a length of 1. */
    bool embedding;
    uint8_t reserved[3];
    int32_t embedding_size; /* keep only so many leading values, before scaling; 0 for all */

    /* Its grammar takes the place of `grammar`, which must be NULL, and stop strings then pass over
     * the reply's thinking. May be NULL, and may be destroyed once the request is submitted. */
    const keel_reply_format *reply_format;

    /* Tokens that the one choice has generated in an earlier request with the same options. It goes
     * on as it would have: they count for max_tokens, penalties, stop strings and the grammar. */
    const int32_t *resume_token_ids;
    size_t resume_token_count;
    int32_t first_choice; /* choice i draws the tokens of choice first_choice + i */
    bool score_resumed;   /* as prompt_logprobs does too; the prefix cache cannot serve such rows */
    uint8_t reserved_2[3];
} keel_request_options;

/* Fills the first `size` bytes of `options`, which is `sizeof *options`, with one choice that runs
 * to the end of the context under the model's own sampling settings, and a fresh random seed. */
KEEL_API void keel_request_defaults(const keel_model *model, keel_request_options *options,
                                    size_t size);

/* Checks and queues a request. A prompt that is too long is refused, never cut. */
KEEL_API keel_status keel_engine_submit(keel_engine *engine, const keel_request_options *options,
                                        keel_request **request, keel_error *error);

typedef enum keel_event_kind {
    KEEL_EVENT_PROMPT = 0, /* a scored prompt token; all of these come first, once a request */
    KEEL_EVENT_TOKEN = 1,  /* a generated token, the one that stops its choice included */
    KEEL_EVENT_FINISH = 2, /* the last event of a choice */
    KEEL_EVENT_RESUMED = 3 /* one of resume_token_ids, with the text that it gave the first time */
} keel_event_kind;

typedef enum keel_finish_reason {
    KEEL_FINISH_NONE = 0,
    KEEL_FINISH_STOP = 1,
    KEEL_FINISH_LENGTH = 2,
    KEEL_FINISH_CANCELLED = 3,
    KEEL_FINISH_ERROR = 4
} keel_finish_reason;

typedef struct keel_token_logprob {
    int32_t token;
    float logprob;
} keel_token_logprob;

/* Logprobs come from the raw logits, before bias, penalties, temperature and filters. */
typedef struct keel_event {
    keel_event_kind kind;
    int32_t choice;
    /* Text that is now final: valid UTF-8 with a final NUL, possibly empty. Bytes that may yet turn
     * out to be part of a character or a stop string come with a later token or the finish. */
    const char *text;
    size_t text_length;

    int32_t token, position; /* the prompt's first token is at position 0 */
    float logprob;
    int32_t top_count;
    const keel_token_logprob *top; /* likeliest first, ties by id */
    const float *logits;           /* the row that predicted `token`, if asked for */
    uint64_t logits_hash;

    keel_finish_reason finish_reason;
    const char *stop_string; /* the stop string that matched, or NULL */
    int32_t stop_token;      /* the entry of stop_token_ids that matched, or -1 */
    int32_t cached_tokens;   /* prompt tokens that this request took from the prefix cache */
    const keel_error *error; /* with KEEL_FINISH_ERROR */
    const float *embedding;  /* with the KEEL_FINISH_LENGTH of a request that asked for it */
    int32_t embedding_size;
} keel_event;

/* The next event, valid until the next call on this request. keel_request_wait blocks, and gives
 * NULL only when every choice has finished; keel_request_poll gives NULL if nothing is ready. */
KEEL_API const keel_event *keel_request_wait(keel_request *request);
KEEL_API const keel_event *keel_request_poll(keel_request *request);

/* Ends the unfinished choices within a step. Each still gets its KEEL_EVENT_FINISH. */
KEEL_API void keel_request_cancel(keel_request *request);

/* Cancels the request if it still runs, and frees it. */
KEEL_API void keel_request_release(keel_request *request);

/* ---- Rows ---- */

/* Runs batches that the caller puts together. One thread at a time. */
typedef struct keel_context keel_context;

typedef struct keel_row {
    int32_t token;
    int32_t position;     /* the number of tokens that its sequence holds before this row */
    int32_t sequence;     /* from 0 to max_num_seqs - 1 */
    int32_t wants_logits; /* 0 or 1 */
} keel_row;

KEEL_API keel_status keel_context_create(keel_model *model, const keel_options *options,
                                         keel_context **context, keel_error *error);
KEEL_API void keel_context_destroy(keel_context *context);
KEEL_API const keel_runtime_info *keel_context_get_info(const keel_context *context);

/* Appends the rows to their sequences, which may be interleaved in any way. A batch larger than
 * max_num_batched_tokens runs as several steps. A refused batch changes nothing. On a GPU this
 * may return before the work is done. */
KEEL_API keel_status keel_context_forward(keel_context *context, const keel_row *rows, size_t count,
                                          keel_error *error);

KEEL_API keel_status keel_context_synchronize(keel_context *context, keel_error *error);

/* Waits for the last batch and gives the logits of its row `row`, valid until the next batch. */
KEEL_API keel_status keel_context_get_logits(keel_context *context, size_t row,
                                             const float **logits, keel_error *error);

/* Forgets a sequence's tokens from position `length` on. A recurrent state cannot be rewound, so a
 * model that has one computes the tokens that stay again. */
KEEL_API keel_status keel_context_truncate(keel_context *context, int32_t sequence, int32_t length,
                                           keel_error *error);

/* ---- Observing a forward pass ---- */

typedef struct keel_op_output {
    int32_t width;
    /* These three are NULL if the output never reached memory. */
    const char *type;       /* "F32", or "BF16" if only that rounding of it did */
    const uint64_t *hashes; /* keel_hash_logits of each row */
    const float *values;    /* row i starts at values[i * stride] */
    size_t stride;
} keel_op_output;

/* An op that has run. It and all that it points to last only as long as the call to on_op. */
typedef struct keel_op {
    const char *name;   /* such as "layers.3.mlp.down" */
    const char *kind;   /* such as "matmul" */
    const char *kernel; /* that ran it, perhaps together with its neighbours */
    const char *device;
    bool head;    /* it multiplied by the model's head, and its output is the returned logits */
    bool unfused; /* it ran apart from its neighbours only because of `every_output` */

    const char *weight;        /* its name in the file (of experts, the first's), or NULL */
    const char *stored_type;   /* in the file */
    const char *computed_type; /* as the kernel read it */
    int32_t weight_rows, weight_columns;
    const char *norm, *bias; /* the names of the vectors that go with the weight, or NULL */

    const keel_row *rows; /* a backend may leave out rows on which no wanted logits depend */
    size_t row_count;
    const int32_t *input_widths;
    size_t input_count;
    const keel_op_output *const *outputs;
    size_t output_count;
} keel_op;

typedef struct keel_observer {
    size_t size;
    /* Called from within keel_context_forward, on its thread, for each op of each step in turn. An
     * op may come in several parts, each with some of its rows. It must not use the context. */
    void (*on_op)(void *argument, const keel_op *op);
    void *argument;
    bool every_output; /* unfuse kernels until each op's output reaches memory */
    uint8_t reserved[7];
} keel_observer;

/* Reports the ops of later batches to a copy of `observer`; NULL ends that. It changes no bit. */
KEEL_API keel_status keel_context_observe(keel_context *context, const keel_observer *observer,
                                          keel_error *error);

/* ---- Checking a device ---- */

typedef struct keel_gpu_info {
    size_t size;
    char name[128];
    char architecture[32]; /* such as "sm_90" or "gfx1151" */
    char runtime[32];      /* such as "HIP 6.4" */
    uint64_t memory_bytes;
    int32_t visible_count; /* of this vendor's GPUs */
    bool shares_memory;    /* with the CPU */
    bool verified;         /* Keel's own tests have passed on real hardware of this architecture */
    bool runs_hopper;
    uint8_t reserved[1];
    char numerics[16]; /* its fastest profile */
} keel_gpu_info;

/* Describes the GPU that the device "cuda" or "rocm" stands for. Set `info->size` first.
 * KEEL_UNSUPPORTED says what is missing; any other failure, that a GPU cannot be used. */
KEEL_API keel_status keel_describe_gpu(const char *device, keel_gpu_info *info, keel_error *error);

/* A tiny model of each family is built in, with seeded weights of mixed types and no tokenizer.
 * This gives their names, and NULL after the last. */
KEEL_API const char *keel_builtin_model_name(size_t index);
KEEL_API keel_status keel_model_open_builtin(const char *name, keel_model **model,
                                             keel_error *error);

typedef struct keel_self_test {
    size_t size;
    /* Called for each op that has equalled the reference, on the caller's thread. May be NULL. */
    void (*on_match)(void *argument, const keel_op *op);
    void *argument;
    bool quick; /* only a few short steps */
    uint8_t reserved[7];
} keel_self_test;

/* Runs the model on the device, instruction set and profile that `options` choose, and holds each
 * op and the sampler to the scalar reference, which is too slow for a large model. A difference in
 * any bit is KEEL_DEVICE_FAILURE, and the message names the op. `options` and `test` may be NULL.
 *
 * Engines and contexts run it by themselves, on tiny models, on a GPU that is not `verified`. */
KEEL_API keel_status keel_run_self_test(keel_model *model, const keel_options *options,
                                        const keel_self_test *test, keel_error *error);

#ifdef __cplusplus
}
#endif

#endif
