/* What a receipt says of the process and its machine. Nothing here gives out a secret. Each
 * function returns a new value, or NULL if there is no memory. */
#ifndef KEEL_VERIFY_RECEIPT_MACHINE_H
#define KEEL_VERIFY_RECEIPT_MACHINE_H

#include <jansson.h>
#include <stdbool.h>

/* The arguments as an array, without keys or a URL's password. */
json_t *machine_arguments(int argc, char **argv);

/* The variables that steer GPU drivers, the loader or llama.cpp. */
json_t *machine_environment(void);

/* Whether this variable, with this value, turns a fast path off. */
bool machine_is_slowed_by(const char *name, const char *value);

/* The operating system, the processor, and the versions of the kernel's GPU drivers. */
json_t *machine_system(void);

/* The real paths of the shared libraries that are loaded now. */
json_t *machine_libraries(void);

#endif
