/* A receipt says what ran, on what, and what came of it. docs/receipts.md gives the format. */
#ifndef KEEL_VERIFY_RECEIPT_H
#define KEEL_VERIFY_RECEIPT_H

#include "verify/document.h"
#include "verify/finding.h"
#include "verify/model_hashes.h"

#define RECEIPT_FORMAT ((document_format){"keel-receipt", 1})

/* ---- Writing ---- */

/* The functions that add to a receipt do nothing, and hash nothing, if it is NULL. They keep their
 * first failure for receipt_finish. */
typedef struct receipt receipt;

/* Writes an unfinished receipt at once, so that a crash leaves neither nothing nor an earlier run's
 * success. `command` is such as "gate check", and `argv` is what followed it. `pin` is NULL, the
 * hash that the comparator should have, or the path of a receipt that has it. */
keel_status receipt_start(const char *path, const char *command, int argc, char **argv,
                          const char *pin, receipt **started, keel_error *error);

/* Puts an unfinished receipt in the place of any that is at `path`, for a run that cannot start
 * yet. */
keel_status receipt_supersede(const char *path, const char *command, int argc, char **argv,
                              keel_error *error);

/* Whether the run that wrote this receipt has not come to an end, though it may have died. */
bool receipt_is_unfinished(const char *path);

/* Gives the hash that a `pin` of receipt_start stands for. */
keel_status receipt_read_pin(const char *pin, sha256 *hash, keel_error *error);

void receipt_add_model(receipt *self, const char *path);
void receipt_add_model_hashes(receipt *self, const model_hashes *hashes);

/* A file that the run read or wrote, such as an anchor. It is hashed now. */
void receipt_add_evidence(receipt *self, const char *path);

/* A program or library of the other engine, or a folder of them. The check fails if there is
 * nothing to hash. */
keel_status receipt_check_comparator(const char *path, keel_error *error);
void receipt_add_comparator(receipt *self, const char *path);

/* Notes the libraries that are loaded now. Those whose names start with an entry of the
 * NULL-terminated `comparator_names` belong to the comparator; it may be NULL. */
void receipt_add_libraries(receipt *self, const char *const *comparator_names);

/* Notes Keel's device, its notice and its driver's libraries, so call it while the engine or
 * context lives. Options that turn a fast path off make the run diagnostic. Once for each device
 * that is used. */
void receipt_add_runtime(receipt *self, const keel_runtime_info *runtime,
                         const keel_options *options);

/* A device that is not Keel's. */
void receipt_add_device(receipt *self, const char *device, const char *name);

/* Says which fast path was off, which bars the run as the denominator of a speed ratio. */
void receipt_mark_diagnostic(receipt *self, const char *reason);

/* Adds to the number of times that a kernel ran. */
void receipt_count_kernel(receipt *self, const char *kernel, uint64_t count);

/* Two receipts pair their cases by name. `failure` is NULL for a pass; otherwise it says how the
 * case failed, in words that stay the same as long as the fault does. */
void receipt_add_case(receipt *self, const char *name, const char *failure);

/* Gives the last case a rate, such as "decode_tokens_per_second". NaN is left out. */
void receipt_add_speed(receipt *self, const char *figure, double value);

/* Writes the outcome and frees the receipt. `verdict` is such as "pass" or "corruption"; NULL means
 * that the run broke off. */
keel_status receipt_finish(receipt *self, const char *verdict, int exit_status, keel_error *error);

/* ---- Reading ---- */

/* Free the finding in either case. */

/* Hashes again each file that the receipt names. It passes if all are unchanged and the run that
 * wrote it was completed. */
keel_status receipt_verify(const char *path, finding *found, keel_error *error);

/* Pairs the cases of two receipts and divides their speeds. It passes unless the candidate did
 * worse, either run broke off, or a ratio had to be refused. */
keel_status receipt_pair(const char *baseline, const char *candidate, finding *found,
                         keel_error *error);

/* As document_read, and checks the members that the functions above rely on. */
keel_status receipt_read(const char *path, json_t **document, keel_error *error);

#endif
