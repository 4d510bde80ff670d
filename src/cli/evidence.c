#include "cli/evidence.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/report.h"
#include "verify/failure.h"
#include "verify/probe_record.h"

#define AT(member) offsetof(evidence, member)

const flag evidence_flags[] = {
    {"receipt", "FILE", flag_text, AT(receipt_path),
     "write down what ran, on what, and the outcome"},
    {"lock", "FILE", flag_text, AT(lock_path), "wait until no other run holds this lock"},
    {0},
};

const flag comparator_flags[] = {
    {"comparator", "PATH", flag_text, AT(comparator), "its program, or its folder of binaries"},
    {"pin", "HASH|RECEIPT", flag_text, AT(pin), "label any other build of it as patched"},
    {"diagnostic", "REASON", flag_text, AT(diagnostic), "say that it has a fast path off"},
    {0},
};

/* The lock is flock's, so flock(1) cooperates, and it goes with the process however that ends. */
static bool take_lock(evidence *run) {
    run->lock = fopen(run->lock_path, "ae");
    if (!run->lock && errno == EACCES && access(run->lock_path, F_OK) == 0) {
        run->lock = fopen(run->lock_path, "re"); /* another user's */
    }
    if (!run->lock) return false;
    if (flock(fileno(run->lock), LOCK_EX | LOCK_NB) == 0) return true;
    if (errno != EWOULDBLOCK) return false;
    report("waiting for the run that holds %s", run->lock_path);
    return flock(fileno(run->lock), LOCK_EX) == 0;
}

static bool check_flags(const evidence *run) {
    if (!run->receipt_path && (run->pin || run->comparator || run->diagnostic)) {
        report("--comparator, --pin and --diagnostic label a receipt; add --receipt FILE");
        return false;
    }
    if (run->pin && !run->comparator && !run->loads_comparator) {
        report("--pin needs files to hash; name the server's with --comparator PATH");
        return false;
    }
    return true;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat of_a, of_b;
    return stat(a, &of_a) == 0 && stat(b, &of_b) == 0 && of_a.st_dev == of_b.st_dev &&
           of_a.st_ino == of_b.st_ino;
}

/* Nothing that stops the run from here on may leave an earlier success. An unfinished receipt is
 * none, and it and its record may belong to the run that holds the lock. */
static keel_status supersede_files(const evidence *run, const char *command, int argc, char **argv,
                                   keel_error *error) {
    if (run->lock_path && run->receipt_path && receipt_is_unfinished(run->receipt_path))
        return KEEL_OK;
    const keel_status of_record =
        run->record_path ? probe_record_supersede(run->record_path, error) : KEEL_OK;
    if (run->receipt_path)
        VERIFY_TRY(receipt_supersede(run->receipt_path, command, argc, argv, error));
    return of_record;
}

static keel_status begin(evidence *run, const char *command, int argc, char **argv,
                         keel_error *error) {
    /* A pin is read under the lock, whose holder may be writing it, unless it is about to be
     * superseded. */
    sha256 hash = {0};
    const bool is_read = run->pin && is_same_file(run->pin, run->receipt_path) &&
                         receipt_read_pin(run->pin, &hash, error) == KEEL_OK;
    const char *pin = is_read ? hash.text : run->pin;

    /* A mistyped path must not cost the user that pin. */
    if (is_read && run->comparator) VERIFY_TRY(receipt_check_comparator(run->comparator, error));
    VERIFY_TRY(supersede_files(run, command, argc, argv, error));
    if (!is_read && run->comparator) VERIFY_TRY(receipt_check_comparator(run->comparator, error));
    if (run->lock_path && !take_lock(run)) return VERIFY_FAIL_ERRNO(error, "lock", run->lock_path);
    if (!run->receipt_path) return KEEL_OK;
    VERIFY_TRY(receipt_start(run->receipt_path, command, argc, argv, pin, &run->receipt, error));
    if (run->comparator) receipt_add_comparator(run->receipt, run->comparator);
    if (run->diagnostic) receipt_mark_diagnostic(run->receipt, run->diagnostic);
    return KEEL_OK;
}

int evidence_begin(evidence *run, const char *command, int argc, char **argv) {
    if (!check_flags(run)) return EXIT_BAD_INPUT;
    keel_error error;
    return begin(run, command, argc, argv, &error) == KEEL_OK ? EXIT_OK : report_error(&error);
}

int evidence_end(evidence *run, const char *verdict, int status) {
    keel_error error;
    if (receipt_finish(run->receipt, verdict, status, &error) != KEEL_OK) {
        report("%s", error.message);
        if (status == EXIT_OK) status = EXIT_FAILED;
    }
    if (run->lock) fclose(run->lock);
    *run = (evidence){0};
    return status;
}

int print_finding(finding *found, bool json) {
    bool printed = false;
    if (json) {
        buffer line = {0};
        document_print(&line, found->json);
        printed = print_line(&line);
    } else if (found->text.failed) {
        report("out of memory");
    } else {
        print_harmless(stdout, found->text.data, found->text.length);
        printed = flush_output();
    }
    const int status = printed && found->passed ? EXIT_OK : EXIT_FAILED;
    finding_free(found);
    return status;
}
