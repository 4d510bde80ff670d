/* What a record's samples come to, and what their pattern implies. */
#ifndef KEEL_VERIFY_PROBE_VERDICT_H
#define KEEL_VERIFY_PROBE_VERDICT_H

#include "verify/probe_distance.h"

typedef struct probe_standard {
    float drift_limit;
    bool exact; /* drift fails too */
} probe_standard;

/* Holds each sample to the first valid one of its prompt alone. Adds the results, the verdict and
 * its implication to the record, and a case for each way and prompt to the receipt, if there is
 * one. Returns whether the probe passes. */
bool probe_judge(probe_record *record, probe_standard standard, receipt *kept);

/* Writes a judged record for people. */
void probe_describe(const probe_record *record, buffer *out);

#endif
