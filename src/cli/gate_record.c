/* keel gate record and keel gate replace. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "cli/batch_job.h"
#include "cli/gate.h"
#include "cli/report.h"
#include "verify/case_run.h"

static const flag replace_flags[] = {
    {"reason", "TEXT", flag_text, offsetof(gate_command, reason), "why; the new anchor keeps it"},
    {0},
};

/* ---- The cases ---- */

static bool add_line(anchor *cases, const openai_service *service, const line_reader *reader,
                     const input_line *line) {
    batch_line read;
    openai_error refusal;
    keel_error error;
    const char *problem = NULL;
    if (!batch_read_line(line, &read, &refusal)) {
        problem = refusal.message;
    } else if (case_add_request(cases, service, read.body, &error) != KEEL_OK) {
        problem = error.message;
    }
    if (problem) report("%s: line %" PRIu64 ": %s", reader->name, line->number, problem);
    json_decref(read.object);
    return !problem;
}

static int read_prompts_file(const char *path, const openai_service *service, anchor *cases) {
    line_reader reader;
    if (!line_reader_open(&reader, path, OPENAI_MAX_BODY_BYTES)) return EXIT_BAD_INPUT;
    bool valid = true;
    for (input_line line; valid;) {
        if (line_reader_next(&reader, &line)) {
            valid = add_line(cases, service, &reader, &line);
        } else if (reader.at_end) {
            break;
        } else {
            valid = line_reader_fill(&reader);
        }
    }
    if (valid && !case_count(cases)) report("%s has no requests", reader.name);
    line_reader_close(&reader);
    return valid && case_count(cases) ? EXIT_OK : EXIT_BAD_INPUT;
}

static int reuse_requests(const anchor *old, const openai_service *service, anchor *cases) {
    for (size_t i = 0; i < case_count(old); i++) {
        const anchor_case *one = case_at(old, i);
        keel_error error;
        if (one->choice && i) continue; /* its request has made it already */
        if (case_add_request(cases, service, one->request, &error) != KEEL_OK) {
            report("%s: case %zu: %s", old->path, i, error.message);
            return EXIT_BAD_INPUT;
        }
    }
    return EXIT_OK;
}

/* Without `prompts`, the requests are those of the anchor that has been read. */
static int record(gate_command *run, const char *prompts, anchor *cases) {
    const gate_setting *setting = &run->setting;
    keel_engine *engine;
    keel_error error;
    if (keel_engine_create(setting->model, &setting->options, &engine, &error) != KEEL_OK) {
        return report_error(&error);
    }
    const keel_runtime_info *runtime = keel_engine_get_info(engine);
    const openai_service service = case_service(setting->model, engine);
    int status = prompts ? read_prompts_file(prompts, &service, cases)
                         : reuse_requests(&run->expected, &service, cases);
    if (status == EXIT_OK) {
        report("running %zu case%s on %s", case_count(cases), case_count(cases) == 1 ? "" : "s",
               describe_runtime(runtime).text);
        if (gate_record(setting, engine, cases, &error) != KEEL_OK) status = report_error(&error);
    }
    keel_engine_destroy(engine);
    return status;
}

static int save(gate_command *run, const anchor *cases, const char *path, output_mode mode) {
    keel_error error;
    if (anchor_write(cases, path, mode, &error) != KEEL_OK) return report_error(&error);
    gate_count_kernels(&run->setting, &case_at(cases, 0)->prompt, &case_at(cases, 0)->tokens);
    receipt_add_evidence(run->evidence.receipt, path);
    run->verdict = mode == OUTPUT_NEW ? "recorded" : "replaced";
    report("%s %s", run->verdict, path);
    return EXIT_OK;
}

/* ---- record ---- */

/* Saves the user the wait for a model before a mistyped name is noticed. `prompts` may be NULL. */
static int check_paths(const char *prompts, const char *anchor_path, output_mode mode) {
    if (prompts && strcmp(prompts, "-") != 0 && access(prompts, R_OK) != 0) {
        report("cannot open %s: %s", prompts, strerror(errno));
        return EXIT_BAD_INPUT;
    }
    output_file file;
    keel_error error;
    if (output_open(&file, anchor_path, mode, &error) != KEEL_OK) return report_error(&error);
    output_abandon(&file);
    return EXIT_OK;
}

int command_gate_record(int argc, char **argv) {
    gate_command run;
    gate_command_init(&run);
    const command_syntax syntax = {
        .name = "gate record",
        .operands = {"MODEL", "PROMPTS", "ANCHOR"},
        .description =
            "Runs the requests in PROMPTS, which are lines as for keel batch, and stores each "
            "token\n"
            "with its top logprobs and a hash of its logits in the new file ANCHOR. A request is\n"
            "greedy unless it says otherwise. One anchor serves every device of a profile.\n"
            "It never overwrites; see keel gate replace.\n",
        .groups = {{"Evidence", evidence_flags, &run.evidence},
                   {"Engine", engine_flags, &run.setting.options}},
    };
    const char *operands[3];
    parse_arguments(&syntax, argc, argv, operands);
    anchor cases = {0};
    int status = evidence_begin(&run.evidence, syntax.name, argc, argv);
    if (status == EXIT_OK) status = check_paths(operands[1], operands[2], OUTPUT_NEW);
    if (status == EXIT_OK) status = gate_command_load(&run, operands[0], NULL);
    if (status == EXIT_OK) status = record(&run, operands[1], &cases);
    if (status == EXIT_OK) status = save(&run, &cases, operands[2], OUTPUT_NEW);
    anchor_free(&cases);
    return gate_command_end(&run, status);
}

/* ---- replace ---- */

static int ask_oracle(gate_command *run, const anchor *cases) {
    buffer reasons = {0};
    const bool agrees = gate_oracle_agrees(&run->setting, cases, &reasons);
    if (!agrees) {
        report("the oracle does not agree with the new result, so the anchor stays");
        if (reasons.data) print_harmless(stderr, reasons.data, reasons.length);
        run->verdict = "refused";
    }
    buffer_free(&reasons);
    return agrees ? EXIT_OK : EXIT_FAILED;
}

static int replace(gate_command *run, const char *prompts, anchor *cases) {
    const anchor *old = &run->expected;
    if (!old->document) {
        report("%s holds another engine's tokens, which Keel does not replace", old->path);
        return EXIT_BAD_INPUT;
    }
    int status = record(run, prompts, cases);
    if (status == EXIT_OK) status = ask_oracle(run, cases);
    if (status != EXIT_OK) return status;
    keel_error error;
    if (gate_note_replacement(&run->setting, cases, old, run->reason, &error) != KEEL_OK) {
        return report_error(&error);
    }
    return save(run, cases, old->path, OUTPUT_REPLACE);
}

int command_gate_replace(int argc, char **argv) {
    gate_command run;
    gate_command_init(&run);
    const command_syntax syntax = {
        .name = "gate replace",
        .operands = {"MODEL", "[PROMPTS]", "ANCHOR"},
        .description =
            "Records ANCHOR again, from PROMPTS or else from its own requests. It needs a "
            "--reason,\n"
            "and an --oracle that agrees with the new result. The new anchor keeps the reason and\n"
            "the old one's SHA-256.\n",
        .groups = {{"Options", replace_flags, &run},
                   {"Oracle", oracle_flags, &run},
                   {"Evidence", evidence_flags, &run.evidence},
                   {"Engine", engine_flags, &run.setting.options}},
    };
    const char *operands[3];
    parse_arguments(&syntax, argc, argv, operands);
    if (!run.reason || !run.reason[strspn(run.reason, " \t\r\n")] || !run.oracle_path) {
        report("an anchor is replaced only with --reason TEXT and --oracle FILE");
        return EXIT_BAD_INPUT;
    }
    anchor cases = {0};
    int status = evidence_begin(&run.evidence, syntax.name, argc, argv);
    if (status == EXIT_OK) status = check_paths(operands[1], operands[2], OUTPUT_REPLACE);
    if (status == EXIT_OK) status = gate_command_load(&run, operands[0], operands[2]);
    if (status == EXIT_OK) status = replace(&run, operands[1], &cases);
    anchor_free(&cases);
    return gate_command_end(&run, status);
}
