/* A table of errors by row and position, drawn as a page that needs no other file. */
#ifndef KEEL_VERIFY_HEAT_MAP_H
#define KEEL_VERIFY_HEAT_MAP_H

#include "keel.h"
#include "openai/buffer.h"

enum { HEAT_MAP_COLUMNS = 128 };

/* Zero-initialize it, and set the first three members before marking it. */
typedef struct heat_map {
    const char *row_title; /* such as "layer" */
    const char *measure;   /* what an error is, in words */
    size_t positions;      /* if there are more than columns, neighbours share a cell */
    buffer rows;
} heat_map;

/* Notes an error in the row named by the first `length` bytes of `row`. A cell shows its largest
 * error and that one's `source`. An error of unknown size is INFINITY. NULL is no map. */
void heat_map_mark(heat_map *map, const char *row, size_t length, size_t position, double error,
                   const char *source);

/* `summary` stands above the map, as plain text. It overwrites no file but another map. */
keel_status heat_map_write(const heat_map *map, const char *path, const char *summary,
                           keel_error *error);
void heat_map_free(heat_map *map);

#endif
