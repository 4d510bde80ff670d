/* Bringing one file into the cache. */
#ifndef KEEL_HUB_DOWNLOAD_H
#define KEEL_HUB_DOWNLOAD_H

#include "hub/cache.h"
#include "hub/client.h"

/* Makes sure that the commit's snapshot has the file `name`, at the size that the Hub gives for it.
 * A blob gets its name only once its hash is right; until then a later call can resume it. */
keel_status hub_download(hub_client *client, const hub_cache *cache, const hub_commit *commit,
                         const char *name, keel_error *error);

#endif
