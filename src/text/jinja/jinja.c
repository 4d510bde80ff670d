#include "text/jinja/jinja.h"

#include <stdlib.h>
#include <string.h>

#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

enum { MAX_SOURCE = 1 << 20 };

/* Compiling takes linear time, so the length of the source bounds its steps. */
static const kl_run_limits compile_limits = {
    .steps = SIZE_MAX, .memory = 64 << 20, .text = MAX_SOURCE, .depth = 100};

struct kl_jinja {
    kl_run run; /* owns the tree */
    const kl_statement *statements;
    const char *source;
};

typedef struct compilation {
    const char *source;
    size_t length;
    kl_jinja *jinja;
} compilation;

static void compile(kl_run *run, void *argument) {
    const compilation *job = argument;
    if (job->length > MAX_SOURCE) KL_RUN_FAIL(run, "past the limit of %d MiB", MAX_SOURCE >> 20);
    char *source = kl_run_allocate(run, job->length + 1, 1);
    memcpy(source, job->source, job->length);
    source[job->length] = '\0';
    job->jinja->source = source;
    job->jinja->statements = kl_jinja_parse(run, kl_jinja_lex(run, job->source, job->length));
}

keel_status kl_jinja_compile(const char *source, size_t length, kl_jinja **jinja,
                             keel_error *error) {
    *jinja = NULL;
    compilation job = {source, length, calloc(1, sizeof *job.jinja)};
    if (!job.jinja) return KL_FAIL_MEMORY(error);
    kl_run *run = &job.jinja->run;
    run->limits = compile_limits;
    keel_status status = kl_run_guard(run, compile, &job);
    if (status == KEEL_OK) {
        *jinja = job.jinja;
        return KEEL_OK;
    }
    if (status == KEEL_INVALID_ARGUMENT) status = KEEL_BAD_FILE;
    kl_set_error(error, status, "", "%s", run->error.message);
    kl_jinja_destroy(job.jinja);
    return status;
}

void kl_jinja_destroy(kl_jinja *jinja) {
    if (!jinja) return;
    kl_run_release(&jinja->run);
    free(jinja);
}

const char *kl_jinja_source(const kl_jinja *jinja) {
    return jinja->source;
}

kl_string kl_jinja_render(kl_run *run, const kl_jinja *jinja, const kl_dict *variables) {
    kl_interpreter interpreter = {
        .run = run,
        .arguments = kl_run_allocate(run, KL_MAX_PENDING_ARGUMENTS, sizeof(kl_argument))};
    kl_scope *scope = kl_scope_open(&interpreter, NULL);
    for (size_t i = 0; i < variables->keys.count; i++) {
        kl_scope_set(run, scope, variables->keys.items[i].string, variables->values.items[i]);
    }
    kl_string out = {0};
    kl_jinja_execute(&interpreter, scope, jinja->statements, &out);
    run->line = 0;
    return out;
}
