/* keel gate, with its subcommands check and verify. */
#include "cli/gate.h"

#include <string.h>

#include "cli/commands.h"
#include "cli/report.h"
#include "openai/suggestion.h"
#include "verify/oracle.h"

#define AT(member) offsetof(gate_command, member)

static const float DEFAULT_NEAR_TIE = 0.5F;

const flag oracle_flags[] = {
    {"oracle", "FILE", flag_text, AT(oracle_path), "the scores that scripts/oracle.py wrote"},
    {"tolerance", "NATS", flag_number, AT(setting.tolerance),
     "how far a logprob may be from the oracle's"},
    {0},
};

static const flag check_flags[] = {
    {"near-tie", "NATS", flag_number, AT(setting.near_tie),
     "the gap that another engine's token may have (0.5)"},
    {"reference-cases", "N", flag_count, AT(setting.reference_cases),
     "run at most N on the slow reference (default: all that differ)"},
    {"json", NULL, flag_on, AT(json), "print one JSON object"},
    {0},
};

static const flag verify_flags[] = {
    {"json", NULL, flag_on, 0, "print one JSON object"},
    {0},
};

/* ---- Shared ---- */

void gate_command_init(gate_command *run) {
    *run = (gate_command){.setting = {.options = {.size = sizeof(keel_options)},
                                      .hashes = &run->hashes,
                                      .tolerance = -1,
                                      .near_tie = DEFAULT_NEAR_TIE,
                                      .reference_cases = INT32_MAX,
                                      .report = report}};
}

static keel_status read_files(gate_command *run, const char *anchor_path, keel_error *error) {
    keel_status status = anchor_path ? anchor_read(anchor_path, &run->expected, error) : KEEL_OK;
    if (status != KEEL_OK || !run->oracle_path) return status;
    run->setting.oracle = &run->oracle;
    status = oracle_read(run->oracle_path, &run->oracle, error);
    if (status == KEEL_OK) receipt_add_evidence(run->evidence.receipt, run->oracle_path);
    return status;
}

int gate_command_load(gate_command *run, const char *model, const char *anchor_path) {
    keel_error error;
    if (read_files(run, anchor_path, &error) != KEEL_OK) return report_error(&error);
    const int status = session_open_model(&run->opened, model);
    if (status != EXIT_OK) return status;
    if (model_hashes_read(run->opened.path, &run->hashes, &error) != KEEL_OK) {
        return report_error(&error);
    }
    run->setting.model = run->opened.model;
    run->setting.model_path = run->opened.path;
    run->setting.receipt = run->evidence.receipt;
    receipt_add_model_hashes(run->evidence.receipt, &run->hashes);
    return EXIT_OK;
}

int gate_command_end(gate_command *run, int status) {
    session_close(&run->opened);
    model_hashes_free(&run->hashes);
    anchor_free(&run->expected);
    anchor_free(&run->oracle);
    return evidence_end(&run->evidence, run->verdict, status);
}

/* ---- check and verify ---- */

static int check(gate_command *run) {
    const anchor *expected = &run->expected;
    receipt_add_evidence(run->evidence.receipt, expected->path);
    for (size_t i = 0; i < json_array_size(expected->prompt_files); i++) {
        receipt_add_evidence(run->evidence.receipt,
                             json_string_value(json_array_get(expected->prompt_files, i)));
    }
    finding found = {0};
    keel_error error;
    if (gate_check(&run->setting, expected, &run->verdict, &found, &error) == KEEL_OK) {
        return print_finding(&found, run->json);
    }
    finding_free(&found);
    return report_error(&error);
}

static int command_gate_check(int argc, char **argv) {
    gate_command run;
    gate_command_init(&run);
    const command_syntax syntax = {
        .name = "gate check",
        .operands = {"MODEL", "ANCHOR"},
        .description =
            "Runs every case of ANCHOR, and again across KV page boundaries, and gives a verdict.\n"
            "ANCHOR is from keel gate record, or is another engine's greedy tokens: JSON lines of\n"
            "{\"prompt\": [ids], \"token_ids\": [ids]}, or an .npy file beside p0_prompt.i32, ...\n"
            "\n"
            "  pass          nothing differs (exit status 0)\n"
            "  near-tie      another engine's tokens differ only where two are close (0)\n"
            "  artifact      the model, tokenizer or profile is not the anchor's or oracle's (1)\n"
            "  execution     this device departs from the reference, or Keel from the oracle (1)\n"
            "  anchor        device, reference and oracle agree against the anchor (1)\n"
            "  inconclusive  it names the next thing to run (1)\n",
        .groups = {{"Options", check_flags, &run},
                   {"Oracle", oracle_flags, &run},
                   {"Evidence", evidence_flags, &run.evidence},
                   {"Engine", engine_flags, &run.setting.options}},
    };
    const char *operands[2];
    parse_arguments(&syntax, argc, argv, operands);
    int status = evidence_begin(&run.evidence, syntax.name, argc, argv);
    if (status == EXIT_OK) status = gate_command_load(&run, operands[0], operands[1]);
    if (status == EXIT_OK) status = check(&run);
    return gate_command_end(&run, status);
}

static int command_gate_verify(int argc, char **argv) {
    bool json = false;
    const command_syntax syntax = {
        .name = "gate verify",
        .operands = {"RECEIPT"},
        .description = "Hashes again every file that a receipt names. The exit status is 1 if any "
                       "has\nchanged, or if the run that wrote the receipt broke off.\n",
        .groups = {{"Options", verify_flags, &json}},
    };
    const char *path;
    parse_arguments(&syntax, argc, argv, &path);
    finding found = {0};
    keel_error error;
    if (receipt_verify(path, &found, &error) == KEEL_OK) return print_finding(&found, json);
    finding_free(&found);
    return report_error(&error);
}

/* ---- The subcommands ---- */

static const struct subcommand {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *operands, *summary;
} subcommands[] = {
    {"record", command_gate_record, "MODEL PROMPTS ANCHOR", "store what the model gives now"},
    {"check", command_gate_check, "MODEL ANCHOR", "say whether it still does, and if not, why"},
    {"replace", command_gate_replace, "MODEL [PROMPTS] ANCHOR",
     "record again, with a reason and an oracle"},
    {"verify", command_gate_verify, "RECEIPT", "hash again what a receipt names"},
    {0},
};

static void print_help(FILE *stream) {
    fputs("Usage: keel gate SUBCOMMAND [arguments]\n\n", stream);
    for (const struct subcommand *entry = subcommands; entry->name; entry++) {
        fprintf(stream, "  %-8s%-24s%s\n", entry->name, entry->operands, entry->summary);
    }
    fputs("\n'keel gate SUBCOMMAND --help' describes one.\n", stream);
}

int command_gate(int argc, char **argv) {
    if (!argc) {
        print_help(stderr);
        return EXIT_BAD_INPUT;
    }
    if (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0) {
        print_help(stdout);
        return flush_output() ? EXIT_OK : EXIT_FAILED;
    }
    suggestion search = {.typed = argv[0]};
    for (const struct subcommand *entry = subcommands; entry->name; entry++) {
        if (strcmp(entry->name, argv[0]) == 0) return entry->run(argc - 1, argv + 1);
        suggestion_consider(&search, entry->name);
    }
    if (search.best) {
        report("unknown subcommand '%s'; did you mean '%s'?", argv[0], search.best);
    } else {
        report("unknown subcommand '%s'; see 'keel gate --help'", argv[0]);
    }
    return EXIT_BAD_INPUT;
}
