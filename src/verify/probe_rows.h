/* Runs a first prefill three ways through an engine's public API: each prompt alone, all in one
 * batch, and the same rows as synchronized microbatches. */
#ifndef KEEL_VERIFY_PROBE_ROWS_H
#define KEEL_VERIFY_PROBE_ROWS_H

#include "verify/probe_engine.h"
#include "verify/probe_plan.h"
#include "verify/probe_record.h"

typedef struct probe_settings {
    int32_t prompt_count, lengths[PROBE_MOST_PROMPTS];
    const char *const *texts; /* the prompts; or NULL, for the probe's own at those lengths */
    int32_t repeats, microbatch_limit;
    bool combined_first;
} probe_settings;

/* Lengths 6, 5, 6 and 7, twice over. */
probe_settings probe_default_settings(void);

/* Adds the settings and samples to a started record. For a receipt, which may be NULL, one more
 * combined batch then counts the kernels: observing the others could hide a race. */
keel_status probe_rows(probe_engine *engine, const probe_settings *settings, probe_record *record,
                       receipt *kept, keel_error *error);

/* As probe_rows, on Keel's own contexts. */
keel_status probe_keel(keel_model *model, const keel_options *options,
                       const probe_settings *settings, probe_record *record, receipt *kept,
                       keel_error *error);

typedef struct probe_llama {
    const char *adapter, *model; /* paths */
    probe_llama_options options;
    bool graphs_off; /* sets llama.cpp's variables for that in this process */
} probe_llama;

/* As probe_rows, on the llama.cpp that the adapter loads. It stays loaded. */
keel_status probe_llama_cpp(const probe_llama *llama, const probe_settings *settings,
                            probe_record *record, receipt *kept, keel_error *error);

#endif
