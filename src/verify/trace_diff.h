/* Where two traces of the same tokens part. */
#ifndef KEEL_VERIFY_TRACE_DIFF_H
#define KEEL_VERIFY_TRACE_DIFF_H

#include "verify/finding.h"
#include "verify/heat_map.h"
#include "verify/trace.h"

typedef struct row_difference {
    double error;    /* |a - b| / max(|a|, |b|); INFINITY if that is not known */
    bool not_finite; /* either row holds a NaN or an infinity */
    int32_t element; /* the first that differs or, with a tolerance, the worst; -1 if not known */
    float values[2]; /* of that element */
    double input_error; /* of a rotation that adds too much to it; else NAN */
} row_difference;

typedef struct trace_tolerance {
    double row;      /* 0 asks for equal bits, and any other needs values */
    double rotation; /* what a rotation may add to the error of its input; 0 for no such limit */
} trace_tolerance;

/* It points into the traces. */
typedef struct trace_comparison {
    size_t compared, differing; /* outputs */
    /* The first row past the tolerance, by op and then by position. */
    const json_t *ops[2]; /* NULL if there is none */
    size_t output;
    int32_t position;
    row_difference first;
    double error_before; /* the largest in the ops before it */
} trace_comparison;

/* Compares the rows that both traces have. A row that is not finite always differs. `map` may be
 * NULL. */
trace_comparison trace_compare(const trace *a, const trace *b, trace_tolerance tolerance,
                               heat_map *map);

/* keel diff of two files. A negative tolerance is the default for their profiles. */
keel_status trace_diff(const char *const paths[2], double tolerance, heat_map *map, finding *found,
                       keel_error *error);

#endif
