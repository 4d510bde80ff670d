/* keel doctor: what this machine has, and whether it gives the reference's bits. */
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/evidence.h"
#include "cli/report.h"
#include "terminal/size.h"
#include "verify/probe_rows.h"
#include "verify/probe_verdict.h"

static const char DEFAULT_RECEIPT[] = "keel-doctor.json";

static const char *const GPUS[] = {"cuda", "rocm"};
enum { GPU_COUNT = sizeof GPUS / sizeof *GPUS };

/* The model has an op of every kind. Its probe's 24 rows become two steps, queued without a wait.
 */
static const char PROBED_MODEL[] = "qwen3_5_moe";
enum { PROBE_STEP_ROWS = 20 };

typedef struct doctor {
    keel_options options;
    bool as_json;
    evidence evidence;

    json_t *devices, *checks;
    json_t *kernels; /* of the check in hand, as keys */
    int failures;
    bool lacked_memory;
} doctor;

static const flag doctor_flags[] = {
    {"device", "NAME", flag_text, offsetof(doctor, options.device),
     "check only cpu, cuda or rocm (default: all that are here)"},
    {"cpu-isa", "NAME", flag_text, offsetof(doctor, options.cpu_isa),
     "the instruction set to check (default: the best)"},
    {"threads", "N", flag_positive, offsetof(doctor, options.threads), "CPU threads"},
    {"json", NULL, flag_on, offsetof(doctor, as_json), "print one JSON object"},
    {0},
};

static void say(const doctor *self, const char *text) {
    if (self->as_json) return;
    print_harmless(stdout, text, strlen(text));
    fflush(stdout);
}

static bool is_wanted(const doctor *self, const char *device) {
    const char *chosen = self->options.device;
    return strcmp(chosen, "auto") == 0 || strcmp(chosen, device) == 0;
}

/* ---- Checks ---- */

/* `failure` is NULL for a pass. */
static void add_check(doctor *self, const char *name, const char *failure, const char *summary) {
    char line[sizeof(keel_error) + 128];
    snprintf(line, sizeof line, "  %-28s%-8s%s\n", name, failure ? "FAILED" : "ok",
             failure ? failure : summary);
    say(self, line);
    receipt_add_case(self->evidence.receipt, name, failure);
    self->failures += failure != NULL;
    json_t *kernels = json_array();
    for (void *at = json_object_iter(self->kernels); at;
         at = json_object_iter_next(self->kernels, at))
        self->lacked_memory |=
            json_array_append_new(kernels, json_string(json_object_iter_key(at))) != 0;
    json_object_clear(self->kernels);
    json_t *check = json_pack("{ss sb so so}", "name", name, "passed", !failure, "failure",
                              document_string(failure), "kernels", kernels);
    self->lacked_memory |= json_array_append_new(self->checks, check) != 0;
}

static void note_match(void *argument, const keel_op *op) {
    doctor *self = argument;
    receipt_count_kernel(self->evidence.receipt, op->kernel, 1);
    self->lacked_memory |= json_object_set_new(self->kernels, op->kernel, json_true()) != 0;
}

static void check_model(doctor *self, const keel_options *options, const char *model_name) {
    const keel_self_test test = {.size = sizeof test, .on_match = note_match, .argument = self};
    keel_model *model;
    keel_error error;
    keel_status status = keel_model_open_builtin(model_name, &model, &error);
    if (status == KEEL_OK) status = keel_run_self_test(model, options, &test, &error);
    keel_model_close(model);
    char name[64];
    snprintf(name, sizeof name, "%s %s %s", options->device, options->numerics, model_name);
    add_check(self, name, status == KEEL_OK ? NULL : error.message,
              "every op and the sampler equal the reference");
}

static void check_batching(doctor *self, keel_options options) {
    options.max_num_batched_tokens = PROBE_STEP_ROWS;
    probe_settings settings = probe_default_settings();
    settings.repeats = 1;
    probe_record record = {0};
    keel_model *model;
    keel_error error;
    keel_status status = keel_model_open_builtin(PROBED_MODEL, &model, &error);
    if (status == KEEL_OK) status = probe_record_start(&record, NULL, &error);
    if (status == KEEL_OK)
        status = probe_keel(model, &options, &settings, &record, self->evidence.receipt, &error);
    const char *failure = status == KEEL_OK ? NULL : error.message;
    if (!failure && !probe_judge(&record, (probe_standard){PROBE_DRIFT_LIMIT, .exact = true}, NULL))
        failure = document_text(record.document, "implication");
    char name[64];
    snprintf(name, sizeof name, "%s %s probe", options.device, options.numerics);
    add_check(self, name, failure, "batching changes no bit");
    probe_record_free(&record);
    keel_model_close(model);
}

static void check_profile(doctor *self, const char *device, const char *numerics) {
    keel_options options = self->options;
    options.device = device;
    options.numerics = numerics;
    for (size_t i = 0; keel_builtin_model_name(i); i++)
        check_model(self, &options, keel_builtin_model_name(i));
    check_batching(self, options);
}

/* ---- Devices ---- */

static void add_device(doctor *self, const char *device, const char *description, json_t *details) {
    char line[sizeof(keel_error) + 128];
    snprintf(line, sizeof line, "  %-6s%s\n", device, description);
    say(self, line);
    json_t *entry =
        json_pack("{ss so}", "device", device, "description", document_string(description));
    self->lacked_memory |= json_object_update_new(entry, details) != 0;
    self->lacked_memory |= json_array_append_new(self->devices, entry) != 0;
}

static keel_status list_cpu(doctor *self, keel_error *error) {
    keel_options options = self->options;
    options.device = "cpu";
    keel_model *model;
    keel_context *context = NULL;
    keel_status status = keel_model_open_builtin(PROBED_MODEL, &model, error);
    if (status == KEEL_OK) status = keel_context_create(model, &options, &context, error);
    if (status == KEEL_OK) {
        const keel_runtime_info *cpu = keel_context_get_info(context);
        char words[128];
        snprintf(words, sizeof words, "%s, %d thread%s", cpu->device_name, cpu->threads,
                 cpu->threads == 1 ? "" : "s");
        add_device(self, "cpu", words,
                   json_pack("{sb ss}", "usable", true, "name", cpu->device_name));
    }
    keel_context_destroy(context);
    keel_model_close(model);
    return status;
}

typedef struct found_gpu {
    keel_status status;
    keel_gpu_info info;
    keel_error error;
} found_gpu;

static void list_gpu(doctor *self, const char *device, found_gpu *gpu) {
    const keel_gpu_info *info = &gpu->info;
    gpu->info.size = sizeof gpu->info;
    gpu->status = keel_describe_gpu(device, &gpu->info, &gpu->error);
    if (gpu->status != KEEL_OK) {
        add_device(self, device, gpu->error.message, json_pack("{sb}", "usable", false));
        receipt_add_device(self->evidence.receipt, device, gpu->error.message);
        return;
    }
    char words[512];
    snprintf(words, sizeof words, "%s (%s), %s%s, %s, 1 of %d visible%s", info->name,
             info->architecture, format_size((double)info->memory_bytes).text,
             info->shares_memory ? " shared with the CPU" : "", info->runtime, info->visible_count,
             info->verified ? "" : "; Keel's own tests have never run on one");
    add_device(self, device, words,
               json_pack("{sb so ss ss sI si sb sb}", "usable", true, "name",
                         document_string(info->name), "architecture", info->architecture, "runtime",
                         info->runtime, "memory_bytes", (json_int_t)info->memory_bytes,
                         "visible_count", info->visible_count, "shares_memory", info->shares_memory,
                         "verified", info->verified));
    receipt_add_device(self->evidence.receipt, device, words);
}

/* A GPU that is there but cannot be used is a failure. One that is not there is none, unless it was
 * asked for. */
static int examine(doctor *self) {
    keel_error error;
    found_gpu gpus[GPU_COUNT];
    say(self, "Devices\n");
    if (list_cpu(self, &error) != KEEL_OK) return report_error(&error);
    for (size_t i = 0; i < GPU_COUNT; i++) list_gpu(self, GPUS[i], &gpus[i]);
    for (size_t i = 0; i < GPU_COUNT; i++) {
        if (gpus[i].status == KEEL_UNSUPPORTED && strcmp(self->options.device, GPUS[i]) == 0)
            return report_error(&gpus[i].error);
    }
    say(self, "\nChecks\n");
    if (is_wanted(self, "cpu")) check_profile(self, "cpu", "portable");
    for (size_t i = 0; i < GPU_COUNT; i++) {
        if (!is_wanted(self, GPUS[i]) || gpus[i].status == KEEL_UNSUPPORTED) continue;
        if (gpus[i].status != KEEL_OK) {
            add_check(self, GPUS[i], gpus[i].error.message, NULL);
            continue;
        }
        check_profile(self, GPUS[i], "portable");
        if (strcmp(gpus[i].info.numerics, "portable") != 0)
            check_profile(self, GPUS[i], gpus[i].info.numerics);
    }
    return EXIT_OK;
}

static int conclude(doctor *self) {
    const char *path = self->evidence.receipt_path;
    finding found = {.passed = !self->failures};
    found.json = json_pack("{sb sO sO so}", "passed", found.passed, "devices", self->devices,
                           "checks", self->checks, "receipt", document_string(path));
    if (self->lacked_memory || !found.json) {
        finding_free(&found);
        report("out of memory");
        return EXIT_FAILED;
    }
    const size_t count = json_array_size(self->checks);
    if (found.passed) {
        buffer_format(&found.text, "\nAll %zu checks passed. The receipt is %s.\n", count, path);
    } else {
        buffer_format(&found.text, "\n%d of %zu checks FAILED. Please attach %s to your report.\n",
                      self->failures, count, path);
    }
    return print_finding(&found, self->as_json);
}

/* A user who asked for no receipt may not know that it can go elsewhere. */
static int begin(evidence *run, int argc, char **argv) {
    const int status = evidence_begin(run, "doctor", argc, argv);
    const bool lacks_lock = run->lock_path && !run->lock;
    if (status != EXIT_OK && !lacks_lock && run->receipt_path == DEFAULT_RECEIPT)
        report("the receipt goes in the current folder; name another place with --receipt FILE");
    return status;
}

int command_doctor(int argc, char **argv) {
    doctor self = {.options = {.size = sizeof self.options, .device = "auto"},
                   .evidence.receipt_path = DEFAULT_RECEIPT};
    const command_syntax syntax = {
        .name = "doctor",
        .description =
            "Lists this machine's devices and drivers. On each it runs a built-in tiny model of\n"
            "every family, holds each op to the scalar reference bit for bit, and runs the probe.\n"
            "It downloads nothing, and writes the receipt keel-doctor.json for a report.\n",
        .groups = {{"Options", doctor_flags, &self}, {"Evidence", evidence_flags, &self.evidence}},
    };
    parse_arguments(&syntax, argc, argv, NULL);
    if (!is_wanted(&self, "cpu") && !is_wanted(&self, GPUS[0]) && !is_wanted(&self, GPUS[1])) {
        report("--device must be auto, cpu, cuda or rocm, not '%s'", self.options.device);
        return EXIT_BAD_INPUT;
    }
    self.devices = json_array();
    self.checks = json_array();
    self.kernels = json_object();
    int status = begin(&self.evidence, argc, argv);
    if (status == EXIT_OK) status = examine(&self);
    const char *verdict = status != EXIT_OK ? NULL : self.failures ? "fail" : "pass";
    if (verdict) status = conclude(&self);
    json_decref(self.devices);
    json_decref(self.checks);
    json_decref(self.kernels);
    return evidence_end(&self.evidence, verdict, status);
}
