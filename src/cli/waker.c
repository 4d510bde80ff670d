#include "cli/waker.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "cli/report.h"

bool waker_open(waker *wake) {
    atomic_init(&wake->raised, false);
    wake->descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake->descriptor < 0) report("cannot create an event: %s", strerror(errno));
    return wake->descriptor >= 0;
}

void waker_close(waker *wake) {
    close(wake->descriptor);
}

void waker_notify(void *argument) {
    waker *wake = argument;
    if (!atomic_exchange(&wake->raised, true)) eventfd_write(wake->descriptor, 1);
}

bool waker_take(waker *wake) {
    eventfd_t count;
    return eventfd_read(wake->descriptor, &count) == 0 && atomic_exchange(&wake->raised, false);
}
