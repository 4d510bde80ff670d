/* One streamed completion: its request, and when each part of its reply came. */
#ifndef KEEL_CLI_BENCH_STREAM_H
#define KEEL_CLI_BENCH_STREAM_H

#include "cli/bench_client.h"
#include "cli/bench_common.h"

typedef struct token_counts {
    long long input, output, cached;
} token_counts;

typedef struct bench_stream {
    exchange http;       /* first, so that a pointer to it is a pointer to the stream */
    double arrived;      /* when the request was due, which its latencies count from */
    buffer token_times;  /* doubles: when each chunk with tokens in it came */
    double bare_finish;  /* when a finish reason came with no text; else 0 */
    size_t partial_line; /* bytes at the start of http.received that hold no line end */
    bool finished, has_usage;
    token_counts usage;
} bench_stream;

/* Starts a greedy request for a prompt that `random` draws. Returns NULL if memory runs out. */
bench_stream *bench_stream_start(bench_client *client, const char *model, bench_shape shape,
                                 uint64_t *random);

/* Call this when its exchange has ended. Returns true if the reply was whole and had a token, and
 * otherwise leaves the reason in http.failure. */
bool bench_stream_end(bench_stream *stream);

void bench_stream_free(bench_stream *stream);

#endif
