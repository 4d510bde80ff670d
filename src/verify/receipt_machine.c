#include "verify/receipt_machine.h"

#include <fnmatch.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "verify/document.h"

#define HIDDEN "(hidden)"

static const char *const RELEVANT_VARIABLES[] = {
    "CUDA_*", "NVIDIA_VISIBLE_DEVICES", "HIP_*", "HSA_*", "ROCR_*",     "AMD_SERIALIZE_*",
    "GGML_*", "LLAMA_GRAPH_*",          "OMP_*", "VK_*",  "LD_PRELOAD", "LD_LIBRARY_PATH",
    NULL,
};
static const char *const SECRET_VARIABLES[] = {"*KEY*",  "*TOKEN*", "*SECRET*", "*PASS*",
                                               "*AUTH*", "*CRED*",  NULL};
static const char *const SLOW_UNLESS_ZERO[] = {"*_LAUNCH_BLOCKING", "AMD_SERIALIZE_*",
                                               "LLAMA_GRAPH_REUSE_DISABLE", NULL};

static bool matches(const char *name, const char *const *patterns) {
    for (; *patterns; patterns++) {
        if (fnmatch(*patterns, name, FNM_CASEFOLD) == 0) return true;
    }
    return false;
}

/* Gives the value back if it was filled without a failure. */
static json_t *unless_failed(json_t *value, int failed) {
    if (!failed) return value;
    json_decref(value);
    return NULL;
}

static bool is_secret(const char *flag, const char *value) {
    if (fnmatch("--api[-_]key", flag, 0) == 0) return true;
    return strcmp(flag, "--url") == 0 && strpbrk(value, "@?#");
}

json_t *machine_arguments(int argc, char **argv) {
    json_t *arguments = json_array();
    int failed = 0;
    for (int i = 0; i < argc; i++) {
        const int length = (int)strcspn(argv[i], "=");
        char flag[32];
        snprintf(flag, sizeof flag, "%.*s", length, argv[i]);
        json_t *argument = i && is_secret(argv[i - 1], argv[i]) ? json_string(HIDDEN)
                           : argv[i][length] && is_secret(flag, argv[i] + length)
                               ? json_sprintf("%s=" HIDDEN, flag)
                               : document_string(argv[i]);
        failed |= json_array_append_new(arguments, argument);
    }
    return unless_failed(arguments, failed);
}

json_t *machine_environment(void) {
    json_t *variables = json_object();
    int failed = 0;
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals) continue;
        char name[128];
        snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
        if (!matches(name, RELEVANT_VARIABLES) || matches(name, SECRET_VARIABLES)) continue;
        const char *value = strstr(equals, "://") ? HIDDEN : equals + 1;
        failed |= json_object_set_new_nocheck(variables, name, document_string(value));
    }
    return unless_failed(variables, failed);
}

bool machine_is_slowed_by(const char *name, const char *value) {
    /* ggml asks only whether most of its switches are set. */
    if (fnmatch("GGML_*DISABLE*", name, 0) == 0) return true;
    return matches(name, SLOW_UNLESS_ZERO) && strtol(value, NULL, 10) != 0;
}

/* The rest of the file's first line that starts with `prefix`, or null. */
static json_t *find_line(const char *path, const char *prefix) {
    FILE *stream = fopen(path, "re");
    if (!stream) return json_null();
    char line[256];
    const char *rest = NULL;
    while (!rest && fgets(line, sizeof line, stream)) {
        line[strcspn(line, "\n")] = '\0';
        if (strncmp(line, prefix, strlen(prefix)) == 0) rest = line + strlen(prefix);
    }
    fclose(stream);
    return document_string(rest ? rest + strspn(rest, " \t:") : NULL);
}

json_t *machine_system(void) {
    struct utsname names = {0};
    uname(&names);
    return json_pack("{so so so so s{so so}}", "os", document_string(names.sysname), "release",
                     document_string(names.release), "architecture", document_string(names.machine),
                     "processor", find_line("/proc/cpuinfo", "model name"), "drivers", "nvidia",
                     find_line("/proc/driver/nvidia/version", "NVRM version"), "amdgpu",
                     find_line("/sys/module/amdgpu/version", ""));
}

/* The program itself and the kernel's virtual library have no path here. */
static int add_library(struct dl_phdr_info *library, size_t size, void *paths) {
    (void)size;
    char path[PATH_MAX];
    if (!strchr(library->dlpi_name, '/') || !realpath(library->dlpi_name, path)) return 0;
    return json_array_append_new(paths, json_string_nocheck(path));
}

json_t *machine_libraries(void) {
    json_t *paths = json_array();
    return unless_failed(paths, dl_iterate_phdr(add_library, paths));
}
