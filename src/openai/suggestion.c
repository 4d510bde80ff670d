#include "openai/suggestion.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* The Levenshtein distance. */
static size_t edit_distance(const char *typed, const char *name) {
    size_t length = strlen(name), row[LONGEST_NAME] = {0};
    for (size_t j = 0; j <= length; j++) row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)*typed) != name[j - 1]);
            diagonal = row[j];
            row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

void suggestion_consider(suggestion *search, const char *name) {
    size_t length = strnlen(search->typed, LONGEST_NAME);
    if (length == LONGEST_NAME) return;
    size_t distance = edit_distance(search->typed, name);
    bool abbreviates = length >= 3 && strstr(name, search->typed);
    if (!abbreviates && (distance >= length || distance > 2 + length / 8)) return;
    /* A name that was cut short is likelier than two slips, and less likely than one. */
    size_t cost = abbreviates ? smaller(2 * distance, 3) : 2 * distance;
    if (search->best && search->cost <= cost) return;
    search->cost = cost;
    search->best = name;
    search->distance = distance;
}
