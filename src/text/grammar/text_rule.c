#include "text/grammar/text_rule.h"

#include "text/grammar/token_index.h"

/* ---- Tables ---- */

/* One more than the least of `after` among the state's targets. */
static uint32_t shortest_through(const kl_dfa_state *state, const uint32_t *after) {
    uint32_t best = KL_UNLIMITED;
    for (int32_t i = 0; i < state->edge_count; i++)
        best = KL_MIN(best, after[state->edges[i].target]);
    return best == KL_UNLIMITED ? best : best + 1;
}

/* States are numbered from the start outwards, so a few backward passes settle either table. */
static void find_shortest(kl_compiler *compiler, const kl_text_rule *rule, uint32_t *table,
                          size_t pass_steps) {
    const kl_dfa *dfa = rule->dfa;
    uint32_t *row = table + (size_t)rule->least * (size_t)dfa->count;
    for (int32_t i = 0; i < dfa->count; i++) row[i] = dfa->states[i].accepts ? 0 : KL_UNLIMITED;
    for (bool changed = true; changed && kl_spend(compiler, pass_steps);) {
        changed = false;
        for (int32_t i = dfa->count - 1; i >= 0; i--) {
            const uint32_t through = shortest_through(&dfa->states[i], row);
            changed |= through < row[i];
            row[i] = KL_MIN(row[i], through);
        }
    }
    for (; row > table && kl_spend(compiler, pass_steps); row -= dfa->count) {
        for (int32_t i = 0; i < dfa->count; i++)
            row[i - dfa->count] = shortest_through(&dfa->states[i], row);
    }
}

static bool stays_open(const kl_dfa_state *state, const bool *open) {
    int32_t next = 0;
    for (const kl_edge *edge = state->edges; edge < state->edges + state->edge_count; edge++) {
        if (!open[edge->target]) continue;
        if (kl_next_plain(next) < edge->first) return false;
        next = edge->last + 1;
    }
    return next > KL_LAST_CHARACTER;
}

static void find_open(kl_compiler *compiler, const kl_text_rule *rule, bool *open,
                      size_t pass_steps) {
    const kl_dfa *dfa = rule->dfa;
    const uint32_t *shortest = rule->shortest + (size_t)rule->least * (size_t)dfa->count;
    for (int32_t i = 0; i < dfa->count; i++)
        open[i] = rule->most == KL_UNLIMITED ? shortest[i] != KL_UNLIMITED : shortest[i] == 0;
    for (bool changed = true; changed && kl_spend(compiler, pass_steps);) {
        changed = false;
        for (int32_t i = dfa->count - 1; i >= 0; i--) {
            if (!open[i] || stays_open(&dfa->states[i], open)) continue;
            open[i] = false;
            changed = true;
        }
    }
}

void kl_text_rule_prepare(kl_compiler *compiler, kl_text_rule *rule) {
    const size_t states = (size_t)rule->dfa->count;
    size_t edges = 0;
    for (size_t i = 0; i < states; i++) edges += (size_t)rule->dfa->states[i].edge_count;
    uint32_t *shortest =
        kl_allocate(compiler, ((size_t)rule->least + 1) * states, sizeof *shortest);
    bool *open = kl_allocate(compiler, states, sizeof *open);
    if (!shortest || !open) return;
    rule->shortest = shortest;
    rule->open = open;
    find_shortest(compiler, rule, shortest, states + edges / 4);
    find_open(compiler, rule, open, states + edges / 4);
}

/* Whether the text can be finished from `state` after `count` characters. */
static bool is_alive(const kl_text_rule *rule, int32_t state, uint32_t count) {
    const size_t row = KL_MIN(count, rule->least);
    const uint32_t left = rule->shortest[row * (size_t)rule->dfa->count + (size_t)state];
    return left != KL_UNLIMITED && (uint64_t)count + left <= rule->most;
}

bool kl_text_rule_is_possible(const kl_text_rule *rule) {
    return is_alive(rule, 0, 0);
}

/* ---- Characters ---- */

/* What kl_place's `partial` holds, beside the bits read so far and the bytes left to read. */
typedef enum phase {
    OUTSIDE, /* before the opening quote, or between the characters of raw text */
    INSIDE,  /* between the characters of a JSON string */
    CLOSED,
    TWO_BYTES,
    THREE_BYTES,
    FOUR_BYTES,
    DECIDED, /* any bytes that finish the character will do, and it has been counted */
    ESCAPE,
    HEXADECIMAL,
    LOW_SURROGATE
} phase;

typedef struct partial {
    phase phase;
    uint32_t left;
    int32_t bits;
} partial;

static uint32_t pack(partial value) {
    return (uint32_t)value.bits << 8 | value.left << 4 | value.phase;
}

static partial unpack(uint32_t packed) {
    return (partial){packed & 15, packed >> 4 & 15, (int32_t)(packed >> 8)};
}

static phase between(const kl_text_rule *rule) {
    return rule->spelling == KL_SPELL_RAW ? OUTSIDE : INSIDE;
}

/* The first edge by which one of these characters keeps the text alive, or NULL. */
static const kl_edge *live_edge(const kl_text_rule *rule, const kl_place *place, int32_t first,
                                int32_t last) {
    const kl_dfa_state *state = &rule->dfa->states[place->at];
    const kl_edge *end = state->edges + state->edge_count;
    if (first > last) return NULL;
    for (const kl_edge *edge = kl_edge_from(state, first); edge < end && edge->first <= last;
         edge++)
        if (is_alive(rule, edge->target, place->count + 1)) return edge;
    return NULL;
}

static void follow(const kl_text_rule *rule, kl_place *place, const kl_edge *edge) {
    place->at = (uint32_t)edge->target;
    place->count += place->count < rule->least || rule->most != KL_UNLIMITED;
    place->partial = between(rule);
}

static bool take_character(const kl_text_rule *rule, kl_place *place, int32_t character) {
    const kl_edge *edge = live_edge(rule, place, character, character);
    if (edge) follow(rule, place, edge);
    return edge;
}

/* `now` includes the byte just read. */
static bool take_utf8(const kl_text_rule *rule, kl_place *place, partial now) {
    static const int32_t LEAST[] = {0x80, 0x800, 0x10000};
    const int32_t first = now.bits << 6 * now.left, last = first + (1 << 6 * now.left) - 1;
    const int32_t least = LEAST[now.phase - TWO_BYTES];
    const kl_edge *edge = live_edge(rule, place, KL_MAX(first, least), last);
    if (!edge) return false;
    if (first >= KL_MAX(edge->first, least) && last <= edge->last) {
        follow(rule, place, edge);
        now = (partial){now.left ? DECIDED : between(rule), now.left, 0};
    }
    place->partial = pack(now);
    return true;
}

static bool start_character(const kl_text_rule *rule, kl_place *place, uint8_t byte) {
    if (byte < 0x80) return take_character(rule, place, byte);
    if (byte < 0xC2 || byte > 0xF4) return false;
    const uint32_t left = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
    return take_utf8(rule, place, (partial){TWO_BYTES + left - 1, left, byte & 0x3F >> left});
}

static bool continue_character(const kl_text_rule *rule, kl_place *place, partial now,
                               uint8_t byte) {
    if (byte >> 6 != 2) return false;
    now.left--;
    if (now.phase != DECIDED) {
        now.bits = now.bits << 6 | (byte & 0x3F);
        return take_utf8(rule, place, now);
    }
    place->partial = now.left ? pack(now) : between(rule);
    return true;
}

/* ---- JSON's escapes ---- */

static int32_t astral(int32_t high, int32_t low) {
    return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

/* Whether \u and one of these 16-bit units can start the next character. */
static bool has_unit(const kl_text_rule *rule, const kl_place *place, int32_t first, int32_t last) {
    const int32_t first_high = KL_MAX(first, KL_FIRST_SURROGATE), last_high = KL_MIN(last, 0xDBFF);
    if (first_high <= last_high &&
        live_edge(rule, place, astral(first_high, 0), astral(last_high, 0x3FF)))
        return true;
    if (rule->spelling == KL_SPELL_JSON) return live_edge(rule, place, first, last);
    return live_edge(rule, place, first, KL_MIN(last, 0x1F)) ||
           live_edge(rule, place, KL_MAX(first, 0x7F), last);
}

static bool start_escape(const kl_text_rule *rule, kl_place *place) {
    place->partial = ESCAPE;
    return has_unit(rule, place, 0, 0xFFFF) || live_edge(rule, place, '"', '"') ||
           live_edge(rule, place, '\\', '\\');
}

static bool read_escape(const kl_text_rule *rule, kl_place *place, uint8_t byte) {
    static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    if (byte == 'u') {
        place->partial = pack((partial){HEXADECIMAL, 4, 0});
        return has_unit(rule, place, 0, 0xFFFF);
    }
    const char *letter = memchr(LETTERS, byte, sizeof LETTERS - 1);
    if (!letter || (byte == '/' && rule->spelling != KL_SPELL_JSON)) return false;
    return take_character(rule, place, MEANINGS[letter - LETTERS]);
}

static int32_t digit_value(uint8_t byte) {
    const int32_t lower = byte | 0x20;
    if (byte >= '0' && byte <= '9') return byte - '0';
    return lower >= 'a' && lower <= 'f' ? lower - 'a' + 10 : -1;
}

static bool read_hexadecimal(const kl_text_rule *rule, kl_place *place, partial now, uint8_t byte) {
    if (digit_value(byte) < 0) return false;
    now = (partial){HEXADECIMAL, now.left - 1, now.bits << 4 | digit_value(byte)};
    const int32_t first = now.bits << 4 * now.left;
    if (!has_unit(rule, place, first, first + (1 << 4 * now.left) - 1)) return false;
    if (!now.left) {
        if (first >> 10 != KL_FIRST_SURROGATE >> 10) return take_character(rule, place, first);
        now = (partial){LOW_SURROGATE, sizeof "\\udc00" - 1, first & 0x3FF};
    }
    place->partial = pack(now);
    return true;
}

/* The second half of a pair is \ud, a digit from c to f that gives two bits, and two digits. */
static bool read_low_surrogate(const kl_text_rule *rule, kl_place *place, partial now,
                               uint8_t byte) {
    const int32_t digit = digit_value(byte);
    if (--now.left >= 3) {
        place->partial = pack(now);
        return now.left == 5 ? byte == '\\' : now.left == 4 ? byte == 'u' : digit == 0xD;
    }
    if (digit < (now.left == 2 ? 0xC : 0)) return false;
    now.bits = now.left == 2 ? now.bits << 2 | (digit & 3) : now.bits << 4 | digit;
    const int32_t first = 0x10000 + (now.bits << 4 * now.left);
    if (!now.left) return take_character(rule, place, first);
    place->partial = pack(now);
    return live_edge(rule, place, first, first + (1 << 4 * now.left) - 1);
}

/* ---- Reading ---- */

static bool has_enough(const kl_text_rule *rule, const kl_place *place) {
    return rule->dfa->states[place->at].accepts && place->count >= rule->least;
}

static bool read_inside_quotes(const kl_text_rule *rule, kl_place *place, uint8_t byte) {
    if (byte == '\\') return start_escape(rule, place);
    if (byte != '"') return byte >= ' ' && start_character(rule, place, byte);
    place->partial = CLOSED;
    return has_enough(rule, place);
}

bool kl_text_rule_read(const kl_text_rule *rule, kl_place *place, uint8_t byte) {
    const partial now = unpack(place->partial);
    switch (now.phase) {
    case OUTSIDE:
        if (rule->spelling == KL_SPELL_RAW) return start_character(rule, place, byte);
        place->partial = INSIDE;
        return byte == '"';
    case INSIDE: return read_inside_quotes(rule, place, byte);
    case ESCAPE: return read_escape(rule, place, byte);
    case HEXADECIMAL: return read_hexadecimal(rule, place, now, byte);
    case LOW_SURROGATE: return read_low_surrogate(rule, place, now, byte);
    case CLOSED: return false;
    default: return continue_character(rule, place, now, byte);
    }
}

bool kl_text_rule_may_end(const kl_text_rule *rule, kl_place place) {
    if (rule->spelling != KL_SPELL_RAW) return place.partial == CLOSED;
    return place.partial == OUTSIDE && has_enough(rule, &place);
}

bool kl_text_rule_may_go_on(const kl_text_rule *rule, kl_place place) {
    if (rule->spelling != KL_SPELL_RAW) return place.partial != CLOSED;
    return place.partial != OUTSIDE || live_edge(rule, &place, 0, KL_LAST_CHARACTER);
}

uint32_t kl_text_rule_plain_room(const kl_text_rule *rule, kl_place place) {
    if (place.partial != between(rule) || !rule->open[place.at]) return 0;
    const uint32_t room = rule->most - place.count;
    /* Raw text has no closing quote, so a longer plain text might run on into the next node. */
    return rule->spelling != KL_SPELL_RAW || room >= KL_LONGEST_PLAIN ? room : 0;
}

kl_place kl_text_rule_usual_place(const kl_text_rule *rule, kl_place place, size_t reach) {
    /* No shortest ending has more characters than the automaton has states. */
    if (place.count > rule->least && rule->most - place.count > reach + (size_t)rule->dfa->count)
        place.count = rule->least;
    return place;
}
