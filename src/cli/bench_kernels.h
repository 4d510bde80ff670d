/* The kernel counts in a benchmark's receipt. */
#ifndef KEEL_CLI_BENCH_KERNELS_H
#define KEEL_CLI_BENCH_KERNELS_H

#include "cli/bench_common.h"
#include "cli/session.h"

/* Counts the kernels of one prompt's prefill and of one decode step at the shape's concurrency.
 * Observing slows a step down, so this comes after the measurements, on a context that takes the
 * place of the session's engine. Reports any failure and returns an exit status. */
int bench_count_kernels(session *opened, const keel_options *options, bench_shape shape,
                        receipt *kept);

#endif
