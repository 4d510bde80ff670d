#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/report.h"
#include "cli/session.h"
#include "terminal/size.h"

enum { MOST_TYPES = 64 };

typedef struct inspect_settings {
    int32_t max_model_len;
    bool json;
} inspect_settings;

static const flag inspect_flags[] = {
    {"max-model-len", "N", flag_tokens, offsetof(inspect_settings, max_model_len),
     "tokens to size the memory for (default: the model's)"},
    {"json", NULL, flag_on, offsetof(inspect_settings, json), "print JSON"},
    {0},
};

typedef struct type_total {
    const char *name;
    uint64_t tensors, parameters, bytes;
} type_total;

typedef struct model_facts {
    const char *name;
    const keel_model_info *info;
    keel_request_options sampling;
    type_total types[MOST_TYPES];
    size_t type_count;
    int32_t max_model_len;
    uint64_t kv_bytes, total_bytes; /* for one sequence of max_model_len */
    const keel_tokenizer *tokenizer;
    bool has_template;
    keel_error template_error; /* why it has none */
} model_facts;

static void add_up_types(const keel_model *model, model_facts *facts) {
    const keel_tensor_info *tensor;
    for (size_t i = 0; (tensor = keel_model_get_tensor(model, i)); i++) {
        size_t at = 0;
        while (at < facts->type_count && strcmp(facts->types[at].name, tensor->type) != 0) at++;
        assert(at < MOST_TYPES);
        if (at == facts->type_count) facts->types[facts->type_count++].name = tensor->type;
        facts->types[at].tensors++;
        facts->types[at].parameters += (uint64_t)(tensor->rows * tensor->columns);
        facts->types[at].bytes += tensor->bytes;
    }
}

static int gather_facts(keel_model *model, int32_t max_model_len, model_facts *facts) {
    keel_error error;
    if (keel_model_get_tokenizer(model, &facts->tokenizer, &error)) return report_error(&error);
    const keel_chat_template *chat_template;
    facts->has_template =
        keel_model_get_chat_template(model, &chat_template, &facts->template_error) == KEEL_OK;
    facts->info = keel_model_get_info(model);
    facts->max_model_len = max_model_len ? max_model_len : facts->info->context_length;
    if (facts->max_model_len > facts->info->context_length) {
        report("warning: --max-model-len %d is beyond the model's context of %d tokens",
               max_model_len, facts->info->context_length);
    }
    facts->kv_bytes = facts->info->kv_bytes_per_token * (uint64_t)facts->max_model_len;
    facts->total_bytes =
        facts->info->weight_bytes + facts->kv_bytes + facts->info->state_bytes_per_sequence;
    keel_request_defaults(model, &facts->sampling, sizeof facts->sampling);
    add_up_types(model, facts);
    return EXIT_OK;
}

/* ---- JSON ---- */

static void write_sampling(buffer *out, const keel_request_options *sampling) {
    buffer_format(out, ",\"sampling\":{\"top_k\":%d,\"temperature\":", sampling->top_k);
    buffer_float(out, sampling->temperature);
    buffer_key(out, "top_p");
    buffer_float(out, sampling->top_p);
    buffer_key(out, "min_p");
    buffer_float(out, sampling->min_p);
    buffer_key(out, "repetition_penalty");
    buffer_float(out, sampling->repetition_penalty);
    buffer_text(out, "}");
}

/* A model without such layers has no such member. */
static void write_special_layers(buffer *out, const keel_model_info *info) {
    if (info->recurrent_layers) {
        buffer_format(out, ",\"recurrent\":{\"layers\":%d,\"key_heads\":%d,\"value_heads\":%d",
                      info->recurrent_layers, info->recurrent_key_heads,
                      info->recurrent_value_heads);
        buffer_format(out, ",\"key_size\":%d,\"value_size\":%d}", info->recurrent_key_size,
                      info->recurrent_value_size);
    }
    if (info->expert_layers) {
        buffer_format(out, ",\"experts\":{\"layers\":%d,\"count\":%d,\"per_token\":%d",
                      info->expert_layers, info->experts, info->experts_per_token);
        buffer_format(out, ",\"size\":%d,\"shared_size\":%d,\"active_parameters\":%" PRIu64 "}",
                      info->expert_size, info->shared_expert_size, info->active_parameters);
    }
}

static void write_json(buffer *out, const model_facts *facts) {
    const keel_model_info *info = facts->info;
    buffer_text(out, "{");
    buffer_member(out, "model", facts->name);
    buffer_member(out, "architecture", info->architecture);
    buffer_format(out, ",\"layers\":%d,\"hidden_size\":%d,\"feed_forward_size\":%d", info->layers,
                  info->hidden_size, info->feed_forward_size);
    buffer_format(out, ",\"heads\":%d,\"kv_heads\":%d,\"head_size\":%d", info->heads,
                  info->kv_heads, info->head_size);
    buffer_format(out, ",\"vocabulary_size\":%d,\"context_length\":%d,\"tied_head\":%s",
                  info->vocabulary_size, info->context_length, info->tied_head ? "true" : "false");
    buffer_format(out, ",\"lacks_head\":%s", info->lacks_head ? "true" : "false");
    buffer_member(out, "rotary", info->rotary);
    write_special_layers(out, info);
    buffer_format(out, ",\"parameters\":%" PRIu64 ",\"weight_bytes\":%" PRIu64 ",\"types\":[",
                  info->parameters, info->weight_bytes);
    for (const type_total *type = facts->types; type < facts->types + facts->type_count; type++) {
        buffer_comma(out);
        buffer_text(out, "{");
        buffer_member(out, "type", type->name);
        buffer_format(out, ",\"tensors\":%" PRIu64 ",\"parameters\":%" PRIu64, type->tensors,
                      type->parameters);
        buffer_format(out, ",\"bytes\":%" PRIu64 "}", type->bytes);
    }
    buffer_format(out, "],\"kv_bytes_per_token\":%" PRIu64, info->kv_bytes_per_token);
    buffer_format(out, ",\"max_model_len\":%d,\"kv_bytes\":%" PRIu64, facts->max_model_len,
                  facts->kv_bytes);
    buffer_format(out, ",\"state_bytes\":%" PRIu64 ",\"total_bytes\":%" PRIu64,
                  info->state_bytes_per_sequence, facts->total_bytes);
    buffer_format(out, ",\"has_tokenizer\":%s,\"has_chat_template\":%s,\"eos_tokens\":[",
                  facts->tokenizer ? "true" : "false", facts->has_template ? "true" : "false");
    buffer_ids(out, info->eos_tokens, info->eos_token_count);
    buffer_text(out, "]");
    write_sampling(out, &facts->sampling);
    buffer_text(out, ",\"warnings\":[");
    for (size_t i = 0; i < info->warning_count; i++) {
        buffer_comma(out);
        buffer_string(out, info->warnings[i], strlen(info->warnings[i]));
    }
    buffer_text(out, "]}\n");
}

/* ---- Text ---- */

static void write_size(buffer *out, uint64_t bytes, const char *after) {
    buffer_format(out, "%s%s", format_size((double)bytes).text, after);
}

static void write_memory(buffer *out, const model_facts *facts) {
    buffer_text(out, "weights        ");
    write_size(out, facts->info->weight_bytes, "\n");
    for (const type_total *type = facts->types; type < facts->types + facts->type_count; type++) {
        buffer_format(out, "  %-13s", type->name);
        write_size(out, type->bytes, "");
        buffer_format(out, " in %" PRIu64 " tensors\n", type->tensors);
    }
    buffer_text(out, "KV cache       ");
    write_size(out, facts->info->kv_bytes_per_token, " a token, ");
    write_size(out, facts->kv_bytes, "");
    buffer_format(out, " for a sequence of %d\n", facts->max_model_len);
    if (facts->info->recurrent_layers) {
        buffer_text(out, "state          ");
        write_size(out, facts->info->state_bytes_per_sequence,
                   " a sequence, and as much for each snapshot\n");
    }
    buffer_text(out, "memory         ");
    write_size(out, facts->total_bytes, " for the weights and that sequence\n");
}

static void write_layers(buffer *out, const keel_model_info *info) {
    buffer_format(out, "layers         %d, hidden size %d", info->layers, info->hidden_size);
    if (info->feed_forward_size)
        buffer_format(out, ", feed-forward size %d", info->feed_forward_size);
    buffer_format(out, "\nattention      %d heads and %d KV heads of size %d\n", info->heads,
                  info->kv_heads, info->head_size);
    if (info->recurrent_layers) {
        buffer_format(
            out,
            "recurrent      in %d layers, %d key heads of size %d and %d value heads of size %d\n",
            info->recurrent_layers, info->recurrent_key_heads, info->recurrent_key_size,
            info->recurrent_value_heads, info->recurrent_value_size);
    }
    if (info->expert_layers) {
        buffer_format(out, "experts        in %d layers, %d of %d of size %d", info->expert_layers,
                      info->experts_per_token, info->experts, info->expert_size);
        if (info->shared_expert_size)
            buffer_format(out, " and a shared one of %d", info->shared_expert_size);
        buffer_format(out, "; %" PRIu64 " parameters a token\n", info->active_parameters);
    }
}

static void write_table(buffer *out, const model_facts *facts) {
    const keel_model_info *info = facts->info;
    const keel_request_options *sampling = &facts->sampling;
    buffer_format(out, "model          %s\n", facts->name);
    buffer_format(out, "architecture   %s, %" PRIu64 " parameters\n", info->architecture,
                  info->parameters);
    write_layers(out, info);
    const char *head = info->tied_head ? "head tied" : "head not tied";
    buffer_format(out, "vocabulary     %d, %s\n", info->vocabulary_size,
                  info->lacks_head ? "no head: embeddings only" : head);
    buffer_format(out, "context        %d tokens\n", info->context_length);
    buffer_format(out, "rotary         %s\n", info->rotary);
    write_memory(out, facts);
    buffer_format(out, "tokenizer      %s\n", facts->tokenizer ? "yes" : "no: token ids only");
    buffer_format(out, "chat template  %s%s\n", facts->has_template ? "yes" : "no: ",
                  facts->has_template ? "" : facts->template_error.message);
    buffer_text(out, "end tokens     [");
    buffer_ids(out, info->eos_tokens, info->eos_token_count);
    buffer_format(out,
                  "]\nsampling       temperature %g, top-k %d, top-p %g, min-p %g, "
                  "repetition penalty %g\n",
                  sampling->temperature, sampling->top_k, sampling->top_p, sampling->min_p,
                  sampling->repetition_penalty);
    for (size_t i = 0; i < info->warning_count; i++) {
        buffer_format(out, "warning        %s\n", info->warnings[i]);
    }
}

static int print_facts(const model_facts *facts, bool json) {
    buffer out = {0};
    (json ? write_json : write_table)(&out, facts);
    bool whole = !out.failed;
    if (whole) {
        print_harmless(stdout, out.data, out.length);
    } else {
        report("out of memory");
    }
    buffer_free(&out);
    return whole && flush_output() ? EXIT_OK : EXIT_FAILED;
}

int command_inspect(int argc, char **argv) {
    inspect_settings settings = {0};
    const command_syntax syntax = {
        .name = "inspect",
        .operands = {"MODEL"},
        .description =
            "Checks a model and describes it as Keel reads it, without running it: its\n"
            "shape, rotary settings, types, sampling defaults and the memory it needs.\n",
        .groups = {{"Options", inspect_flags, &settings}},
    };
    model_facts facts = {0};
    parse_arguments(&syntax, argc, argv, &facts.name);
    keel_model *model;
    int status = open_model(facts.name, &model);
    if (status != EXIT_OK) return status;
    status = check_chat_template(model);
    if (status == EXIT_OK) status = gather_facts(model, settings.max_model_len, &facts);
    if (status == EXIT_OK) status = print_facts(&facts, settings.json);
    keel_model_close(model);
    return status;
}
