/* Python's binary operators. An integer that does not fit in 64 bits is an error. */
#ifndef KEEL_TEXT_JINJA_ARITHMETIC_H
#define KEEL_TEXT_JINJA_ARITHMETIC_H

#include "text/jinja/value.h"

typedef enum kl_arithmetic {
    KL_ADD,
    KL_SUBTRACT,
    KL_MULTIPLY,
    KL_DIVIDE,
    KL_FLOOR_DIVIDE,
    KL_MODULO,
    KL_POWER,
    KL_CONCATENATE /* Jinja's ~ */
} kl_arithmetic;

kl_value kl_value_calculate(kl_run *run, kl_value a, kl_arithmetic operation, kl_value b);

/* The value as markup: printed, and its HTML escaped unless it is markup already. */
kl_value kl_value_escape(kl_run *run, kl_value value);

#endif
