/* Jinja's tests: what may follow `is`. */
#include "text/jinja/arithmetic.h"
#include "text/jinja/builtins.h"
#include "text/jinja/compare.h"

#define KIND(kind) (1 << (kind))

/* Jinja asks whether an operation exists, and what is undefined has most of them. */
enum {
    NUMBERS = KIND(KL_BOOLEAN) | KIND(KL_INTEGER) | KIND(KL_FLOAT),
    SEQUENCES = KIND(KL_UNDEFINED) | KIND(KL_STRING) | KIND(KL_LIST) | KIND(KL_TUPLE) |
                KIND(KL_RANGE) | KIND(KL_DICT),
    ITERABLES = SEQUENCES | KIND(KL_VIEW) | KIND(KL_ITERATOR) | KIND(KL_LOOP),
    CALLABLES = KIND(KL_UNDEFINED) | KIND(KL_LOOP) | KIND(KL_MACRO) | KIND(KL_FUNCTION)
};

static kl_value test_kind(const kl_call *call) {
    return kl_value_boolean(call->variant & KIND(call->self.kind));
}

static kl_value test_boolean(const kl_call *call) {
    return kl_value_boolean(call->self.kind == KL_BOOLEAN && call->self.integer == call->variant);
}

static kl_value test_comparison(const kl_call *call) {
    const kl_comparison comparison = (kl_comparison)call->variant;
    return kl_value_boolean(kl_value_compare(call->run, call->self, comparison, call->given[0]));
}

static kl_value test_remainder(const kl_call *call) {
    const kl_value divisor =
        call->given[0].kind == KL_ABSENT ? kl_value_integer(2) : call->given[0];
    const kl_value remainder = kl_value_calculate(call->run, call->self, KL_MODULO, divisor);
    return kl_value_boolean(kl_value_to_float(call->run, remainder) == call->variant);
}

/* Python defines identity only for its singletons. */
static kl_value test_sameas(const kl_call *call) {
    const kl_value other = call->given[0];
    if (other.kind != KL_NONE && other.kind != KL_BOOLEAN) {
        kl_run_fail_as(call->run, KEEL_UNSUPPORTED, "'sameas' supports only none, true and false");
    }
    return kl_value_boolean(call->self.kind == other.kind &&
                            kl_value_equals(call->run, &call->self, &other));
}

const kl_builtin kl_jinja_tests[] = {{"defined", test_kind, .variant = ~KIND(KL_UNDEFINED)},
                                     {"undefined", test_kind, .variant = KIND(KL_UNDEFINED)},
                                     {"none", test_kind, .variant = KIND(KL_NONE)},
                                     {"boolean", test_kind, .variant = KIND(KL_BOOLEAN)},
                                     {"integer", test_kind, .variant = KIND(KL_INTEGER)},
                                     {"float", test_kind, .variant = KIND(KL_FLOAT)},
                                     {"number", test_kind, .variant = NUMBERS},
                                     {"string", test_kind, .variant = KIND(KL_STRING)},
                                     {"mapping", test_kind, .variant = KIND(KL_DICT)},
                                     {"sequence", test_kind, .variant = SEQUENCES},
                                     {"iterable", test_kind, .variant = ITERABLES},
                                     {"callable", test_kind, .variant = CALLABLES},
                                     {"true", test_boolean, .variant = true},
                                     {"false", test_boolean, .variant = false},
                                     {"even", test_remainder, .variant = 0},
                                     {"odd", test_remainder, .variant = 1},
                                     {"divisibleby", test_remainder, 0, 1, {"num"}},
                                     {"sameas", test_sameas, 0, 1, {"other"}},
                                     {"in", test_comparison, KL_IN, 1, {"seq"}},
                                     {"==", test_comparison, KL_EQUAL, 1, {"other"}},
                                     {"eq", test_comparison, KL_EQUAL, 1, {"other"}},
                                     {"equalto", test_comparison, KL_EQUAL, 1, {"other"}},
                                     {"!=", test_comparison, KL_NOT_EQUAL, 1, {"other"}},
                                     {"ne", test_comparison, KL_NOT_EQUAL, 1, {"other"}},
                                     {"<", test_comparison, KL_LESS, 1, {"other"}},
                                     {"lt", test_comparison, KL_LESS, 1, {"other"}},
                                     {"lessthan", test_comparison, KL_LESS, 1, {"other"}},
                                     {"<=", test_comparison, KL_LESS_OR_EQUAL, 1, {"other"}},
                                     {"le", test_comparison, KL_LESS_OR_EQUAL, 1, {"other"}},
                                     {">", test_comparison, KL_GREATER, 1, {"other"}},
                                     {"gt", test_comparison, KL_GREATER, 1, {"other"}},
                                     {"greaterthan", test_comparison, KL_GREATER, 1, {"other"}},
                                     {">=", test_comparison, KL_GREATER_OR_EQUAL, 1, {"other"}},
                                     {"ge", test_comparison, KL_GREATER_OR_EQUAL, 1, {"other"}},
                                     {0}};
