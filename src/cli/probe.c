/* keel probe, of Keel and of llama.cpp. */
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/probe_command.h"
#include "cli/report.h"
#include "cli/session.h"
#include "hub/hub.h"
#include "verify/failure.h"
#include "verify/probe_rows.h"

_Static_assert((int)LONGEST_LIST <= (int)PROBE_MOST_PROMPTS, "--lengths fits a probe");

typedef struct batch_choices {
    number_list lengths;
    probe_settings settings;
} batch_choices;

static const char *flag_flash_attention(const char *text, void *value) {
    static const char *const names[] = {"auto", "off", "on"};
    for (int32_t i = 0; i < 3; i++) {
        if (strcmp(text, names[i]) != 0) continue;
        *(int32_t *)value = i - 1;
        return NULL;
    }
    return "on, off or auto";
}

#define BATCH(member) offsetof(batch_choices, member)
#define LLAMA(member) offsetof(probe_llama, member)

static const flag batch_flags[] = {
    {"lengths", "N,...", flag_list, BATCH(lengths), "tokens in each prompt (default: 6,5,6,7)"},
    {"ubatch-size", "N", flag_positive, BATCH(settings.microbatch_limit),
     "the most rows in a microbatch (default: 512)"},
    {"combined-first", NULL, flag_on, BATCH(settings.combined_first),
     "start with the combined batch"},
    {0},
};

static const flag llama_flags[] = {
    {"llama-cpp", "ADAPTER", flag_text, LLAMA(adapter), "what 'make llama-adapter' has built"},
    {"n-gpu-layers", "N", flag_count, LLAMA(options.gpu_layers), "0 uses no GPU (default: all)"},
    {"threads", "N", flag_positive, LLAMA(options.threads), "CPU threads"},
    {"flash-attn", "on|off|auto", flag_flash_attention, LLAMA(options.flash_attention),
     "as in llama.cpp"},
    {"kv-unified", NULL, flag_on, LLAMA(options.kv_unified), "as in llama.cpp"},
    {"enforce-eager", NULL, flag_on, LLAMA(graphs_off), "neither replay nor reuse graphs"},
    {0},
};

static bool settle_prompts(const probe_command *command, batch_choices *batch) {
    probe_settings *settings = &batch->settings;
    const number_list *lengths = &batch->lengths;
    if (lengths->count && command->prompts.count) {
        report("--lengths cuts the probe's own prompts, so it does not go with --prompt");
        return false;
    }
    settings->repeats = command->repeats;
    if (lengths->count) {
        settings->prompt_count = (int32_t)lengths->count;
        memcpy(settings->lengths, lengths->values, sizeof lengths->values);
    } else if (command->prompts.count) {
        settings->prompt_count = command->prompts.count;
        settings->texts = command->prompts.texts;
    }
    return true;
}

static keel_status run_on_keel(probe_command *command, const char *path,
                               const keel_options *options, const probe_settings *settings,
                               keel_error *error) {
    keel_model *model;
    VERIFY_TRY(keel_model_open(path, &model, error));
    receipt *kept = command->evidence.receipt;
    receipt_add_model(kept, path);
    const keel_status status = probe_keel(model, options, settings, &command->record, kept, error);
    keel_model_close(model);
    return status;
}

int command_probe(int argc, char **argv) {
    if (has_flag(argc, argv, "url")) return command_probe_url(argc, argv);
    probe_command command = probe_command_defaults();
    batch_choices batch = {.settings = probe_default_settings()};
    keel_options options = {.size = sizeof options};
    probe_llama llama = {.options = {.gpu_layers = -1, .flash_attention = -1}};
    command_syntax syntax = {
        .name = "probe",
        .operands = {"MODEL"},
        .description =
            "Runs a first prefill three ways: each prompt alone, all in one batch, and the same\n"
            "rows as synchronized microbatches. Tells identical logits from rounding drift and\n"
            "from corruption, which exits 1. For other engines, see\n"
            "'keel probe --llama-cpp ADAPTER --help' and 'keel probe --url URL --help'.\n",
        .groups = {{"Batches", batch_flags, &batch},
                   {"Options", probe_flags, &command},
                   {"Evidence", evidence_flags, &command.evidence},
                   {"Engine", engine_flags, &options}},
    };
    if (has_flag(argc, argv, "llama-cpp")) {
        syntax.name = "probe --llama-cpp ADAPTER";
        command.evidence.loads_comparator = true;
        syntax.groups[3] = (flag_group){"llama.cpp", llama_flags, &llama};
        syntax.groups[4] = (flag_group){"In a receipt", comparator_flags, &command.evidence};
    }
    const char *name;
    parse_arguments(&syntax, argc, argv, &name);
    if (!settle_prompts(&command, &batch)) return EXIT_BAD_INPUT;
    const int begun = probe_command_begin(&command, "probe", argc, argv);
    if (begun != EXIT_OK) return begun;

    probe_record *record = &command.record;
    probe_record_set(record, record->document, "model", document_string(name));
    keel_error error;
    char *path;
    keel_status status = hub_resolve(name, &path, &error);
    llama.model = path;
    if (status == KEEL_OK && llama.adapter) {
        status = probe_llama_cpp(&llama, &batch.settings, record, command.evidence.receipt, &error);
    } else if (status == KEEL_OK) {
        status = run_on_keel(&command, path, &options, &batch.settings, &error);
    }
    free(path);
    return probe_command_end(&command, status == KEEL_OK ? NULL : &error);
}
