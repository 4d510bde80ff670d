/* What measuring a model and measuring a server share: shapes of load, chance and statistics. */
#ifndef KEEL_CLI_BENCH_COMMON_H
#define KEEL_CLI_BENCH_COMMON_H

#include "cli/flags.h"
#include "verify/receipt.h"

typedef struct bench_shape {
    int32_t input_length, output_length, concurrency;
} bench_shape;

/* Each combination of the lists is a shape to measure. */
typedef struct bench_plan {
    number_list inputs, outputs, concurrencies;
    bool json;
} bench_plan;

extern const flag bench_plan_flags[];

bench_plan bench_default_plan(void);
size_t bench_shape_count(const bench_plan *plan);
bench_shape bench_shape_at(const bench_plan *plan, size_t index);

/* The same shape with short prompts and replies. */
bench_shape bench_warm_up(bench_shape shape);

/* Opens the JSON object of a shape's results. A concurrency of 0, which is no limit, is null. */
void bench_write_shape(buffer *out, bench_shape shape);

/* Adds a shape to the receipt, as a case to which speeds can then be added. */
void bench_add_case(receipt *kept, bench_shape shape, double rate, const char *failure);

/* Prints a figure to the right of a column, or a dash for NaN. */
void bench_print_figure(int width, double figure);

int32_t random_below(uint64_t *state, int32_t limit);

void sort_doubles(double *values, size_t count);

/* Interpolates between the two nearest ranks. NaN if there are no values. */
double percentile(const double *sorted, size_t count, double percent);

#endif
