/* What the environment says about the Hub, read by huggingface_hub's rules. A variable that is
 * empty counts as not set. */
#ifndef KEEL_HUB_SETTINGS_H
#define KEEL_HUB_SETTINGS_H

#include "keel.h"

enum { HUB_SETTING_SIZE = 2048 };

typedef struct hub_connection_settings {
    char endpoint[HUB_SETTING_SIZE]; /* without a final slash */
    char token[HUB_SETTING_SIZE];    /* empty if there is none */
    const char *ca_file, *ca_folder; /* NULL for the system's */
    long stall_seconds;
} hub_connection_settings;

keel_status hub_cache_folder(char folder[HUB_SETTING_SIZE], keel_error *error);
keel_status hub_read_connection_settings(hub_connection_settings *settings, keel_error *error);

/* The name of the variable that forbids connections, or NULL if none does. */
const char *hub_offline_variable(void);

#endif
