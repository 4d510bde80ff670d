/* Starting a thread of the library's own. */
#ifndef KEEL_BASE_THREAD_H
#define KEEL_BASE_THREAD_H

#include <pthread.h>

#include "keel.h"

/* The thread blocks every signal, so that the host's signals go to the host's threads. It inherits
 * the caller's floating-point environment. `attributes` may be NULL. Gives an errno value. */
int kl_thread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                     void *argument);

/* The same with default attributes, and a message on failure. */
keel_status kl_thread_start(pthread_t *thread, void *(*run)(void *), void *argument,
                            keel_error *error);

#endif
