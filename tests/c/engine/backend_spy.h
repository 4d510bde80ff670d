/* Stands between a backend and its user, to count calls and to make them fail. The linker's
 * --wrap=kl_backend_create puts it on every backend of the test. */
#ifndef KEEL_TESTS_ENGINE_BACKEND_SPY_H
#define KEEL_TESTS_ENGINE_BACKEND_SPY_H

#include <stdint.h>

/* Creating a backend zeroes this. */
typedef struct backend_spy {
    int32_t submits, waits, rows;
    int32_t failing_submit, failing_wait; /* which call fails, counting from 1 */
} backend_spy;

extern backend_spy spy;

#endif
