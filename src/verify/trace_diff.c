/* Reports on two trace files. */
#include "verify/trace_diff.h"

#include <math.h>

#include "verify/failure.h"

/* Well above what rounding alone does; docs/diff.md has the measurements. */
static const double FINE_TOLERANCE = 0.01, COARSE_TOLERANCE = 0.25;

static bool agree_on(const trace traces[2], const char *key) {
    return json_equal(json_object_get(traces[0].document, key),
                      json_object_get(traces[1].document, key));
}

/* Whether its matmuls round their inputs, to BF16 or to int8. */
static bool is_coarse(const trace *traced) {
    const char *numerics = document_text(traced->document, "numerics");
    bool coarse = numerics[0] && strcmp(numerics, "portable") != 0;
    size_t index;
    json_t *op;
    json_array_foreach(json_object_get(traced->document, "ops"), index, op) {
        coarse = coarse || strchr(document_text(op, "computed_type"), 'Q');
    }
    return coarse;
}

/* Coarse matmuls bury a wrong rotary base in their noise, but the rotation itself is never coarse.
 */
static trace_tolerance default_tolerance(const trace traces[2]) {
    if (agree_on(traces, "numerics") && agree_on(traces, "numerics_version") &&
        agree_on(traces, "dequantized")) {
        return (trace_tolerance){0};
    }
    if (!is_coarse(&traces[0]) && !is_coarse(&traces[1]))
        return (trace_tolerance){.row = FINE_TOLERANCE};
    return (trace_tolerance){.row = COARSE_TOLERANCE, .rotation = FINE_TOLERANCE};
}

static void describe_trace(buffer *text, char letter, const char *path, const json_t *document) {
    buffer_format(text, "%c: %s: %s on %s", letter, path, document_text(document, "producer"),
                  document_text(document, "device"));
    if (document_text(document, "numerics")[0]) {
        buffer_format(text, " (%s), %s v%lld", document_text(document, "device_name"),
                      document_text(document, "numerics"),
                      document_integer(document, "numerics_version"));
    }
    buffer_text(text, "\n");
}

static void describe_op(buffer *text, char letter, const json_t *op) {
    buffer_format(text, "  %c: kernel %s", letter, document_text(op, "kernel"));
    if (document_text(op, "weight")[0]) {
        buffer_format(text, ", weight %s", document_text(op, "weight"));
    }
    buffer_text(text, "\n");
}

static void describe_difference(buffer *text, const trace_comparison *result, double tolerance) {
    const row_difference *first = &result->first;
    buffer_format(text, "First difference: %s", document_text(result->ops[0], "name"));
    if (result->output) buffer_format(text, ":%zu", result->output);
    buffer_format(text, ", position %d", result->position);
    if (first->element >= 0) {
        buffer_format(text, ", element %d: %.9g in A, %.9g in B", first->element,
                      (double)first->values[0], (double)first->values[1]);
    }
    buffer_text(text, "\n");
    describe_op(text, 'A', result->ops[0]);
    describe_op(text, 'B', result->ops[1]);
    if (first->not_finite) {
        buffer_text(text, "  The row is not finite.\n");
    } else if (isinf(first->error)) {
        buffer_text(text, "  The widths or the hashes differ; keel trace -o keeps the values.\n");
    } else {
        buffer_format(text, "  The row's relative error is %.3g", first->error);
        if (!isnan(first->input_error)) {
            buffer_format(text, "; a rotation should keep its input's, which is %.3g",
                          first->input_error);
        } else if (tolerance > 0) {
            buffer_format(text, "; no earlier op's is above %.3g", result->error_before);
        }
        buffer_text(text, ".\n");
    }
}

static json_t *difference_json(const trace_comparison *result) {
    if (!result->ops[0]) return json_null();
    const row_difference *first = &result->first;
    const bool known = first->element >= 0;
    json_t *weight = json_object_get(result->ops[0], "weight");
    return json_pack(
        "{ss sI si so? s[oo] so so sb s[ss] sO?}", "op", document_text(result->ops[0], "name"),
        "output", (json_int_t)result->output, "position", result->position, "element",
        known ? json_integer(first->element) : NULL, "values",
        document_float(known ? first->values[0] : NAN),
        document_float(known ? first->values[1] : NAN), "relative_error",
        document_float((float)first->error), "input_error",
        document_float((float)first->input_error), "not_finite", first->not_finite, "kernels",
        document_text(result->ops[0], "kernel"), document_text(result->ops[1], "kernel"), "weight",
        json_is_string(weight) ? weight : json_object_get(result->ops[1], "weight"));
}

static keel_status report_on(const char *const paths[2], const trace traces[2],
                             trace_tolerance tolerance, heat_map *map, finding *found,
                             keel_error *error) {
    map->row_title = "layer";
    map->measure = "the largest relative error among a layer's ops";
    map->positions = json_array_size(json_object_get(traces->document, "token_ids"));
    const trace_comparison result = trace_compare(&traces[0], &traces[1], tolerance, map);
    if (!result.compared) {
        return VERIFY_FAIL(error,
                           "%s and %s have no output to compare; a tolerance, or another profile, "
                           "needs the values that keel trace -o saves",
                           paths[0], paths[1]);
    }
    const bool same_tokens = agree_on(traces, "token_ids");
    buffer *text = &found->text;
    describe_trace(text, 'A', paths[0], traces[0].document);
    describe_trace(text, 'B', paths[1], traces[1].document);
    if (!same_tokens) buffer_text(text, "The traces are not of the same tokens.\n");
    buffer_format(text, "%zu of %zu outputs differ ", result.differing, result.compared);
    if (tolerance.row > 0) {
        buffer_format(text, "by a relative error above %g%s.\n", tolerance.row,
                      tolerance.rotation > 0 ? ", or by one that a rotation adds" : "");
    } else {
        buffer_text(text, "in any bit.\n");
    }
    if (result.ops[0]) {
        describe_difference(text, &result, tolerance.row);
    } else if (tolerance.row > 0) {
        buffer_format(text, "The largest is %.3g.\n", result.error_before);
    }
    found->passed = same_tokens && !result.ops[0];
    found->json = json_pack(
        "{ss sb sb so sI sI so so}", "kind", "traces", "same", found->passed, "same_tokens",
        same_tokens, "tolerance", document_float((float)tolerance.row), "compared",
        (json_int_t)result.compared, "differing", (json_int_t)result.differing, "error_before",
        document_float((float)result.error_before), "first_difference", difference_json(&result));
    return found->json ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

keel_status trace_diff(const char *const paths[2], double tolerance, heat_map *map, finding *found,
                       keel_error *error) {
    trace traces[2] = {0};
    keel_status status = trace_read(paths[0], &traces[0], error);
    if (status == KEEL_OK) status = trace_read(paths[1], &traces[1], error);
    if (status == KEEL_OK) {
        const trace_tolerance chosen =
            tolerance < 0 ? default_tolerance(traces) : (trace_tolerance){.row = tolerance};
        status = report_on(paths, traces, chosen, map, found, error);
    }
    trace_free(&traces[0]);
    trace_free(&traces[1]);
    return status;
}
