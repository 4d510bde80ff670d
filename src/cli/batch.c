/* keel batch: one thread reads lines, feeds the engine and writes answers, and sleeps in poll when
 * it can do none of these. */
#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "cli/batch_job.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/session.h"
#include "terminal/progress.h"

enum {
    SEQUENCES_PER_SLOT = 2,     /* a slot that falls free always has a successor queued */
    MOST_HELD_BYTES = 32 << 20, /* of answers that wait for a slower line before them */
    MOST_COMPLAINTS = 10        /* errors that are repeated on standard error */
};

typedef struct batch {
    openai_service service;
    line_reader *reader;
    waker wake;
    progress status;

    batch_job *oldest, *newest; /* every job that is not yet written, in the file's order */
    batch_job *running;         /* those that the engine has */
    size_t sequences, most_sequences, held_bytes;

    uint64_t answered, failed, written_end;
    openai_usage usage; /* of the answers written */
} batch;

static size_t held_size(const batch_job *job) {
    return sizeof *job + job->answer.capacity + job->complaint.capacity +
           json_string_length(job->custom_id);
}

static void hold_answer(batch *run, const batch_job *job) {
    run->held_bytes += held_size(job);
    run->answered++;
}

static bool has_room(const batch *run) {
    return run->sequences < run->most_sequences && run->held_bytes < MOST_HELD_BYTES;
}

static bool start_line(batch *run, const input_line *line) {
    batch_job *job = batch_job_start(&run->service, line, &run->wake);
    if (!job) {
        report("out of memory");
        return false;
    }
    *(run->oldest ? &run->newest->next : &run->oldest) = job;
    run->newest = job;
    if (job->call) {
        job->next_running = run->running;
        run->running = job;
        run->sequences += openai_call_choice_count(job->call);
    } else {
        hold_answer(run, job);
    }
    return true;
}

static void advance_running(batch *run) {
    for (batch_job **link = &run->running, *job; (job = *link);) {
        size_t sequences = openai_call_choice_count(job->call);
        if (!batch_job_advance(job)) {
            link = &job->next_running;
            continue;
        }
        *link = job->next_running;
        run->sequences -= sequences;
        hold_answer(run, job);
    }
}

static bool write_answers(batch *run) {
    bool written = true;
    while (written && run->oldest && !run->oldest->call) {
        batch_job *job = run->oldest;
        run->oldest = job->next;
        run->held_bytes -= held_size(job);
        run->written_end = job->line_end;
        run->usage.prompt_tokens += job->usage.prompt_tokens;
        run->usage.cached_tokens += job->usage.cached_tokens;
        run->usage.completion_tokens += job->usage.completion_tokens;
        progress_clear(&run->status);
        bool failed = job->complaint.length || job->complaint.failed;
        if (failed && ++run->failed <= MOST_COMPLAINTS && job->complaint.data) {
            report("%s: %s", run->reader->name, job->complaint.data);
        }
        written = print_line(&job->answer);
        batch_job_destroy(job);
    }
    return written;
}

static void show_progress(batch *run) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(run->service.engine, &stats);
    char share[32] = "", text[160];
    if (run->reader->size) {
        snprintf(share, sizeof share, "%" PRIu64 "%% written, ",
                 100 * run->written_end / run->reader->size);
    }
    snprintf(text, sizeof text,
             "%s%" PRIu64 " answered, %" PRIu64 " failed, %d running, %.1f new tokens/s", share,
             run->answered, run->failed, stats.running,
             (double)stats.generated_tokens / (seconds_now() - run->status.started));
    progress_show(&run->status, text);
}

/* Sleeps until the engine has news or input that is wanted has come. Returns an exit status. */
static int wait_for_work(batch *run) {
    enum { ENGINE, INPUT, OUTPUT, SOURCES };
    bool wants_input = has_room(run) && !run->reader->at_end;
    struct pollfd sources[SOURCES] = {
        [ENGINE] = {.fd = run->wake.descriptor, .events = POLLIN},
        [INPUT] = {.fd = wants_input ? run->reader->descriptor : -1, .events = POLLIN},
        [OUTPUT] = {.fd = run->oldest ? STDOUT_FILENO : -1},
    };
    poll(sources, SOURCES, PROGRESS_MILLISECONDS);
    if (sources[OUTPUT].revents) {
        progress_clear(&run->status);
        report("cannot write to standard output: it has been closed");
        return EXIT_FAILED;
    }
    return !sources[INPUT].revents || line_reader_fill(run->reader) ? EXIT_OK : EXIT_BAD_INPUT;
}

static int answer_all(batch *run) {
    int status = EXIT_OK;
    while (status == EXIT_OK) {
        if (waker_take(&run->wake)) advance_running(run);
        if (!write_answers(run)) return EXIT_FAILED;
        if (run->oldest && progress_due(&run->status)) show_progress(run);
        input_line line;
        if (has_room(run) && line_reader_next(run->reader, &line)) {
            if (!start_line(run, &line)) return EXIT_FAILED;
        } else if (run->reader->at_end && !run->oldest) {
            break;
        } else {
            status = wait_for_work(run);
        }
    }
    return status;
}

static void report_totals(const batch *run, const keel_runtime_info *runtime) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(run->service.engine, &stats);
    if (stats.preemptions) {
        report("preemptions: %" PRIu64 "; they change no result, but more --num-blocks is faster",
               stats.preemptions);
    }
    double seconds = seconds_now() - run->status.started;
    report("%" PRIu64 " answered, %" PRIu64 " failed in %.1f s; %zu prompt tokens (%zu cached), "
           "%zu new tokens (%.1f a second); %s",
           run->answered, run->failed, seconds, run->usage.prompt_tokens, run->usage.cached_tokens,
           run->usage.completion_tokens, (double)run->usage.completion_tokens / seconds,
           describe_runtime(runtime).text);
}

static int run_batch(const session *opened, const char *name, const openai_defaults *defaults,
                     line_reader *reader) {
    batch run = {
        .service = {opened->model, opened->engine, name, *defaults,
                    keel_model_digest(opened->model)},
        .reader = reader,
        .status = progress_start(),
        .most_sequences = SEQUENCES_PER_SLOT * (size_t)opened->runtime->max_num_seqs,
    };
    if (!waker_open(&run.wake)) return EXIT_FAILED;
    int status = answer_all(&run);
    for (batch_job *job = run.oldest, *next; job; job = next) {
        next = job->next;
        batch_job_destroy(job);
    }
    waker_close(&run.wake);
    if (status != EXIT_OK) return status;
    report_totals(&run, opened->runtime);
    return run.failed ? EXIT_FAILED : EXIT_OK;
}

int command_batch(int argc, char **argv) {
    keel_options options = {.size = sizeof options};
    openai_defaults defaults = OPENAI_NO_DEFAULTS;
    const command_syntax syntax = {
        .name = "batch",
        .operands = {"MODEL", "FILE"},
        .description =
            "Answers each line of FILE (- is standard input) with a line of JSON, in order. A line "
            "is\n"
            "the body of an OpenAI completion or chat request, or a line of an OpenAI Batch file:\n"
            "\n"
            "  {\"prompt\": \"Once upon a time\", \"max_tokens\": 32}\n"
            "  {\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}], \"seed\": 1}\n"
            "  {\"custom_id\": \"a\", \"method\": \"POST\", \"url\": \"/v1/completions\", "
            "\"body\": {...}}\n"
            "\n"
            "A bad line gets {\"error\": {...}} in its place, the others still run, and the exit\n"
            "status is 1.\n",
        .groups = {{"Sampling, where a request does not say", sampling_flags, &defaults},
                   {"Engine", engine_flags, &options}},
    };
    const char *operands[2];
    parse_arguments(&syntax, argc, argv, operands);

    line_reader reader;
    if (!line_reader_open(&reader, operands[1], OPENAI_MAX_BODY_BYTES)) return EXIT_BAD_INPUT;
    session opened;
    int status = session_open(&opened, operands[0], &options);
    if (status == EXIT_OK) status = check_chat_template(opened.model);
    if (status == EXIT_OK) status = run_batch(&opened, operands[0], &defaults, &reader);
    session_close(&opened);
    line_reader_close(&reader);
    return status;
}
