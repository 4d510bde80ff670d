#include "cli/probe_command.h"

#include <string.h>

#include "cli/report.h"
#include "verify/probe_rows.h"

static const char *flag_prompt(const char *text, void *value) {
    prompt_list *list = value;
    if (list->count == PROBE_MOST_PROMPTS) return "given at most 16 times";
    list->texts[list->count++] = text;
    return text[0] ? NULL : "some text";
}

#define AT(member) offsetof(probe_command, member)

const flag probe_flags[] = {
    {"prompt", "TEXT", flag_prompt, AT(prompts), "a prompt of your own; give one for each"},
    {"repeats", "N", flag_repeats, AT(repeats), "times to run each way (default: 2)"},
    {"exact", NULL, flag_on, AT(standard.exact), "fail on rounding drift too"},
    {"drift-limit", "NATS", flag_number, AT(standard.drift_limit),
     "the largest logprob gap that is drift (default: 2)"},
    {"output", "FILE", flag_text, AT(output), "save the record (default: beside the receipt)"},
    {"json", NULL, flag_on, AT(json), "print the record"},
    {0},
};

probe_command probe_command_defaults(void) {
    return (probe_command){.repeats = probe_default_settings().repeats,
                           .standard.drift_limit = PROBE_DRIFT_LIMIT};
}

/* The record of stock.json is stock.probe.json. */
static void name_after_receipt(probe_command *command) {
    const char *path = command->evidence.receipt_path, *ending = strrchr(path, '.');
    const size_t stem =
        ending && strcmp(ending, ".json") == 0 ? (size_t)(ending - path) : strlen(path);
    snprintf(command->default_output, sizeof command->default_output, "%.*s.probe.json", (int)stem,
             path);
    command->output = command->default_output;
}

int probe_command_begin(probe_command *command, const char *name, int argc, char **argv) {
    if (!command->output && command->evidence.receipt_path) name_after_receipt(command);
    command->evidence.record_path = command->output;
    keel_error error;
    int status = evidence_begin(&command->evidence, name, argc, argv);
    if (status == EXIT_OK &&
        probe_record_start(&command->record, command->output, &error) != KEEL_OK) {
        status = report_error(&error);
    }
    if (status == EXIT_OK) return EXIT_OK;
    probe_record_free(&command->record);
    return evidence_end(&command->evidence, NULL, status);
}

int probe_command_end(probe_command *command, const keel_error *failure) {
    probe_record *record = &command->record;
    receipt *kept = command->evidence.receipt;
    finding found = {.json = json_incref(record->document)};
    found.passed = !failure && probe_judge(record, command->standard, kept);
    int status = failure ? report_error(failure) : EXIT_OK;

    keel_error error;
    if (probe_record_finish(record, failure ? failure->message : NULL, kept, &error) != KEEL_OK) {
        report("%s", error.message);
        if (status == EXIT_OK) status = EXIT_FAILED;
    }
    if (status == EXIT_OK) probe_describe(record, &found.text);
    if (status == EXIT_OK || command->json) {
        const int printed = print_finding(&found, command->json);
        if (status == EXIT_OK) status = printed;
    }
    if (!command->output && status == EXIT_FAILED && !failure && !command->json) {
        report("--output FILE would keep these results");
    }
    const char *verdict = json_string_value(json_object_get(record->document, "verdict"));
    status = evidence_end(&command->evidence, verdict, status);
    finding_free(&found);
    probe_record_free(record);
    return status;
}
