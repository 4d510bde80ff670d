#include "text/grammar/node.h"

#include "text/grammar/regex.h"
#include "text/tokenizer/parts.h"

static bool is_possible(const kl_node *node) {
    const kl_node *const *children = node->children;
    uint32_t possible = 0, missing = 0;
    for (uint32_t i = 0; i < node->child_count; i++) {
        possible += children[i]->possible;
        if (i < KL_MAX_SHUFFLED && !children[i]->possible) missing |= 1U << i;
    }
    switch (node->kind) {
    case KL_NODE_SEQUENCE: return possible == node->child_count;
    case KL_NODE_CHOICE: return possible > 0;
    case KL_NODE_REPEAT: return node->least <= node->most && (!node->least || !missing);
    case KL_NODE_SHUFFLE: return !(missing & node->required);
    case KL_NODE_TEXT: return kl_text_rule_is_possible(&node->text);
    default: return true;
    }
}

static kl_node *add_node(kl_compiler *compiler, kl_node node, const kl_node *const *children,
                         size_t count) {
    node.children = kl_keep(compiler, children, count * sizeof(kl_node *));
    node.child_count = (uint32_t)count;
    node.previous = compiler->last_node;
    kl_node *added = kl_keep(compiler, &node, sizeof node);
    if (!added) return NULL;
    added->possible = is_possible(added);
    return compiler->last_node = added;
}

kl_node *kl_literal_node(kl_compiler *compiler, kl_span text) {
    const kl_node node = {.kind = KL_NODE_LITERAL,
                          .may_be_empty = !text.length,
                          .literal = {kl_keep(compiler, text.data, text.length), text.length}};
    return add_node(compiler, node, NULL, 0);
}

kl_node *kl_token_node(kl_compiler *compiler, kl_span spelling) {
    const int32_t token =
        kl_vocabulary_find(&compiler->tokenizer->vocabulary, spelling, KL_TOKEN_ADDED);
    if (token == KL_NO_TOKEN) return kl_literal_node(compiler, spelling);
    return add_node(compiler, (kl_node){.kind = KL_NODE_TOKEN, .token = token}, NULL, 0);
}

kl_node *kl_text_node(kl_compiler *compiler, const kl_dfa *dfa, kl_spelling spelling,
                      uint32_t least, uint32_t most) {
    if (kl_failed(compiler)) return NULL;
    kl_node node = {.kind = KL_NODE_TEXT,
                    .may_be_empty = spelling == KL_SPELL_RAW && !least && dfa->states[0].accepts,
                    .text = {.dfa = dfa, .spelling = spelling, .least = least, .most = most}};
    kl_text_rule_prepare(compiler, &node.text);
    return add_node(compiler, node, NULL, 0);
}

kl_node *kl_regex_node(kl_compiler *compiler, kl_span pattern) {
    return kl_text_node(compiler, kl_regex_whole(compiler, pattern), KL_SPELL_RAW, 0, KL_UNLIMITED);
}

kl_node *kl_free_text_node(kl_compiler *compiler) {
    return add_node(compiler, (kl_node){.kind = KL_NODE_FREE_TEXT}, NULL, 0);
}

static size_t count_empty(const kl_node *const *children, size_t count) {
    size_t empty = 0;
    for (size_t i = 0; i < count; i++) empty += children[i] && children[i]->may_be_empty;
    return empty;
}

kl_node *kl_sequence_node(kl_compiler *compiler, const kl_node *const *children, size_t count) {
    const kl_node node = {.kind = KL_NODE_SEQUENCE,
                          .may_be_empty = count_empty(children, count) == count};
    return add_node(compiler, node, children, count);
}

kl_node *kl_choice_node(kl_compiler *compiler, const kl_node *const *children, size_t count) {
    const kl_node node = {.kind = KL_NODE_CHOICE, .may_be_empty = count_empty(children, count) > 0};
    return add_node(compiler, node, children, count);
}

kl_node *kl_optional_node(kl_compiler *compiler, const kl_node *child) {
    const kl_node *nothing = kl_sequence_node(compiler, NULL, 0);
    return kl_choice_node(compiler, KL_NODES(child, nothing));
}

kl_node *kl_shuffle_node(kl_compiler *compiler, const kl_node *const *children, size_t count,
                         uint32_t required) {
    const kl_node node = {.kind = KL_NODE_SHUFFLE, .may_be_empty = !required, .required = required};
    return add_node(compiler, node, children, count);
}

kl_node *kl_repeat_node(kl_compiler *compiler, const kl_node *item, const kl_node *separator,
                        uint32_t least, uint32_t most) {
    const kl_node *later = kl_sequence_node(compiler, KL_NODES(separator, item));
    const kl_node node = {
        .kind = KL_NODE_REPEAT, .may_be_empty = !least, .least = least, .most = most};
    return add_node(compiler, node, KL_NODES(item, later));
}

void kl_define_node(kl_compiler *compiler, kl_node *node, const kl_node *body) {
    const kl_node *const *children = kl_keep(compiler, &body, sizeof(kl_node *));
    if (!children) return;
    node->children = children;
    node->child_count = 1;
}

void kl_settle_nodes(kl_compiler *compiler, const kl_node *since) {
    /* Children mostly come before their parents, so a pass takes the oldest first. */
    kl_buffer waiting = {0};
    for (const kl_node *node = compiler->last_node; node != since; node = node->previous) {
        if (!node->possible) kl_append_node(compiler, &waiting, node);
    }
    kl_node **nodes = (kl_node **)waiting.data;
    for (bool changed = true; changed && !kl_failed(compiler);) {
        changed = false;
        for (size_t i = waiting.length / sizeof(kl_node *); i-- > 0;) {
            kl_spend(compiler, 1 + (nodes[i]->possible ? 0 : nodes[i]->child_count / 4));
            if (!nodes[i]->possible && is_possible(nodes[i])) changed = nodes[i]->possible = true;
        }
    }
    free(waiting.data);
}

void kl_append_node(kl_compiler *compiler, kl_buffer *list, const kl_node *node) {
    kl_append(compiler, list, &node, sizeof(kl_node *));
}
