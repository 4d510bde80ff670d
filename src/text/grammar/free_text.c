/* The markers' automaton is Aho and Corasick's. */
#include "text/grammar/free_text.h"

#include "text/grammar/token_index.h"

/* Gives the number of bytes in all the markers. */
static size_t check_markers(kl_compiler *compiler, const kl_free_text *text) {
    size_t bytes = 0;
    for (size_t i = 0; i < text->marker_count; i++) {
        if (!text->markers[i].text.length)
            kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "a marker is empty");
        bytes += text->markers[i].text.length;
    }
    if (bytes > KL_MAX_MARKER_BYTES) {
        kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "the markers have more than %d bytes",
                  KL_MAX_MARKER_BYTES);
    }
    for (size_t i = 0; i < text->marker_count && kl_spend(compiler, bytes); i++) {
        for (size_t j = 0; j < text->marker_count; j++) {
            const kl_span outer = text->markers[i].text, inner = text->markers[j].text;
            if (i == j || !memmem(outer.data, outer.length, inner.data, inner.length)) continue;
            kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "the marker \"%.*s\" holds \"%.*s\"",
                      KL_QUOTE(outer), KL_QUOTE(inner));
        }
    }
    return bytes;
}

/* Gives the number of states. */
static uint16_t add_markers(kl_marker_state *states, const kl_free_text *text) {
    uint16_t count = 1;
    for (const kl_marker *marker = text->markers; marker < text->markers + text->marker_count;
         marker++) {
        uint16_t state = 0;
        for (size_t i = 0; i < marker->text.length; i++) {
            uint16_t *next = &states[state].next[(uint8_t)marker->text.data[i]];
            if (!*next) *next = count++;
            state = *next;
        }
        states[state].found = marker;
    }
    return count;
}

/* A byte that continues no marker goes where it would from the longest suffix that starts one. */
static void add_fallbacks(kl_marker_state *states) {
    uint16_t queue[KL_MAX_MARKER_BYTES + 1] = {0}, suffix[KL_MAX_MARKER_BYTES + 1] = {0};
    for (size_t head = 0, tail = 1; head < tail; head++) {
        const uint16_t state = queue[head];
        for (size_t byte = 0; byte < 256; byte++) {
            uint16_t *next = &states[state].next[byte];
            const uint16_t fallback = state ? states[suffix[state]].next[byte] : 0;
            if (*next) {
                suffix[*next] = fallback;
                queue[tail++] = *next;
            } else {
                *next = fallback;
            }
        }
    }
}

static void find_open(kl_compiler *compiler, kl_marker_state *states, uint16_t count) {
    for (uint16_t i = 0; i < count; i++) states[i].open = !states[i].found;
    for (bool changed = true; changed && kl_spend(compiler, (size_t)count * 64);) {
        changed = false;
        for (kl_marker_state *state = states + count; state-- > states;) {
            for (int32_t byte = 0; byte < 256 && state->open; byte++) {
                state->open = states[state->next[byte]].open || !kl_is_plain(byte);
                changed |= !state->open;
            }
        }
    }
}

void kl_free_text_prepare(kl_compiler *compiler, kl_free_text *text) {
    const size_t bytes = check_markers(compiler, text);
    kl_marker_state *states = kl_allocate(compiler, bytes + 1, sizeof *states);
    if (!states) return;
    const uint16_t count = add_markers(states, text);
    add_fallbacks(states);
    find_open(compiler, states, count);
    text->states = states;
}
