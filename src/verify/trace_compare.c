#include <ctype.h>
#include <math.h>
#include <string.h>

#include "verify/trace_diff.h"

#define ROTATION_ENDING "_rope"

/* A rotation keeps lengths, and so a row's relative error, unless YaRN scales only a part of each
 * head. Its amplitude stays below this. */
static const double LARGEST_ROTATION_GAIN = 1.5;

/* One output of one entry. */
typedef struct side {
    const json_t *op, *output;
    const trace_array *array; /* or NULL */
    json_int_t first, end, width;
    bool narrowed;
} side;

typedef struct comparer {
    const trace *traces[2];
    json_t *groups[2]; /* from group_by_name */
    trace_tolerance tolerance;
    heat_map *map;
    trace_comparison result;
} comparer;

static side side_of(const trace *traced, const json_t *op, size_t index) {
    const json_t *output = json_array_get(json_object_get(op, "outputs"), index);
    const json_int_t first = document_integer(op, "first_position");
    return (side){.op = op,
                  .output = output,
                  .array = trace_values(traced, output),
                  .first = first,
                  .end = first + document_integer(op, "rows"),
                  .width = document_integer(output, "width"),
                  .narrowed = strcmp(document_text(output, "type"), "BF16") == 0};
}

/* If one side reached memory only as BF16, the other is rounded to meet it. */
static const json_t *hashes_of(const side *own, const side *other) {
    const bool rounds = other->narrowed && !own->narrowed;
    return json_object_get(own->output, rounds ? "bf16_row_hashes" : "row_hashes");
}

static float value_at(const side *own, const side *other, json_int_t position, json_int_t element) {
    const float *values = (const float *)own->array->values.data;
    const float value = values[(position - own->first) * own->width + element];
    return other->narrowed ? round_to_bf16(value) : value;
}

static row_difference compare_values(const side *a, const side *b, json_int_t position,
                                     bool wants_worst) {
    row_difference found = {.element = -1};
    double squares[2] = {0}, distance = 0, worst = 0;
    for (int32_t i = 0; i < a->width; i++) {
        const float x = value_at(a, b, position, i), y = value_at(b, a, position, i);
        if (!isfinite(x) || !isfinite(y)) return (row_difference){INFINITY, true, i, {x, y}, NAN};
        const double gap = fabs((double)x - y);
        squares[0] += (double)x * x;
        squares[1] += (double)y * y;
        distance += gap * gap;
        const bool differs = gap > 0 || !signbit(x) != !signbit(y);
        if (wants_worst ? gap > worst : differs && found.element < 0) {
            found = (row_difference){.element = i, .values = {x, y}};
            worst = gap;
        }
    }
    if (distance > 0) found.error = sqrt(distance / fmax(squares[0], squares[1]));
    return found;
}

static bool stops_being_finite(const side *own, json_int_t position) {
    const json_t *start = json_object_get(own->output, "not_finite_at");
    return json_is_integer(start) && json_integer_value(start) == position;
}

static row_difference compare_hashes(const side *a, const side *b, json_int_t position) {
    const bool not_finite = stops_being_finite(a, position) || stops_being_finite(b, position);
    const bool same = json_equal(json_array_get(hashes_of(a, b), (size_t)(position - a->first)),
                                 json_array_get(hashes_of(b, a), (size_t)(position - b->first)));
    return (row_difference){same && !not_finite ? 0 : INFINITY, not_finite, -1, {0}, NAN};
}

/* ---- Rotations ---- */

/* Without the memory for the groups, it gives all the entries. */
static const json_t *candidates_for(const comparer *self, size_t which, const char *name) {
    if (self->groups[which]) return json_object_get(self->groups[which], name);
    return json_object_get(self->traces[which]->document, "ops");
}

/* Whether the trace has this op at all. `found` is left alone unless an entry has the position. */
static bool find_row(const comparer *self, size_t which, const char *name, json_int_t position,
                     side *found) {
    const json_t *entries = candidates_for(self, which, name);
    bool has_op = false;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *op = json_array_get(entries, i);
        if (strcmp(document_text(op, "name"), name) != 0) continue;
        has_op = true;
        const side entry = side_of(self->traces[which], op, 0);
        if (entry.first <= position && position < entry.end) *found = entry;
    }
    return has_op;
}

/* "attn.q_rope" rotates "attn.q_norm" or, in a model without that, "attn.q". NAN if the op is no
 * rotation, or a trace lacks the input's values. */
static double rotation_input_error(const comparer *self, const char *name, json_int_t position) {
    static const char *const INPUT_ENDINGS[] = {"_norm", ""};
    const char *ending = strrchr(name, '_');
    if (!ending || strcmp(ending, ROTATION_ENDING) != 0) return NAN;
    side a = {0}, b = {0};
    for (size_t i = 0; i < sizeof INPUT_ENDINGS / sizeof *INPUT_ENDINGS; i++) {
        char input[128];
        snprintf(input, sizeof input, "%.*s%s", (int)(ending - name), name, INPUT_ENDINGS[i]);
        const bool in_a = find_row(self, 0, input, position, &a);
        if (find_row(self, 1, input, position, &b) || in_a) break;
    }
    if (!a.array || !b.array || a.width != b.width) return NAN;
    return compare_values(&a, &b, position, true).error;
}

/* The error of a rotation's input, if that does not explain the `error` of its output; else NAN. */
static double find_added_error(const comparer *self, const char *name, json_int_t position,
                               double error) {
    const double allowed = self->tolerance.rotation;
    if (allowed == 0 || error <= allowed) return NAN;
    const double input_error = rotation_input_error(self, name, position);
    return error > LARGEST_ROTATION_GAIN * input_error + allowed ? input_error : NAN;
}

/* ---- Outputs ---- */

/* The length of "layers.3" in "layers.3.mlp.down", or of all of a name that has no number. */
static size_t layer_length(const char *name) {
    size_t length = strcspn(name, "0123456789");
    while (isdigit((unsigned char)name[length])) length++;
    return length;
}

/* Two entries may both have rows that come before the difference in hand. */
static void note_difference(trace_comparison *result, const side *a, const side *b, size_t index,
                            json_int_t position, row_difference found) {
    if (result->ops[0] && (result->ops[0] != a->op || position >= result->position)) return;
    result->ops[0] = a->op;
    result->ops[1] = b->op;
    result->output = index;
    result->position = (int32_t)position;
    result->first = found;
}

static void compare_output(comparer *self, const json_t *op_a, const json_t *op_b, size_t index) {
    const side a = side_of(self->traces[0], op_a, index), b = side_of(self->traces[1], op_b, index);
    const json_int_t first = a.first > b.first ? a.first : b.first;
    const json_int_t end = a.end < b.end ? a.end : b.end;
    const bool exact = self->tolerance.row == 0, has_values = a.array && b.array;
    if (first >= end || !(has_values || (exact && hashes_of(&a, &b) && hashes_of(&b, &a)))) return;

    trace_comparison *result = &self->result;
    const char *name = document_text(op_a, "name");
    double largest = 0;
    bool any = false;
    for (json_int_t position = first; position < end; position++) {
        row_difference found = {.error = INFINITY, .element = -1};
        if (a.width == b.width) {
            found = has_values ? compare_values(&a, &b, position, !exact)
                               : compare_hashes(&a, &b, position);
        }
        heat_map_mark(self->map, name, layer_length(name), (size_t)position, found.error, name);
        largest = fmax(largest, found.error);
        found.input_error = find_added_error(self, name, position, found.error);
        const bool is_tolerated = found.error <= self->tolerance.row && isnan(found.input_error);
        if (is_tolerated && !(exact && found.element >= 0)) continue;
        note_difference(result, &a, &b, index, position, found);
        any = true;
    }
    if (!result->ops[0]) result->error_before = fmax(result->error_before, largest);
    result->compared++;
    result->differing += any;
}

/* From each name to the list of the entries that have it, or NULL if there is no memory. */
static json_t *group_by_name(const json_t *ops) {
    json_t *groups = json_object(), *op;
    size_t index;
    json_array_foreach(ops, index, op) {
        const char *name = document_text(op, "name");
        if (!json_object_get(groups, name)) json_object_set_new(groups, name, json_array());
        if (json_array_append(json_object_get(groups, name), op) == 0) continue;
        json_decref(groups);
        return NULL;
    }
    return groups;
}

trace_comparison trace_compare(const trace *a, const trace *b, trace_tolerance tolerance,
                               heat_map *map) {
    const json_t *ops_a = json_object_get(a->document, "ops");
    const json_t *ops_b = json_object_get(b->document, "ops");
    comparer self = {{a, b}, {group_by_name(ops_a), group_by_name(ops_b)}, tolerance, map, {0}};
    size_t i, j;
    json_t *op_a, *op_b;
    json_array_foreach(ops_a, i, op_a) {
        const json_t *candidates = candidates_for(&self, 1, document_text(op_a, "name"));
        json_array_foreach(candidates, j, op_b) {
            if (!json_equal(json_object_get(op_a, "name"), json_object_get(op_b, "name"))) continue;
            for (size_t k = 0; k < json_array_size(json_object_get(op_a, "outputs")); k++) {
                compare_output(&self, op_a, op_b, k);
            }
        }
    }
    json_decref(self.groups[0]);
    json_decref(self.groups[1]);
    return self.result;
}
