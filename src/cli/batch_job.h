/* One line of a batch, from its text to its answer. */
#ifndef KEEL_CLI_BATCH_JOB_H
#define KEEL_CLI_BATCH_JOB_H

#include "cli/input.h"
#include "cli/waker.h"
#include "openai/openai.h"

typedef struct batch_line {
    json_t *object, *body; /* the whole line, or NULL, and the request in it */
    openai_route route;
    bool enveloped;
} batch_line;

/* Finds the request on a line. Release `read->object` in either case. */
bool batch_read_line(const input_line *line, batch_line *read, openai_error *error);

typedef struct batch_job {
    uint64_t line_number, line_end;
    bool enveloped;    /* in the form of OpenAI's Batch API */
    json_t *custom_id; /* a string, or NULL */
    openai_call *call; /* NULL once it is answered */

    buffer answer;
    buffer complaint; /* the error's message, if the answer is an error */
    openai_usage usage;

    struct batch_job *next, *next_running; /* for the owner's lists */
} batch_job;

/* Submits the line, or answers it with an error. NULL if there is no memory. */
batch_job *batch_job_start(const openai_service *service, const input_line *line, waker *wake);

/* Takes in the engine's events, and returns whether the job is now answered. */
bool batch_job_advance(batch_job *job);

void batch_job_destroy(batch_job *job);

#endif
