/* Brackets arithmetic on a host's thread, which may round upward or flush subnormals to zero. */
#ifndef KEEL_BASE_FLOAT_MODE_H
#define KEEL_BASE_FLOAT_MODE_H

#include <fenv.h>

/* Gives the environment to restore. */
static inline fenv_t kl_enter_default_float_mode(void) {
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

static inline void kl_restore_float_mode(const fenv_t *saved) {
    fesetenv(saved);
}

#endif
