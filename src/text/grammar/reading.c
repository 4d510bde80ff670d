/* A frame's place means this in each kind of node:
 *
 *   literal     `at` bytes have been read
 *   sequence    `at` children have been read
 *   repeat      `count` items have been read
 *   shuffle     `count` has a bit for each child that has been read, and `at` is a shuffle_stage
 *   free text   `at` is the markers' state and `count` the tokens read; `partial` is set while the
 *               token being read has yet to be counted */
#include "text/grammar/reading.h"

typedef enum shuffle_stage { AT_START, AFTER_CHILD, AFTER_SEPARATOR } shuffle_stage;

/* ---- Finding the leaves that may read next ---- */

static void proceed(kl_stacks *stacks, kl_frame frame);

/* The node on top of `below` is over. */
static void finish(kl_stacks *stacks, uint32_t below) {
    KL_FOR_EACH_FRAME (frame, stacks, (kl_set)below) {
        if (stacks->exhausted) return;
        proceed(stacks, *frame);
    }
}

static void start(kl_stacks *stacks, const kl_node *node, uint32_t below) {
    if (node->possible) proceed(stacks, (kl_frame){.node = node, .below = below});
}

/* Starts a child, after which its parent goes on from `place`. */
static void start_child(kl_stacks *stacks, kl_frame parent, uint32_t child, kl_place place) {
    parent.place = place;
    start(stacks, parent.node->children[child], kl_stacks_single(stacks, parent));
}

static void proceed_in_sequence(kl_stacks *stacks, kl_frame frame) {
    const uint32_t at = frame.place.at, count = frame.node->child_count;
    if (at == count) {
        finish(stacks, frame.below);
    } else if (at + 1 == count) {
        start(stacks, frame.node->children[at], frame.below);
    } else {
        start_child(stacks, frame, at, (kl_place){.at = at + 1});
    }
}

static void proceed_in_repeat(kl_stacks *stacks, kl_frame frame) {
    const kl_node *node = frame.node;
    const uint32_t count = frame.place.count;
    const bool counts = !count || count < node->least || node->most != KL_UNLIMITED;
    if (count >= node->least) finish(stacks, frame.below);
    if (count < node->most)
        start_child(stacks, frame, count > 0, (kl_place){.count = count + counts});
}

static void proceed_in_shuffle(kl_stacks *stacks, kl_frame frame) {
    const kl_node *node = frame.node;
    const uint32_t used = frame.place.count, repeated = node->child_count - 2;
    if (frame.place.at != AFTER_SEPARATOR && !(node->required & ~used)) finish(stacks, frame.below);
    for (uint32_t i = 0; i <= repeated; i++) {
        const uint32_t bit = i < repeated ? 1U << i : 0;
        if (used & bit || !node->children[i]->possible) continue;
        if (frame.place.at == AFTER_CHILD) {
            start_child(stacks, frame, repeated + 1, (kl_place){AFTER_SEPARATOR, used, 0});
            return;
        }
        start_child(stacks, frame, i, (kl_place){AFTER_CHILD, used | bit, 0});
    }
}

static void proceed_in_free_text(kl_stacks *stacks, kl_frame frame) {
    const kl_free_text *text = &frame.node->free_text;
    if (text->closing && frame.place.count >= text->most_tokens) {
        start(stacks, text->closing, frame.below);
        return;
    }
    kl_stacks_add(stacks, frame);
    if (text->may_end) finish(stacks, frame.below);
}

static void proceed_in_node(kl_stacks *stacks, kl_frame frame) {
    const kl_node *node = frame.node;
    switch (node->kind) {
    case KL_NODE_LITERAL:
        if (frame.place.at < node->literal.length) kl_stacks_add(stacks, frame);
        if (frame.place.at == node->literal.length) finish(stacks, frame.below);
        break;
    case KL_NODE_TEXT:
        if (kl_text_rule_may_go_on(&node->text, frame.place)) kl_stacks_add(stacks, frame);
        if (kl_text_rule_may_end(&node->text, frame.place)) finish(stacks, frame.below);
        break;
    case KL_NODE_CHOICE:
        for (uint32_t i = 0; i < node->child_count && !stacks->exhausted; i++)
            start(stacks, node->children[i], frame.below);
        break;
    case KL_NODE_TOKEN: kl_stacks_add(stacks, frame); break;
    case KL_NODE_FREE_TEXT: proceed_in_free_text(stacks, frame); break;
    case KL_NODE_SEQUENCE: proceed_in_sequence(stacks, frame); break;
    case KL_NODE_REPEAT: proceed_in_repeat(stacks, frame); break;
    case KL_NODE_SHUFFLE: proceed_in_shuffle(stacks, frame); break;
    }
}

/* Adds the stacks that this one becomes without reading anything. */
static void proceed(kl_stacks *stacks, kl_frame frame) {
    if (!frame.node) {
        kl_stacks_add(stacks, frame);
    } else if (kl_stacks_enter(stacks)) {
        proceed_in_node(stacks, frame);
        kl_stacks_leave(stacks);
    }
}

kl_set kl_start_reading(kl_stacks *stacks, const kl_node *root) {
    start(stacks, root, KL_TEXT_OVER);
    return kl_stacks_close(stacks);
}

/* ---- Reading ---- */

static bool has_kind(const kl_frame *frame, kl_node_kind kind) {
    return frame->node && frame->node->kind == kind;
}

/* `found` is the marker that has just been completed, or NULL. */
static void go_on_freely(kl_stacks *stacks, kl_frame frame, const kl_marker *found) {
    frame.place.partial = frame.node->free_text.closing != NULL;
    if (!found) proceed(stacks, frame);
    if (found && found->then) start(stacks, found->then, frame.below);
}

static void read_byte_in(kl_stacks *stacks, kl_frame frame, uint8_t byte) {
    const kl_node *node = frame.node;
    if (node->kind == KL_NODE_LITERAL) {
        if ((uint8_t)node->literal.data[frame.place.at++] == byte) proceed(stacks, frame);
    } else if (node->kind == KL_NODE_TEXT) {
        if (kl_text_rule_read(&node->text, &frame.place, byte)) proceed(stacks, frame);
    } else if (node->kind == KL_NODE_FREE_TEXT) {
        const kl_marker_state *states = node->free_text.states;
        frame.place.at = states[frame.place.at].next[byte];
        go_on_freely(stacks, frame, states[frame.place.at].found);
    }
}

kl_set kl_read_new_byte(kl_stacks *stacks, kl_set set, uint8_t byte) {
    /* A frame that refuses the byte costs about a quarter of a step. */
    stacks->steps_left -= (int32_t)(kl_set_end(stacks, set) - kl_set_begin(stacks, set)) / 4;
    stacks->exhausted |= stacks->steps_left < 0;
    KL_FOR_EACH_FRAME (frame, stacks, set) {
        if (frame->node) read_byte_in(stacks, *frame, byte);
    }
    const kl_set next = kl_stacks_close(stacks);
    if (!stacks->exhausted)
        stacks->remembered[set % KL_REMEMBERED_SETS][byte] = (uint32_t)set << 16 | next;
    return next;
}

static const kl_marker *marker_spelled_by(const kl_free_text *text, int32_t token) {
    for (size_t i = 0; i < text->marker_count; i++) {
        if (text->markers[i].token == token) return &text->markers[i];
    }
    return NULL;
}

static kl_set count_token(kl_stacks *stacks, kl_set set) {
    KL_FOR_EACH_FRAME (frame, stacks, set) {
        if (has_kind(frame, KL_NODE_FREE_TEXT) && frame->place.partial) {
            const kl_place place = {frame->place.at, frame->place.count + 1, 0};
            proceed(stacks, (kl_frame){frame->node, place, frame->below});
        } else {
            kl_stacks_add(stacks, *frame);
        }
    }
    return kl_stacks_close(stacks);
}

kl_set kl_read_whole_token(kl_stacks *stacks, kl_set set, kl_read_token token) {
    kl_set after_text = token.text.length ? set : KL_NO_STACKS;
    for (size_t i = 0; i < token.text.length && after_text; i++)
        after_text = kl_read_byte(stacks, after_text, (uint8_t)token.text.data[i]);
    kl_stacks_add_set(stacks, after_text);
    KL_FOR_EACH_FRAME (frame, stacks, set) {
        if (has_kind(frame, KL_NODE_TOKEN) && frame->node->token == token.id)
            finish(stacks, frame->below);
        if (has_kind(frame, KL_NODE_FREE_TEXT) && !token.text.length && !token.ends)
            go_on_freely(stacks, *frame, marker_spelled_by(&frame->node->free_text, token.id));
    }
    return count_token(stacks, kl_stacks_close(stacks));
}

/* ---- Short cuts for masks ---- */

kl_set kl_usual_set(kl_stacks *stacks, kl_set set, size_t reach) {
    KL_FOR_EACH_FRAME (frame, stacks, set) {
        kl_frame usual = *frame;
        if (has_kind(frame, KL_NODE_TEXT))
            usual.place = kl_text_rule_usual_place(&frame->node->text, frame->place, reach);
        if (has_kind(frame, KL_NODE_FREE_TEXT)) usual.place.count = 0;
        kl_stacks_add(stacks, usual);
    }
    return kl_stacks_close(stacks);
}

uint32_t kl_plain_room(const kl_frame *frame) {
    if (has_kind(frame, KL_NODE_TEXT))
        return kl_text_rule_plain_room(&frame->node->text, frame->place);
    const bool open =
        has_kind(frame, KL_NODE_FREE_TEXT) && frame->node->free_text.states[frame->place.at].open;
    return open ? KL_UNLIMITED : 0;
}
