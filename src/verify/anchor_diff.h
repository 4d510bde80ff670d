/* keel diff of two anchors, of which either may be another engine's tokens. */
#ifndef KEEL_VERIFY_ANCHOR_DIFF_H
#define KEEL_VERIFY_ANCHOR_DIFF_H

#include "verify/finding.h"
#include "verify/heat_map.h"

/* Pairs their prompts in order. Free the finding in either case. */
keel_status anchor_diff(const char *const paths[2], heat_map *map, finding *found,
                        keel_error *error);

#endif
