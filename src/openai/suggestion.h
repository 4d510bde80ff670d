/* Finds the name that someone meant to type. */
#ifndef KEEL_OPENAI_SUGGESTION_H
#define KEEL_OPENAI_SUGGESTION_H

#include <stddef.h>

enum { LONGEST_NAME = 64 };

/* Zero-initialize all but `typed`. */
typedef struct suggestion {
    const char *typed;
    const char *best; /* NULL while no name is close */
    size_t distance;  /* the edits that turn `typed` into `best` */
    size_t cost;      /* what names are ranked by */
} suggestion;

/* Keeps `name`, which is lower case and shorter than LONGEST_NAME, if it is the closest so far. */
void suggestion_consider(suggestion *search, const char *name);

#endif
