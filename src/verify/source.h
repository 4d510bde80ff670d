/* The checkout that this program was built from. The build writes the definitions. */
#ifndef KEEL_VERIFY_SOURCE_H
#define KEEL_VERIFY_SOURCE_H

#include <stdbool.h>

extern const char source_commit[]; /* empty if the source was not in Git */
extern const bool source_is_clean; /* no tracked file differed from that commit */

#endif
