/* Lets the engine's thread wake a thread that sleeps in poll. */
#ifndef KEEL_CLI_WAKER_H
#define KEEL_CLI_WAKER_H

#include <stdatomic.h>
#include <stdbool.h>

typedef struct waker {
    int descriptor;     /* readable after waker_notify */
    atomic_bool raised; /* so that a step costs one write however many requests it serves */
} waker;

/* Reports a failure. */
bool waker_open(waker *wake);
void waker_close(waker *wake);

/* A `notify` callback whose argument is the waker. */
void waker_notify(void *argument);

/* Returns whether there has been a notification since the last call. Look for events after it. */
bool waker_take(waker *wake);

#endif
