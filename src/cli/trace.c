#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/evidence.h"
#include "cli/report.h"
#include "cli/session.h"
#include "openai/request.h"
#include "verify/trace.h"

#define SEPARATORS "[], \t\r\n"

typedef struct trace_settings {
    const char *token_ids, *output;
    bool json;
} trace_settings;

static const flag trace_flags[] = {
    {"token-ids", "ID,ID,...", flag_text, offsetof(trace_settings, token_ids),
     "the prompt, as tokens"},
    {"o", "FILE", flag_text, offsetof(trace_settings, output),
     "also save the values, for numpy.load and keel diff"},
    {"json", NULL, flag_on, offsetof(trace_settings, json), "print one JSON object"},
    {0},
};

/* ---- The prompt ---- */

static bool read_ids(const char *text, int32_t vocabulary, buffer *ids) {
    for (const char *at = text; *(at += strspn(at, SEPARATORS));) {
        char *end;
        const long long id = strtoll(at, &end, 10);
        if (!isdigit((unsigned char)*at) || !strchr(SEPARATORS, *end) || id >= vocabulary) {
            report("--token-ids must be whole numbers from 0 to %d, not '%.*s'", vocabulary - 1,
                   (int)strcspn(at, SEPARATORS), at);
            return false;
        }
        buffer_append(ids, &(int32_t){(int32_t)id}, sizeof(int32_t));
        at = end;
    }
    return true;
}

static bool encode(keel_model *model, const char *text, buffer *ids) {
    const keel_tokenizer *tokenizer;
    int32_t *tokens;
    size_t count;
    keel_error error = {.message = "this model has no tokenizer; give --token-ids"};
    if (keel_model_get_tokenizer(model, &tokenizer, &error) != KEEL_OK || !tokenizer ||
        keel_tokenizer_encode(tokenizer, text, strlen(text), KEEL_ENCODE_ADD_SPECIAL, &tokens,
                              &count, &error) != KEEL_OK) {
        report("%s", error.message);
        return false;
    }
    buffer_append(ids, tokens, count * sizeof *tokens);
    keel_free(tokens);
    return true;
}

static bool read_prompt(keel_model *model, const char *text, const char *token_ids, buffer *ids) {
    const int32_t vocabulary = keel_model_get_info(model)->vocabulary_size;
    if (!(text ? encode(model, text, ids) : read_ids(token_ids, vocabulary, ids))) return false;
    if (ids->failed || !ids->length) report(ids->failed ? "out of memory" : "the prompt is empty");
    return !ids->failed && ids->length;
}

/* ---- The table ---- */

static int widest(const json_t *list, const char *key) {
    size_t width = strlen(key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const size_t length = strlen(document_text(json_array_get(list, i), key));
        if (length > width) width = length;
    }
    return (int)width;
}

static void describe_weight(buffer *text, const json_t *op) {
    const json_t *shape = json_object_get(op, "weight_shape");
    if (!json_is_array(shape)) return;
    buffer_format(text, "  %s %lldx%lld %s", document_text(op, "weight"),
                  json_integer_value(json_array_get(shape, 0)),
                  json_integer_value(json_array_get(shape, 1)), document_text(op, "stored_type"));
    if (strcmp(document_text(op, "stored_type"), document_text(op, "computed_type")) != 0) {
        buffer_format(text, " as %s", document_text(op, "computed_type"));
    }
}

static void describe_output(buffer *text, const json_t *op, const json_t *output) {
    char shape[48];
    snprintf(shape, sizeof shape, "%lldx%lld", document_integer(op, "rows"),
             document_integer(output, "width"));
    const char *hash = document_text(output, "hash");
    buffer_format(text, "%-11s %-4s  %s", shape, document_text(output, "type"),
                  hash[0] ? hash : "(not in memory) ");
    if (json_is_integer(json_object_get(output, "not_finite_at"))) buffer_text(text, " not finite");
}

static void describe_ops(buffer *text, const json_t *ops) {
    const int name_width = widest(ops, "name"), kernel_width = widest(ops, "kernel");
    buffer_format(text, "%-*s  %-*s  device  %-16s  %-16s  weight\n", name_width, "op",
                  kernel_width, "kernel", "output", "hash");
    size_t index, place;
    json_t *op, *output;
    json_array_foreach(ops, index, op) {
        json_array_foreach(json_object_get(op, "outputs"), place, output) {
            buffer_format(text, "%-*s  %-*s  %-6s  ", name_width, document_text(op, "name"),
                          kernel_width, document_text(op, "kernel"), document_text(op, "device"));
            describe_output(text, op, output);
            describe_weight(text, op);
            if (json_is_true(json_object_get(op, "unfused"))) buffer_text(text, "  (unfused)");
            buffer_text(text, json_is_true(json_object_get(op, "head")) ? "  (head)\n" : "\n");
        }
    }
}

static void describe(buffer *text, const json_t *document) {
    describe_ops(text, json_object_get(document, "ops"));
    buffer_format(text, "\n%zu tokens on %s (%s), numerics %s v%lld. Ops by kernel and device:\n",
                  json_array_size(json_object_get(document, "token_ids")),
                  document_text(document, "device"), document_text(document, "device_name"),
                  document_text(document, "numerics"),
                  document_integer(document, "numerics_version"));
    size_t index;
    json_t *tally;
    json_array_foreach(json_object_get(document, "kernels"), index, tally) {
        buffer_format(text, "%6lld  %s on %s\n", document_integer(tally, "ops"),
                      document_text(tally, "kernel"), document_text(tally, "device"));
    }
}

/* ---- The command ---- */

static keel_status trace_and_save(keel_model *model, const keel_options *options, const buffer *ids,
                                  const char *path, trace *traced, keel_error *error) {
    const trace_request prompt = {.tokens = ids_in(ids),
                                  .count = id_count(ids),
                                  .prompt_count = id_count(ids),
                                  .every_output = path,
                                  .keeps_values = path};
    output_file file = {0};
    keel_status status = path ? trace_open_output(&file, path, error) : KEEL_OK;
    if (status == KEEL_OK) status = trace_run(model, options, &prompt, traced, error);
    if (status == KEEL_OK && path) status = trace_write(traced, file.stream, error);
    if (status == KEEL_OK && path) status = output_commit(&file, error);
    output_abandon(&file);
    return status;
}

static int run_trace(keel_model *model, const keel_options *options, const buffer *ids,
                     const trace_settings *settings) {
    trace traced = {0};
    keel_error error;
    if (trace_and_save(model, options, ids, settings->output, &traced, &error) != KEEL_OK) {
        trace_free(&traced);
        return report_error(&error);
    }
    finding found = {.passed = true, .json = json_incref(traced.document)};
    trace_free(&traced);
    describe(&found.text, found.json);
    return print_finding(&found, settings->json);
}

int command_trace(int argc, char **argv) {
    keel_options options = {.size = sizeof options};
    trace_settings settings = {0};
    const command_syntax syntax = {
        .name = "trace",
        .operands = {"MODEL", "[PROMPT]"},
        .description =
            "Runs one forward pass over the prompt, with no chat template, and lists each op that\n"
            "ran: its kernel and device, its weight, and a hash of its output.\n"
            "\n"
            "  keel trace MODEL \"Once upon a time\" -o trace.npz\n",
        .groups = {{"Options", trace_flags, &settings}, {"Engine", engine_flags, &options}},
    };
    const char *operands[2];
    parse_arguments(&syntax, argc, argv, operands);
    if (!operands[1] == !settings.token_ids) {
        report("give either a PROMPT or --token-ids; see 'keel trace --help'");
        return EXIT_BAD_INPUT;
    }

    session opened;
    buffer ids = {0};
    int status = session_open_model(&opened, operands[0]);
    if (status == EXIT_OK) {
        status = read_prompt(opened.model, operands[1], settings.token_ids, &ids)
                     ? run_trace(opened.model, &options, &ids, &settings)
                     : EXIT_BAD_INPUT;
    }
    buffer_free(&ids);
    session_close(&opened);
    return status;
}
