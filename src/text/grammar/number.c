#include "text/grammar/number.h"

#include <stdio.h>

#include "text/grammar/regex.h"

/* ---- Decimals ---- */

/* Takes the digits that come before any exponent, whatever the locale's decimal point. */
static kl_decimal read_digits(const char *text) {
    kl_decimal value = {.negative = *text == '-'};
    for (; *text && *text != 'e'; text++) {
        if (*text >= '0' && *text <= '9') value.digits[value.count++] = *text;
    }
    value.scale = *text ? (int32_t)strtol(text + 1, NULL, 10) + 1 : value.count;
    while (value.count && value.digits[value.count - 1] == '0') value.digits[--value.count] = '\0';
    return value.count ? value : (kl_decimal){0};
}

kl_decimal kl_decimal_of_double(double value) {
    char text[40];
    for (int decimals = 0; decimals <= 16; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, value);
        if (strtod(text, NULL) == value) break;
    }
    return read_digits(text);
}

kl_decimal kl_decimal_of_json(const json_t *number) {
    if (json_is_real(number)) return kl_decimal_of_double(json_real_value(number));
    char text[24];
    snprintf(text, sizeof text, "%" JSON_INTEGER_FORMAT, json_integer_value(number));
    return read_digits(text);
}

kl_span kl_write_decimal(kl_compiler *compiler, const kl_decimal *value) {
    static const char ZEROS[] = "000000000000000000000000";
    const char *sign = value->negative ? "-" : "", *digits = value->digits;
    const int count = value->count, scale = value->scale;
    char text[2 * KL_LONGEST_NUMBER];
    if (scale < -3 || scale >= (int)sizeof ZEROS) {
        snprintf(text, sizeof text, "%s%c%s%se%+03d", sign, digits[0], count > 1 ? "." : "",
                 digits + 1, scale - 1);
    } else if (scale >= count) {
        snprintf(text, sizeof text, "%s%s%.*s", sign, digits, count ? scale - count : 1, ZEROS);
    } else if (scale > 0) {
        snprintf(text, sizeof text, "%s%.*s.%s", sign, scale, digits, digits + scale);
    } else {
        snprintf(text, sizeof text, "%s0.%.*s%s", sign, -scale, ZEROS, digits);
    }
    const char *kept = kl_keep(compiler, text, strlen(text) + 1);
    return kl_c_span(kept ? kept : "");
}

const kl_dfa *kl_number_syntax_dfa(kl_compiler *compiler, kl_number_syntax syntax) {
    static const char *const PATTERNS[] = {
        [KL_INTEGERS] = "-?(0|[1-9]\\d*)",
        [KL_NUMBERS] = "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d{1,3})?",
        [KL_COMPARABLE_NUMBERS] = "-?((0|[1-9]\\d*)(\\.\\d+)?|[1-9](\\.\\d+)?[eE][+-]?\\d{1,2})"};
    return kl_regex_whole(compiler, kl_c_span(PATTERNS[syntax]));
}

/* For a character that no number has, the last one before the next that some number has. */
static int32_t last_alike(int32_t character) {
    for (const char *used = "+-.0123456789Ee"; *used; used++) {
        if (character <= *used) return character == *used ? character : *used - 1;
    }
    return KL_LAST_CHARACTER;
}

static bool is_digit(int32_t character) {
    return character >= '0' && character <= '9';
}

static int32_t sign_of(int32_t value) {
    return (value > 0) - (value < 0);
}

/* ---- Comparing with a bound ---- */

typedef struct comparison {
    kl_compiler *compiler;
    kl_bound bound;
} comparison;

typedef enum stage { WHOLE, FRACTION, EXPONENT, EXPONENT_DIGIT, JUDGED } stage;

typedef struct compared {
    int32_t stage, negative;
    int32_t scale;
    int32_t order;   /* of the significant digits so far against the bound's; or the verdict */
    int32_t matched; /* how many of them equal the bound's, while `order` is 0 */
    int32_t exponent, exponent_sign;
} compared;

/* The sign of the number so far minus the bound. */
static int32_t verdict(const kl_decimal *bound, const compared *number) {
    if (number->stage == JUDGED) return number->order;
    const int32_t own = !number->order && !number->matched ? 0 : number->negative ? -1 : 1;
    const int32_t other = !bound->count ? 0 : bound->negative ? -1 : 1;
    if (own != other) return sign_of(own - other);
    const int32_t scale = number->scale + number->exponent * number->exponent_sign;
    if (scale != bound->scale) return own * sign_of(scale - bound->scale);
    return own * (number->order ? number->order : sign_of(number->matched - bound->count));
}

static void compare_digit(const kl_decimal *bound, compared *number, int32_t digit) {
    const bool significant = digit != '0' || number->order || number->matched;
    if (number->stage == WHOLE && significant) number->scale++;
    if (number->stage == FRACTION && !significant) number->scale--;
    /* Past the bound's scale, or what fits in a number, all scales are alike. */
    const int32_t least = KL_MAX(KL_MIN(bound->scale, 0) - 1, -KL_LONGEST_NUMBER);
    const int32_t most = KL_MIN(KL_MAX(bound->scale, 1) + 1, KL_LONGEST_NUMBER);
    number->scale = KL_MIN(KL_MAX(number->scale, least), most);
    if (!significant || number->order) return;
    const bool within = number->matched < bound->count;
    number->order = sign_of(digit - (within ? bound->digits[number->matched] : '0'));
    number->matched = number->order ? 0 : number->matched + within;
}

static bool compare_character(const kl_decimal *bound, compared *number, int32_t character) {
    if (number->stage == JUDGED) return false;
    if (number->stage >= EXPONENT) {
        if (character == '-') number->exponent_sign = -1;
        if (!is_digit(character)) return character == '-' || character == '+';
        number->exponent = 10 * number->exponent + character - '0';
        const compared judged = {.stage = JUDGED, .order = verdict(bound, number)};
        if (++number->stage == JUDGED) *number = judged;
    } else if (is_digit(character)) {
        compare_digit(bound, number, character);
    } else if (character == '-') {
        number->negative = true;
    } else if (character == '.') {
        number->stage = FRACTION;
    } else {
        if (!number->order && number->matched < bound->count) number->order = -1;
        number->stage = EXPONENT;
        number->matched = number->order ? 0 : number->matched;
        return (character == 'e' || character == 'E') && number->scale == 1;
    }
    return true;
}

static bool comparison_accepts(void *context, kl_span state) {
    const comparison *self = context;
    const int32_t order = verdict(&self->bound.value, (const compared *)state.data);
    return order ? order == self->bound.side : self->bound.inclusive;
}

static int32_t comparison_step(void *context, kl_span state, int32_t character, kl_buffer *next) {
    const comparison *self = context;
    compared number = *(const compared *)state.data;
    const bool fits = !self->bound.only_integers || is_digit(character) || character == '-';
    if (fits && compare_character(&self->bound.value, &number, character))
        kl_append(self->compiler, next, &number, sizeof number);
    return last_alike(character);
}

const kl_dfa *kl_numbers_within(kl_compiler *compiler, kl_bound bound) {
    char key[2 * KL_LONGEST_NUMBER];
    snprintf(key, sizeof key, "%d %s %d %d %d %d", bound.value.negative, bound.value.digits,
             bound.value.scale, bound.side, bound.inclusive, bound.only_integers);
    const kl_dfa *dfa = kl_table_find(compiler->bounds, kl_c_span(key));
    if (dfa) return dfa;
    comparison self = {compiler, bound};
    const kl_machine machine = {comparison_accepts, comparison_step, &self, 0};
    const compared start = {.exponent_sign = 1};
    dfa = kl_dfa_explore(compiler, &machine, (kl_span){(const char *)&start, sizeof start});
    kl_table_add(compiler, compiler->bounds, kl_c_span(key), dfa);
    return dfa;
}

/* ---- Dividing. The unit is `divisor` with its last `decimals` digits after the point. ---- */

typedef struct division {
    kl_compiler *compiler;
    int32_t divisor, decimals;
} division;

typedef struct divided {
    int32_t remainder, in_fraction, decimals;
} divided;

static bool division_accepts(void *context, kl_span state) {
    const division *self = context;
    divided number = *(const divided *)state.data;
    for (; number.decimals < self->decimals; number.decimals++)
        number.remainder = number.remainder * 10 % self->divisor;
    return !number.remainder;
}

static int32_t division_step(void *context, kl_span state, int32_t character, kl_buffer *next) {
    const division *self = context;
    divided number = *(const divided *)state.data;
    if (number.in_fraction && number.decimals == self->decimals) {
        if (character != '0') return last_alike(character);
    } else if (is_digit(character)) {
        number.remainder = (10 * number.remainder + character - '0') % self->divisor;
        number.decimals += number.in_fraction;
    } else if (character == '.') {
        number.in_fraction = true;
    } else if (character != '-') {
        return last_alike(character);
    }
    kl_append(self->compiler, next, &number, sizeof number);
    return last_alike(character);
}

const kl_dfa *kl_multiples_of(kl_compiler *compiler, kl_decimal unit) {
    division self = {compiler, 0, KL_MAX(unit.count - unit.scale, 0)};
    for (int32_t i = 0; i < KL_MAX(unit.count, unit.scale) && self.divisor <= KL_MAX_MULTIPLE; i++)
        self.divisor = 10 * self.divisor + (i < unit.count ? unit.digits[i] - '0' : 0);
    if (self.divisor > KL_MAX_MULTIPLE) {
        return kl_refuse(compiler, KEEL_UNSUPPORTED,
                         "cannot be enforced: without its point, the number is above %d",
                         KL_MAX_MULTIPLE);
    }
    const kl_machine machine = {division_accepts, division_step, &self, 0};
    const divided start = {0};
    return kl_dfa_explore(compiler, &machine, (kl_span){(const char *)&start, sizeof start});
}
