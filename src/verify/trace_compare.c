#include <ctype.h>
#include <math.h>
#include <string.h>

#include "verify/trace_diff.h"

/* One output of one entry. */
typedef struct side {
    const json_t *op, *output;
    const trace_array *array; /* or NULL */
    json_int_t first, end, width;
    bool narrowed;
} side;

typedef struct comparer {
    const trace *traces[2];
    double tolerance;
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
        if (!isfinite(x) || !isfinite(y)) return (row_difference){INFINITY, true, i, {x, y}};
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
    return (row_difference){same && !not_finite ? 0 : INFINITY, not_finite, -1, {0}};
}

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
    const bool exact = self->tolerance == 0, has_values = a.array && b.array;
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
        if (found.error <= self->tolerance && !(exact && found.element >= 0)) continue;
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

/* Without the memory for the groups, it looks through all the entries each time. */
trace_comparison trace_compare(const trace *a, const trace *b, double tolerance, heat_map *map) {
    comparer self = {{a, b}, tolerance, map, {0}};
    const json_t *ops_b = json_object_get(b->document, "ops");
    json_t *groups = group_by_name(ops_b);
    size_t i, j;
    json_t *op_a, *op_b;
    json_array_foreach(json_object_get(a->document, "ops"), i, op_a) {
        const json_t *candidates =
            groups ? json_object_get(groups, document_text(op_a, "name")) : ops_b;
        json_array_foreach(candidates, j, op_b) {
            if (!json_equal(json_object_get(op_a, "name"), json_object_get(op_b, "name"))) continue;
            for (size_t k = 0; k < json_array_size(json_object_get(op_a, "outputs")); k++) {
                compare_output(&self, op_a, op_b, k);
            }
        }
    }
    json_decref(groups);
    return self.result;
}
