/* The input is JSON, which our reader and Jansson's must both refuse, or read as the same value. */
#include "fuzz.h"
#include "json/json.h"

void fuzz_set_up(void) {
    static const char scalars[] = "[-0, 1.5e-3, 9223372036854775807, \"\\ud83e\\udd8a\\/\", null]";
    fuzz_seed(scalars, strlen(scalars));
    fuzz_seed_file(TESTS "/templates/variables.json");
    fuzz_seed_lines(TESTS "/fuzz/seeds/grammars.txt");
}

static void compare(const char *text, size_t length, size_t flags) {
    json_error_t cause;
    json_t *ours = kl_json_parse(text, length, flags, &cause);
    json_t *theirs = json_loadb(text, length, flags, NULL);
    /* Jansson takes a NUL byte after a number or a word for no byte at all. */
    if (!memchr(text, '\0', length)) assert(!ours == !theirs);
    assert(ours ? json_equal(ours, theirs) : cause.text[0] && (size_t)cause.position <= length);
    json_decref(ours);
    json_decref(theirs);
}

void fuzz_one(const char *data, size_t size) {
    compare(data, size, JSON_DECODE_ANY | JSON_ALLOW_NUL);
    compare(data, size, JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL);
}
