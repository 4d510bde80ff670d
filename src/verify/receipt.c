#include "verify/receipt.h"

#include <ctype.h>
#include <dirent.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "verify/failure.h"
#include "verify/receipt_machine.h"
#include "verify/source.h"

struct receipt {
    const char *path;
    json_t *document;
    json_t *hashed; /* by real path, whether each listed program or library is the comparator */
    sha256 pin;     /* empty if there is none */
    keel_error failure;
};

static bool is_open(const receipt *self) {
    return self && self->failure.status == KEEL_OK;
}

static json_t *member(const receipt *self, const char *key) {
    return json_object_get(self->document, key);
}

/* These two take the value over. */

static void set(receipt *self, json_t *object, const char *key, json_t *value) {
    if (json_object_set_new_nocheck(object, key, value) != 0) {
        (void)VERIFY_FAIL_MEMORY(&self->failure);
    }
}

static void append(receipt *self, const char *key, json_t *value) {
    if (json_array_append_new(member(self, key), value) != 0) {
        (void)VERIFY_FAIL_MEMORY(&self->failure);
    }
}

static void append_once(receipt *self, const char *key, json_t *value) {
    const json_t *list = member(self, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!json_equal(json_array_get(list, i), value)) continue;
        json_decref(value);
        return;
    }
    append(self, key, value);
}

/* ---- Files ---- */

static void add_file(receipt *self, const char *role, const char *path) {
    if (is_open(self)) sha256_list_file(member(self, "files"), role, path, &self->failure);
}

static void add_code(receipt *self, const char *role, const char *path) {
    if (!is_open(self)) return;
    char real[PATH_MAX];
    if (!realpath(path, real)) {
        (void)VERIFY_FAIL_ERRNO(&self->failure, "read", path);
        return;
    }
    /* A file is listed once, but this very program may be the comparator as well. */
    const bool compares = strcmp(role, "comparator") == 0;
    const json_t *compared = json_object_get(self->hashed, real);
    if (compared && (json_is_true(compared) || !compares)) return;
    set(self, self->hashed, real, json_boolean(compares));
    add_file(self, role, real);
}

void receipt_add_evidence(receipt *self, const char *path) {
    add_file(self, "evidence", path);
}

void receipt_add_model_hashes(receipt *self, const model_hashes *hashes) {
    if (!is_open(self)) return;
    set(self, self->document, "model", model_hashes_json(hashes));
    for (size_t i = 0; i < json_array_size(hashes->files); i++) {
        append(self, "files", json_incref(json_array_get(hashes->files, i)));
    }
}

void receipt_add_model(receipt *self, const char *path) {
    if (!is_open(self)) return;
    model_hashes hashes;
    model_hashes_read(path, &hashes, &self->failure);
    receipt_add_model_hashes(self, &hashes);
    model_hashes_free(&hashes);
}

/* Returns the number of files, which a NULL receipt only counts. */
static size_t add_comparator_files(receipt *self, const char *path) {
    DIR *folder = opendir(path);
    if (!folder) {
        add_code(self, "comparator", path);
        return 1;
    }
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char inside[2 * PATH_MAX];
        snprintf(inside, sizeof inside, "%s/%s", path, entry->d_name);
        struct stat file;
        if (stat(inside, &file) != 0 || !S_ISREG(file.st_mode)) continue;
        if (file.st_mode & S_IXUSR || strstr(entry->d_name, ".so")) {
            add_code(self, "comparator", inside);
            count++;
        }
    }
    closedir(folder);
    return count;
}

keel_status receipt_check_comparator(const char *path, keel_error *error) {
    if (access(path, R_OK) != 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    if (add_comparator_files(NULL, path)) return KEEL_OK;
    return VERIFY_FAIL(
        error,
        "%s has no program or library at its top level; give --comparator the folder that has them",
        path);
}

void receipt_add_comparator(receipt *self, const char *path) {
    add_comparator_files(self, path);
}

static bool starts_with_any(const char *name, const char *const *prefixes) {
    for (; prefixes && *prefixes; prefixes++) {
        if (strncmp(name, *prefixes, strlen(*prefixes)) == 0) return true;
    }
    return false;
}

void receipt_add_libraries(receipt *self, const char *const *comparator_names) {
    if (!is_open(self)) return;
    json_t *paths = machine_libraries();
    if (!paths) (void)VERIFY_FAIL_MEMORY(&self->failure);
    for (size_t i = 0; i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        const bool compared = starts_with_any(basename(path), comparator_names);
        add_code(self, compared ? "comparator" : "library", path);
    }
    json_decref(paths);
}

/* ---- The run ---- */

void receipt_mark_diagnostic(receipt *self, const char *reason) {
    if (is_open(self)) append_once(self, "diagnostic", document_string(reason));
}

void receipt_add_device(receipt *self, const char *device, const char *name) {
    if (!is_open(self)) return;
    append_once(
        self, "devices",
        json_pack("{so so}", "device", document_string(device), "name", document_string(name)));
}

void receipt_add_runtime(receipt *self, const keel_runtime_info *runtime,
                         const keel_options *options) {
    if (!is_open(self)) return;
    append_once(self, "devices",
                json_pack("{ss so ss si si ss*}", "device", runtime->device, "name",
                          document_string(runtime->device_name), "numerics", runtime->numerics,
                          "numerics_version", runtime->numerics_version, "threads",
                          runtime->threads, "driver", runtime->driver));
    if (runtime->notice) append_once(self, "notices", document_string(runtime->notice));
    receipt_add_libraries(self, NULL);
    if (!options) return;
    if (options->expand_weights) receipt_mark_diagnostic(self, "the weights are expanded");
    if (options->enforce_eager) receipt_mark_diagnostic(self, "graphs are off");
    if (options->gpu_kernels && strcmp(options->gpu_kernels, "mma") == 0)
        receipt_mark_diagnostic(self, "the mma kernels are forced");
    if (options->disable_prefix_caching) receipt_mark_diagnostic(self, "prefix caching is off");
    if (options->cpu_isa && strcmp(options->cpu_isa, "scalar") == 0) {
        receipt_mark_diagnostic(self, "vector kernels are off");
    }
}

void receipt_count_kernel(receipt *self, const char *kernel, uint64_t count) {
    if (!is_open(self)) return;
    json_t *kernels = member(self, "kernels");
    const json_int_t before = json_integer_value(json_object_get(kernels, kernel));
    set(self, kernels, kernel, json_integer(before + (json_int_t)count));
}

void receipt_add_case(receipt *self, const char *name, const char *failure) {
    if (!is_open(self)) return;
    append(
        self, "cases",
        json_pack("{so so}", "name", document_string(name), "failure", document_string(failure)));
}

void receipt_add_speed(receipt *self, const char *figure, double value) {
    if (!is_open(self) || !isfinite(value)) return;
    const json_t *cases = member(self, "cases");
    json_t *last = json_array_get(cases, json_array_size(cases) - 1);
    if (!json_object_get(last, "speeds")) set(self, last, "speeds", json_object());
    set(self, json_object_get(last, "speeds"), figure, document_float((float)value));
}

/* ---- Starting ---- */

keel_status receipt_read_pin(const char *pin, sha256 *hash, keel_error *error) {
    if (strspn(pin, "0123456789abcdefABCDEF") == SHA256_DIGITS && !pin[SHA256_DIGITS]) {
        for (size_t i = 0; i < SHA256_DIGITS; i++) hash->text[i] = (char)tolower(pin[i]);
        return KEEL_OK;
    }
    json_t *pinned;
    if (receipt_read(pin, &pinned, error) != KEEL_OK) {
        return VERIFY_FAIL(error, "--pin takes a SHA-256 or a receipt: %s", error->message);
    }
    const char *text = document_text(json_object_get(pinned, "comparator"), "sha256");
    snprintf(hash->text, sizeof hash->text, "%s", text);
    json_decref(pinned);
    return hash->text[0] ? KEEL_OK : VERIFY_FAIL(error, "%s has no comparator to pin", pin);
}

static json_t *time_now(void) {
    const time_t now = time(NULL);
    struct tm fields;
    char text[32];
    strftime(text, sizeof text, "%FT%TZ", gmtime_r(&now, &fields));
    return json_string(text);
}

static void describe_process(receipt *self, const char *command, int argc, char **argv) {
    json_t *document = self->document, *value;
    set(self, document, "command", json_string(command));
    set(self, document, "arguments", machine_arguments(argc, argv));
    set(self, document, "started", time_now());
    set(self, document, "outcome", json_pack("{sb sn}", "completed", false, "verdict"));
    set(self, document, "source",
        json_pack("{ss ss? sb}", "release", keel_version(), "commit",
                  source_commit[0] ? source_commit : NULL, "clean", source_is_clean));
    set(self, document, "system", machine_system());
    set(self, document, "environment", machine_environment());
    json_t *empty =
        json_pack("{s[] s[] s[] s[] sn sn s{} s[] s[]}", "labels", "diagnostic", "devices",
                  "notices", "model", "comparator", "kernels", "cases", "files");
    if (json_object_update_new(document, empty) != 0) (void)VERIFY_FAIL_MEMORY(&self->failure);
    add_code(self, "program", "/proc/self/exe");

    const char *name;
    json_object_foreach(member(self, "environment"), name, value) {
        if (!machine_is_slowed_by(name, json_string_value(value))) continue;
        append(self, "diagnostic", json_sprintf("%s is set", name));
    }
}

static keel_status save(const receipt *self, keel_error *error) {
    if (is_open(self)) return document_write(self->path, OUTPUT_REPLACE, self->document, error);
    return VERIFY_FAIL_AS(error, self->failure.status, "no receipt in %s: %s", self->path,
                          self->failure.message);
}

static void destroy(receipt *self) {
    json_decref(self->document);
    json_decref(self->hashed);
    free(self);
}

keel_status receipt_start(const char *path, const char *command, int argc, char **argv,
                          const char *pin, receipt **started, keel_error *error) {
    *started = NULL;
    VERIFY_TRY(document_check_replaceable(path, RECEIPT_FORMAT, error));
    receipt *self = malloc(sizeof *self);
    if (!self) return VERIFY_FAIL_MEMORY(error);
    *self =
        (receipt){.path = path, .document = document_new(RECEIPT_FORMAT), .hashed = json_object()};
    if (pin) receipt_read_pin(pin, &self->pin, &self->failure);
    describe_process(self, command, argc, argv);
    const keel_status status = save(self, error);
    if (status == KEEL_OK) {
        *started = self;
    } else {
        destroy(self);
    }
    return status;
}

keel_status receipt_supersede(const char *path, const char *command, int argc, char **argv,
                              keel_error *error) {
    if (!document_has_format(path, RECEIPT_FORMAT)) return KEEL_OK;
    receipt *unfinished;
    const keel_status status = receipt_start(path, command, argc, argv, NULL, &unfinished, error);
    if (unfinished) destroy(unfinished);
    return status;
}

bool receipt_is_unfinished(const char *path) {
    json_t *document;
    if (receipt_read(path, &document, NULL) != KEEL_OK) return false;
    const bool ended = json_object_get(json_object_get(document, "outcome"), "ended");
    json_decref(document);
    return !ended;
}

/* ---- Finishing ---- */

static void label(receipt *self) {
    sha256 hash;
    if (sha256_of_role(member(self, "files"), "comparator", &hash, &self->failure) != KEEL_OK) {
        return;
    }
    const char *pinned = self->pin.text[0] ? self->pin.text : NULL;
    if (hash.text[0]) {
        set(self, self->document, "comparator",
            json_pack("{ss ss?}", "sha256", hash.text, "pinned", pinned));
        if (!pinned) append(self, "labels", json_string("unpinned"));
        if (pinned && strcmp(pinned, hash.text) != 0)
            append(self, "labels", json_string("patched"));
    }
    if (json_array_size(member(self, "diagnostic"))) {
        append(self, "labels", json_string("diagnostic"));
    }
}

keel_status receipt_finish(receipt *self, const char *verdict, int exit_status, keel_error *error) {
    if (!self) return KEEL_OK;
    receipt_add_libraries(self, NULL);
    label(self);
    if (verdict && is_open(self) && self->pin.text[0] && json_is_null(member(self, "comparator"))) {
        (void)VERIFY_FAIL(&self->failure, "the run loaded no comparator to hold to --pin");
    }
    set(self, self->document, "outcome",
        json_pack("{sb ss? si so}", "completed", verdict != NULL, "verdict", verdict, "exit_status",
                  exit_status, "ended", time_now()));
    const keel_status status = save(self, error);
    destroy(self);
    return status;
}
