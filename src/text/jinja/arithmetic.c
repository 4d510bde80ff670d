#include "text/jinja/arithmetic.h"

#include <math.h>

#include "text/jinja/format.h"
#include "text/jinja/repr.h"
#include "text/jinja/string_ops.h"

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Quotients round down, and a remainder takes the sign of the divisor. */
static bool overflows(int64_t a, kl_arithmetic operation, int64_t b, int64_t *result) {
    switch (operation) {
    case KL_ADD: return __builtin_add_overflow(a, b, result);
    case KL_SUBTRACT: return __builtin_sub_overflow(a, b, result);
    case KL_MULTIPLY: return __builtin_mul_overflow(a, b, result);
    case KL_POWER: return power_overflows(a, b, result);
    default: break;
    }
    if (a == INT64_MIN && b == -1) return true;
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = operation == KL_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static double float_modulo(double a, double b) {
    const double remainder = fmod(a, b);
    if (remainder == 0) return copysign(0, b);
    return (remainder < 0) == (b < 0) ? remainder : remainder + b;
}

static double calculate_floats(double a, kl_arithmetic operation, double b) {
    switch (operation) {
    case KL_ADD: return a + b;
    case KL_SUBTRACT: return a - b;
    case KL_MULTIPLY: return a * b;
    case KL_DIVIDE: return a / b;
    case KL_FLOOR_DIVIDE: return copysign(round((a - float_modulo(a, b)) / b), a / b);
    case KL_MODULO: return float_modulo(a, b);
    default: return pow(a, b);
    }
}

static kl_value calculate_numbers(kl_run *run, kl_value a, kl_arithmetic operation, kl_value b) {
    const double left = kl_value_to_float(run, a), right = kl_value_to_float(run, b);
    const bool divides =
        operation == KL_DIVIDE || operation == KL_FLOOR_DIVIDE || operation == KL_MODULO;
    const bool inverts = operation == KL_POWER && right < 0;
    if ((divides && right == 0) || (inverts && left == 0)) KL_RUN_FAIL(run, "division by zero");
    if (a.kind == KL_FLOAT || b.kind == KL_FLOAT || operation == KL_DIVIDE || inverts) {
        return kl_value_float(calculate_floats(left, operation, right));
    }
    int64_t result;
    if (overflows(a.integer, operation, b.integer, &result)) {
        kl_run_fail_as(run, KEEL_UNSUPPORTED, "integers beyond 64 bits are not supported");
    }
    return kl_value_integer(result);
}

kl_value kl_value_escape(kl_run *run, kl_value value) {
    if (value.markup) return value;
    const kl_string escaped = kl_string_escape_html(run, kl_value_print(run, value));
    return (kl_value){.kind = KL_STRING, .markup = true, .string = escaped};
}

static bool can_repeat(kl_value value) {
    return value.kind == KL_STRING || value.kind == KL_LIST || value.kind == KL_TUPLE;
}

static void extend(kl_run *run, kl_list *list, kl_list tail) {
    kl_run_spend(run, tail.count);
    for (size_t i = 0; i < tail.count; i++) kl_list_append(run, list, tail.items[i]);
}

static kl_value add_sequences(kl_run *run, kl_value a, kl_value b) {
    if (b.kind != a.kind) kl_value_reject(run, b, kl_value_describe(a));
    if (a.markup || b.markup) {
        a = kl_value_escape(run, a);
        b = kl_value_escape(run, b);
    }
    if (a.kind == KL_STRING) {
        kl_string_append(run, &a.string, b.string);
    } else {
        extend(run, &a.list, b.list);
    }
    return a;
}

static kl_value repeat(kl_run *run, kl_value sequence, kl_value count) {
    const int64_t times = kl_value_to_integer(run, count);
    if (sequence.kind == KL_STRING) {
        sequence.string = kl_string_repeat(run, sequence.string, times);
        return sequence;
    }
    kl_list items = {0};
    for (int64_t i = 0; i < times && sequence.list.count; i++) extend(run, &items, sequence.list);
    return kl_value_list(sequence.kind, items);
}

kl_value kl_value_calculate(kl_run *run, kl_value a, kl_arithmetic operation, kl_value b) {
    if (operation == KL_CONCATENATE) {
        kl_string text = kl_value_print(run, a);
        kl_string_append(run, &text, kl_value_print(run, b));
        return kl_value_string(text);
    }
    if (operation == KL_ADD && can_repeat(a)) return add_sequences(run, a, b);
    if (operation == KL_MULTIPLY && can_repeat(a)) return repeat(run, a, b);
    if (operation == KL_MULTIPLY && can_repeat(b)) return repeat(run, b, a);
    if (operation == KL_MODULO && a.kind == KL_STRING && !a.markup) {
        const kl_list values = b.kind == KL_TUPLE ? b.list : (kl_list){&b, 1};
        return kl_value_string(kl_string_format_percent(run, a.string, values));
    }
    return calculate_numbers(run, a, operation, b);
}
