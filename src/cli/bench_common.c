#include "cli/bench_common.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_INPUT = 512, DEFAULT_OUTPUT = 128, WARM_UP_INPUT = 64, WARM_UP_OUTPUT = 4 };

#define AT(member) offsetof(bench_plan, member)

const flag bench_plan_flags[] = {
    {"input-len", "N,...", flag_list, AT(inputs), "tokens in each prompt (default: 512)"},
    {"output-len", "N,...", flag_list, AT(outputs), "new tokens for each (default: 128)"},
    {"concurrency", "N,...", flag_list, AT(concurrencies), "requests at once (default: 1)"},
    {"json", NULL, flag_on, AT(json), "print JSON"},
    {0},
};

bench_plan bench_default_plan(void) {
    return (bench_plan){.inputs = {{DEFAULT_INPUT}, 1},
                        .outputs = {{DEFAULT_OUTPUT}, 1},
                        .concurrencies = {{1}, 1}};
}

size_t bench_shape_count(const bench_plan *plan) {
    return plan->inputs.count * plan->outputs.count * plan->concurrencies.count;
}

bench_shape bench_shape_at(const bench_plan *plan, size_t index) {
    const size_t loads = plan->concurrencies.count, outputs = plan->outputs.count;
    return (bench_shape){plan->inputs.values[index / loads / outputs],
                         plan->outputs.values[index / loads % outputs],
                         plan->concurrencies.values[index % loads]};
}

bench_shape bench_warm_up(bench_shape shape) {
    if (shape.input_length > WARM_UP_INPUT) shape.input_length = WARM_UP_INPUT;
    if (shape.output_length > WARM_UP_OUTPUT) shape.output_length = WARM_UP_OUTPUT;
    return shape;
}

void bench_write_shape(buffer *out, bench_shape shape) {
    buffer_comma(out);
    buffer_format(out, "{\"input_len\":%d,\"output_len\":%d", shape.input_length,
                  shape.output_length);
    if (shape.concurrency) {
        buffer_format(out, ",\"concurrency\":%d", shape.concurrency);
    } else {
        buffer_member(out, "concurrency", NULL);
    }
}

void bench_add_case(receipt *kept, bench_shape shape, double rate, const char *failure) {
    char name[128], arrivals[48] = "", concurrency[32] = "";
    if (shape.concurrency) {
        snprintf(concurrency, sizeof concurrency, ", concurrency %d", shape.concurrency);
    }
    if (rate > 0) snprintf(arrivals, sizeof arrivals, ", %g arrivals a second", rate);
    snprintf(name, sizeof name, "input %d, output %d%s%s", shape.input_length, shape.output_length,
             concurrency, arrivals);
    receipt_add_case(kept, name, failure);
}

void bench_print_figure(int width, double figure) {
    if (isnan(figure)) {
        printf("%*s", width, "-");
    } else {
        printf("%*.1f", width, figure);
    }
}

/* Takes the high bits of Knuth's 64-bit linear congruential generator. */
int32_t random_below(uint64_t *state, int32_t limit) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int32_t)(((*state >> 32) * (uint64_t)limit) >> 32);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void sort_doubles(double *values, size_t count) {
    if (count) qsort(values, count, sizeof *values, compare_doubles);
}

double percentile(const double *sorted, size_t count, double percent) {
    if (!count) return NAN;
    double rank = (double)(count - 1) * percent / 100, below = floor(rank);
    double low = sorted[(size_t)below], high = sorted[(size_t)ceil(rank)];
    return low + (high - low) * (rank - below);
}
