#include "cli/evidence.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "cli/report.h"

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

int evidence_begin(evidence *run, const char *command, int argc, char **argv) {
    if (!run->receipt_path && (run->pin || run->comparator || run->diagnostic)) {
        report("--comparator, --pin and --diagnostic label a receipt; add --receipt FILE");
        return EXIT_BAD_INPUT;
    }
    if (run->pin && !run->comparator && !run->loads_comparator) {
        report("--pin needs files to hash; name the server's with --comparator PATH");
        return EXIT_BAD_INPUT;
    }
    keel_error error;
    if (run->comparator && receipt_check_comparator(run->comparator, &error) != KEEL_OK) {
        return report_error(&error);
    }
    if (run->lock_path && !take_lock(run)) {
        report("cannot lock %s: %s", run->lock_path, strerror(errno));
        return EXIT_BAD_INPUT;
    }
    if (!run->receipt_path) return EXIT_OK;
    if (receipt_start(run->receipt_path, command, argc, argv, run->pin, &run->receipt, &error) !=
        KEEL_OK) {
        return report_error(&error);
    }
    if (run->comparator) receipt_add_comparator(run->receipt, run->comparator);
    if (run->diagnostic) receipt_mark_diagnostic(run->receipt, run->diagnostic);
    return EXIT_OK;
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
