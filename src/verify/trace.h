/* What ran in a forward pass over one sequence. docs/trace.md gives the format. */
#ifndef KEEL_VERIFY_TRACE_H
#define KEEL_VERIFY_TRACE_H

#include "verify/document.h"

#define TRACE_FORMAT ((document_format){"keel-trace", 1})

/* The values of one output, [rows][width]. */
typedef struct trace_array {
    const char *name; /* in the document */
    buffer values;    /* float */
} trace_array;

/* Each function that fills in a trace does so in either case: free it. */
typedef struct trace {
    json_t *document;
    buffer arrays;  /* trace_array */
    json_t *places; /* from an array's name to its index */
} trace;

typedef struct trace_request {
    const int32_t *tokens;
    size_t count;
    size_t prompt_count; /* these run as one batch, and the rest one at a time, as in decoding */
    bool every_output;   /* as in keel_observer */
    bool keeps_values;
} trace_request;

/* Runs the tokens on a fresh context. The rows from the prompt's last on want logits. */
keel_status trace_run(keel_model *model, const keel_options *options, const trace_request *request,
                      trace *traced, keel_error *error);

/* Opens a file for trace_write. It overwrites no file but another trace. */
keel_status trace_open_output(output_file *file, const char *path, keel_error *error);

/* Writes the document and the values as one .npz file. */
keel_status trace_write(const trace *traced, FILE *stream, keel_error *error);

/* Reads such a file, or the document alone as JSON. */
keel_status trace_read(const char *path, trace *traced, keel_error *error);
bool is_trace_file(const char *path);

void trace_free(trace *traced);

/* The values of an element of an op's "outputs", or NULL if they were not kept. */
trace_array *trace_values(const trace *traced, const json_t *output);

/* Adds an empty array for an output that names one. NULL if there is no memory. */
trace_array *trace_add_values(trace *traced, const json_t *output);

/* The nearest BF16 value, ties to even. */
float round_to_bf16(float value);

#endif
