#include "base/thread.h"

#include <signal.h>
#include <string.h>

#include "base/error.h"

int kl_thread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                     void *argument) {
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    const int cause = pthread_create(thread, attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return cause;
}

keel_status kl_thread_start(pthread_t *thread, void *(*run)(void *), void *argument,
                            keel_error *error) {
    const int cause = kl_thread_create(thread, NULL, run, argument);
    if (!cause) return KEEL_OK;
    return KL_FAIL(error, KEEL_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(cause));
}
