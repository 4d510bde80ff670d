/* Automata over the text of a JSON number. All but the syntax mean something only for texts that
 * the syntax matches. */
#ifndef KEEL_TEXT_GRAMMAR_NUMBER_H
#define KEEL_TEXT_GRAMMAR_NUMBER_H

#include "text/grammar/dfa.h"

enum { KL_LONGEST_NUMBER = 64 /* characters */, KL_MAX_MULTIPLE = 10000 };

/* The value 0.DIGITS times ten to the `scale`. The digits neither start nor end with a zero. */
typedef struct kl_decimal {
    bool negative;
    char digits[24];
    int32_t count, scale;
} kl_decimal;

/* Both take the shortest decimal that reads back as a double. */
kl_decimal kl_decimal_of_double(double value);
kl_decimal kl_decimal_of_json(const json_t *number);

/* Writes a whole number without a point, if it fits, and any other as Python does. */
kl_span kl_write_decimal(kl_compiler *compiler, const kl_decimal *value);

typedef enum kl_number_syntax {
    KL_INTEGERS,
    KL_NUMBERS,
    KL_COMPARABLE_NUMBERS /* an exponent has two digits at most, and one digit before the point */
} kl_number_syntax;

const kl_dfa *kl_number_syntax_dfa(kl_compiler *compiler, kl_number_syntax syntax);

typedef struct kl_bound {
    kl_decimal value;
    int side; /* 1 for the numbers above it, and -1 for those below */
    bool inclusive, only_integers;
} kl_bound;

const kl_dfa *kl_numbers_within(kl_compiler *compiler, kl_bound bound);

/* The multiples of a positive `unit`, written without an exponent. */
const kl_dfa *kl_multiples_of(kl_compiler *compiler, kl_decimal unit);

#endif
