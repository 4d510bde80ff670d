/* Changed bytes seldom leave JSON well-formed, so most inputs would end in Jansson. This gives
 * libFuzzer a mutator that changes the tree of any input that is JSON. */
#ifndef KEEL_TESTS_JSON_MUTATOR_H
#define KEEL_TESTS_JSON_MUTATOR_H

/* Takes the keys and strings to try from a libFuzzer dictionary that has no escapes. */
void json_mutator_load_words(const char *path);

#endif
