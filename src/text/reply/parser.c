/* Splits a reply into thought, answer and calls as it arrives. Text stays in `pending` until more
 * text could no longer change what it is, so the pieces do not depend on where it was cut. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/sizes.h"
#include "text/reply/parameter.h"
#include "json/json.h"

typedef enum place {
    AT_START,
    IN_THOUGHT,
    IN_DRAFT, /* a call within the thought, which counts only if nothing follows it */
    IN_ANSWER,
    IN_JSON,
    BETWEEN_PARAMETERS,
    IN_PARAMETER,
    AFTER_HELD_VALUE,
    AT_CALL_END,
    AFTER_CALL,
    AFTER_LAST_MARKER
} place;

struct keel_reply_parser {
    const keel_reply_format *format;
    keel_reply_listener *listen;
    void *argument;
    kl_buffer pending;
    size_t taken; /* of `pending` */
    place place;
    bool finished, cut, failed;
    int framing;     /* line breaks that may still be skipped here */
    bool has_answer; /* some text has been given as content */

    const kl_tool *tool;
    size_t depth;       /* of brackets, or the parameters so far */
    kl_tracker tracker; /* in the tool's schema */
    size_t tracked;     /* bytes of a held call that it has passed */
    kl_json_quotes quotes;
    bool framed_value, at_value_start;
    kl_parameter parameter; /* the one being read */
    size_t searched;        /* bytes of a held value that do not start its end */
    size_t held;            /* and those up to the end of its closing tag, once that has come */
    bool lacks_call_end;    /* some call's closing markers are missing */

    bool in_thought;          /* its calls began there, so the thought's end may follow them */
    keel_reply_parser *trial; /* reads a draft, to see whether it holds */
    size_t tried;             /* bytes of the draft that it has had */
    int drafts, draft_calls;
    bool disproved, draft_open;
    kl_buffer draft_arguments;
};

/* ---- Pending text ---- */

static const char *rest(const keel_reply_parser *self) {
    return self->pending.data + self->taken;
}

static size_t left(const keel_reply_parser *self) {
    return self->pending.length - self->taken;
}

static void give(keel_reply_parser *self, keel_reply_piece_kind kind, const char *text,
                 size_t length) {
    if (length || kind == KEEL_PIECE_CALL_END)
        self->listen(self->argument, &(keel_reply_piece){kind, text, length});
}

static void give_arguments(keel_reply_parser *self, const char *text) {
    give(self, KEEL_PIECE_ARGUMENTS, text, strlen(text));
}

static void pass_on(keel_reply_parser *self, keel_reply_piece_kind kind, size_t length) {
    give(self, kind, rest(self), length);
    self->taken += length;
}

static kl_match match_at(const keel_reply_parser *self, size_t offset, const char *pattern) {
    return kl_match_pattern(pattern, rest(self) + offset, left(self) - offset);
}

/* Whether to wait for more text. */
static bool is_open(const keel_reply_parser *self, kl_match match) {
    return match.outcome == KL_MAY_MATCH && !self->finished;
}

static bool move_to(keel_reply_parser *self, place next, size_t skipped) {
    self->taken += skipped;
    self->place = next;
    return true;
}

static void skip_framing(keel_reply_parser *self) {
    for (; self->framing && left(self); self->taken++, self->framing--) {
        if (*rest(self) == '\n') continue;
        self->framing = 0;
        return;
    }
}

/* The line breaks at `offset` that would belong to a marker after them. */
static size_t framing_at(const keel_reply_parser *self, size_t offset) {
    size_t count = 0;
    while (count < KL_MOST_FRAMING && offset + count < left(self) &&
           rest(self)[offset + count] == '\n')
        count++;
    return count;
}

/* ---- Calls ---- */

/* A header that names no tool which may be called is text. */
static kl_match match_header(keel_reply_parser *self, size_t offset) {
    const keel_reply_format *format = self->format;
    kl_match best = {.outcome = KL_MISMATCH};
    for (const char *const *header = kl_call_syntax_of(format->tool_format)->headers;
         format->tool_count && *header; header++) {
        const kl_match match = match_at(self, offset, *header);
        if (match.outcome == KL_MAY_MATCH) best = match;
        for (size_t i = 0; match.outcome == KL_MATCH && i < format->tool_count; i++) {
            self->tool = &format->tools[i];
            if (strlen(self->tool->name) == match.name_length &&
                memcmp(self->tool->name, rest(self) + offset + match.name_start,
                       match.name_length) == 0) {
                return match;
            }
        }
    }
    return best;
}

static bool start_tracking(keel_reply_parser *self) {
    self->failed |=
        !kl_tracker_start(&self->tracker, self->format->grammar, self->tool->schema_name);
    return !self->failed;
}

/* Llama's calls are plain JSON, which an answer in a format may spell too, with any arguments. So
 * there a call is held until it has shown that it follows its schema. */
static kl_match confirm_header(keel_reply_parser *self, kl_match header, size_t offset) {
    if (header.outcome != KL_MATCH || self->format->tool_format != KEEL_TOOLS_LLAMA ||
        !self->format->answer_constrained || self->format->calls_required)
        return header;
    if (!self->tracked && !start_tracking(self)) return header;
    self->tracked = KL_MAX(self->tracked, offset + header.length - strlen("{"));
    bool follows = true;
    while (follows && self->tracked < left(self) && !kl_tracker_is_complete(&self->tracker))
        follows = kl_tracker_read(&self->tracker, (kl_span){rest(self) + self->tracked++, 1});
    const bool has_more = self->tracked < left(self);
    if (follows && !has_more && !self->finished) return (kl_match){.outcome = KL_MAY_MATCH};
    if (!follows || (has_more && rest(self)[self->tracked] != '}')) header.outcome = KL_MISMATCH;
    self->tracked = 0;
    return header;
}

static bool begin_call(keel_reply_parser *self, size_t skipped) {
    give(self, KEEL_PIECE_CALL, self->tool->name, strlen(self->tool->name));
    give_arguments(self, "{");
    const bool xml = self->format->tool_format == KEEL_TOOLS_XML;
    self->depth = xml ? 0 : 1;
    if (xml && !start_tracking(self)) return false;
    return move_to(self, xml ? BETWEEN_PARAMETERS : IN_JSON, skipped);
}

static bool end_arguments(keel_reply_parser *self, size_t skipped) {
    give(self, KEEL_PIECE_CALL_END, "", 0);
    return move_to(self, AT_CALL_END, skipped);
}

static bool read_json(keel_reply_parser *self) {
    size_t length = 0;
    for (; self->depth && length < left(self); length++) {
        const char byte = rest(self)[length];
        if (kl_is_quoted(&self->quotes, byte)) continue;
        self->depth += byte == '{' || byte == '[';
        self->depth -= byte == '}' || byte == ']';
    }
    pass_on(self, KEEL_PIECE_ARGUMENTS, length);
    return !self->depth && end_arguments(self, 0);
}

static void give_escaped(keel_reply_parser *self, const char *text, size_t length) {
    static const char SPECIAL[] = "\"\\\n\t\r", LETTERS[] = "\"\\ntr";
    size_t plain = 0;
    for (size_t i = 0; i < length; i++) {
        const char *special = text[i] ? strchr(SPECIAL, text[i]) : NULL;
        if (!special && (unsigned char)text[i] >= ' ') continue;
        char escape[8];
        snprintf(escape, sizeof escape, special ? "\\%c" : "\\u%04x",
                 special ? LETTERS[special - SPECIAL] : text[i]);
        give(self, KEEL_PIECE_ARGUMENTS, text + plain, i - plain);
        give_arguments(self, escape);
        plain = i + 1;
    }
    give(self, KEEL_PIECE_ARGUMENTS, text + plain, length - plain);
}

/* Markup that was cut off says nothing, and is left out. */
static bool drop_cut_markup(keel_reply_parser *self) {
    self->taken = self->pending.length;
    return false;
}

static bool read_between_parameters(keel_reply_parser *self) {
    const kl_match next = match_at(self, 0, "~" KL_PARAMETER_OPEN "@>"),
                   end = match_at(self, 0, KL_PARAMETERS_END);
    if (next.outcome == KL_MATCH && (next.length < left(self) || self->finished)) {
        const char *name = rest(self) + next.name_start;
        give_arguments(self, self->depth++ ? ", \"" : "\"");
        give_escaped(self, name, next.name_length);
        self->parameter =
            kl_parameter_begin(&self->tracker, self->tool, (kl_span){name, next.name_length});
        give_arguments(self, self->parameter.may_be_json ? "\": " : "\": \"");
        self->at_value_start = true;
        self->framed_value = next.length < left(self) && rest(self)[next.length] == '\n';
        self->searched = 0;
        return move_to(self, IN_PARAMETER, next.length + self->framed_value);
    }
    if (next.outcome != KL_MISMATCH || end.outcome == KL_MAY_MATCH)
        return self->finished && drop_cut_markup(self);
    give_arguments(self, "}");
    return end_arguments(self, end.length);
}

static bool read_after_held_value(keel_reply_parser *self) {
    const kl_span value = {rest(self), self->searched},
                  following = {rest(self) + self->held, left(self) - self->held};
    if (!kl_parameter_is_decided(&self->parameter, following) && !self->finished) return false;
    const kl_span json = kl_parameter_as_json(&self->parameter, value);
    if (json.data) {
        give(self, KEEL_PIECE_ARGUMENTS, json.data, json.length);
    } else {
        give_arguments(self, "\"");
        give_escaped(self, value.data, value.length);
        give_arguments(self, "\"");
    }
    return move_to(self, BETWEEN_PARAMETERS, self->held);
}

/* Only the one line break on each side is markup, so a value may hold the closing tag in a line.
 * Around an empty value the two may be one. */
static kl_match match_value_end(const keel_reply_parser *self, size_t offset) {
    if (!self->framed_value) return match_at(self, offset, KL_PARAMETER_CLOSE);
    const bool shares_break = self->at_value_start && !offset && *rest(self) != '\n';
    return match_at(self, offset, shares_break ? KL_PARAMETER_CLOSE "\n" : KL_VALUE_END);
}

static bool read_parameter(keel_reply_parser *self) {
    size_t length = self->searched;
    kl_match end = {.outcome = KL_MISMATCH};
    while (length < left(self) && (end = match_value_end(self, length)).outcome == KL_MISMATCH)
        length++;
    const bool closed = end.outcome == KL_MATCH;
    self->at_value_start &= !length;
    if (!self->parameter.may_be_json) {
        kl_parameter_pass(&self->parameter, (kl_span){rest(self), length}, closed);
        give_escaped(self, rest(self), length);
        if (closed) give_arguments(self, "\"");
    } else if (closed) {
        kl_parameter_end(&self->parameter, (kl_span){rest(self), length});
        self->failed |= self->parameter.failed;
        self->searched = length;
        self->held = length + end.length;
        return move_to(self, AFTER_HELD_VALUE, 0);
    } else if (self->finished) {
        give(self, KEEL_PIECE_ARGUMENTS, rest(self), length);
    } else {
        self->searched = length;
        return false;
    }
    self->taken += length;
    if (closed) return move_to(self, BETWEEN_PARAMETERS, end.length);
    return self->finished && drop_cut_markup(self);
}

static bool read_call_end(keel_reply_parser *self) {
    const kl_match end = match_at(self, 0, kl_call_syntax_of(self->format->tool_format)->ending);
    self->lacks_call_end |= end.outcome != KL_MATCH && !is_open(self, end);
    if (end.outcome == KL_MAY_MATCH) return self->finished && drop_cut_markup(self);
    return move_to(self, AFTER_CALL, end.length);
}

static bool read_after_call(keel_reply_parser *self) {
    const bool llama = self->format->tool_format == KEEL_TOOLS_LLAMA;
    while (left(self) && (kl_is_white_space(*rest(self)) || (llama && *rest(self) == ';')))
        self->taken++;
    const kl_match end = self->in_thought ? match_at(self, 0, KL_THINK_CLOSE) : (kl_match){0};
    if (!left(self) || is_open(self, end)) return false;
    if (end.outcome == KL_MATCH) return move_to(self, AFTER_LAST_MARKER, end.length);
    self->has_answer = false;
    return move_to(self, IN_ANSWER, 0);
}

static bool read_after_last_marker(keel_reply_parser *self) {
    while (left(self) && kl_is_white_space(*rest(self))) self->taken++;
    pass_on(self, KEEL_PIECE_CONTENT, left(self));
    return false;
}

/* ---- The answer ---- */

/* Whether the text from `offset` on, which may be the start of a header, can be nothing else. */
static bool must_be_markup(const keel_reply_parser *self, size_t offset) {
    return self->format->calls_required || match_at(self, offset, KL_CALL_OPEN).outcome == KL_MATCH;
}

static bool read_answer(keel_reply_parser *self) {
    skip_framing(self);
    for (size_t length = 0; length < left(self); length++) {
        if (self->format->answer_constrained && (self->has_answer || length)) break;
        const size_t framing = framing_at(self, length);
        const kl_match header =
            confirm_header(self, match_header(self, length + framing), length + framing);
        const bool was_cut =
            header.outcome == KL_MAY_MATCH && self->cut && must_be_markup(self, length + framing);
        if (header.outcome != KL_MATCH && !is_open(self, header) && !was_cut) continue;
        self->has_answer |= length > 0;
        pass_on(self, KEEL_PIECE_CONTENT, length);
        if (was_cut) return drop_cut_markup(self);
        return header.outcome == KL_MATCH && begin_call(self, framing + header.length);
    }
    self->has_answer |= left(self) > 0;
    pass_on(self, KEEL_PIECE_CONTENT, left(self));
    return false;
}

/* ---- The thought ---- */

static bool read_start(keel_reply_parser *self) {
    const kl_match open = match_at(self, 0, "~" KL_THINK_OPEN);
    if (is_open(self, open)) return false;
    if (open.outcome == KL_MAY_MATCH && self->cut && self->format->calls_required)
        return drop_cut_markup(self);
    self->framing = open.outcome == KL_MATCH;
    return move_to(self, open.outcome == KL_MATCH ? IN_THOUGHT : IN_ANSWER, open.length);
}

/* The thought ends at its first closing marker, which a budget may force within a draft. */
static void add_draft_arguments(keel_reply_parser *self, const keel_reply_piece *piece) {
    kl_buffer *arguments = &self->draft_arguments;
    const size_t marker = strlen(KL_THINK_CLOSE);
    size_t end = KL_MAX(arguments->length + 1, marker);
    self->failed |= !kl_buffer_append(arguments, piece->text, piece->length);
    for (; end <= arguments->length; end++)
        self->disproved |= memcmp(arguments->data + end - marker, KL_THINK_CLOSE, marker) == 0;
}

/* No grammar holds within a thought, so a draft cannot keep the promise of a strict tool. */
static void listen_to_trial(void *argument, const keel_reply_piece *piece) {
    keel_reply_parser *self = argument;
    kl_buffer *arguments = &self->draft_arguments;
    if (piece->kind == KEEL_PIECE_CALL) {
        arguments->length = 0;
        self->draft_open = true;
        self->disproved |=
            self->trial->tool->strict || (self->format->single_call && self->draft_calls++);
    } else if (piece->kind == KEEL_PIECE_ARGUMENTS) {
        add_draft_arguments(self, piece);
    } else if (piece->kind == KEEL_PIECE_CALL_END) {
        json_error_t cause;
        json_t *value = kl_json_parse(arguments->data, arguments->length,
                                      JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &cause);
        self->failed |= !value && kl_json_lacked_memory(&cause);
        self->draft_open = false;
        self->disproved |= !value;
        json_decref(value);
    } else {
        self->disproved = true;
    }
}

static bool begin_draft(keel_reply_parser *self) {
    keel_reply_parser_destroy(self->trial);
    if (keel_reply_parser_create(self->format, listen_to_trial, self, &self->trial, NULL)) {
        self->failed = true;
        return false;
    }
    self->trial->place = IN_ANSWER;
    self->trial->in_thought = true;
    self->tried = 0;
    self->drafts++;
    self->draft_calls = 0;
    self->disproved = false;
    return move_to(self, IN_DRAFT, 0);
}

static bool read_thought(keel_reply_parser *self) {
    skip_framing(self);
    for (size_t length = 0; length < left(self); length++) {
        const size_t framing = framing_at(self, length);
        const kl_match end = match_at(self, length + KL_MIN(framing, 1), KL_THINK_CLOSE);
        const kl_match header =
            self->drafts < KL_MOST_DRAFTS ? match_header(self, length + framing) : (kl_match){0};
        const bool waits = is_open(self, end) || is_open(self, header);
        if (!waits && end.outcome != KL_MATCH && header.outcome != KL_MATCH) continue;
        pass_on(self, KEEL_PIECE_REASONING, length);
        if (end.outcome != KL_MATCH) return !waits && begin_draft(self);
        self->framing = KL_MOST_FRAMING;
        return move_to(self, IN_ANSWER, framing + end.length);
    }
    pass_on(self, KEEL_PIECE_REASONING, left(self));
    return false;
}

static bool read_draft(keel_reply_parser *self) {
    self->failed |= keel_reply_parser_push(self->trial, rest(self) + self->tried,
                                           left(self) - self->tried, NULL) != KEEL_OK;
    self->tried = left(self);
    if (self->finished) {
        self->failed |= keel_reply_parser_finish(self->trial, false, NULL) != KEEL_OK;
        self->disproved |= self->cut || self->draft_open;
    }
    if (self->disproved || self->trial->lacks_call_end) {
        pass_on(self, KEEL_PIECE_REASONING, framing_at(self, 0) + 1);
        return move_to(self, IN_THOUGHT, 0);
    }
    self->in_thought = self->finished;
    return self->finished && move_to(self, IN_ANSWER, 0);
}

/* ---- The whole ---- */

static keel_status read_pending(keel_reply_parser *self, keel_error *error) {
    /* Each gives whether it has moved to a place that should look at the text too. */
    static bool (*const READERS[])(keel_reply_parser *) = {
        [AT_START] = read_start,
        [IN_THOUGHT] = read_thought,
        [IN_DRAFT] = read_draft,
        [IN_ANSWER] = read_answer,
        [IN_JSON] = read_json,
        [BETWEEN_PARAMETERS] = read_between_parameters,
        [IN_PARAMETER] = read_parameter,
        [AFTER_HELD_VALUE] = read_after_held_value,
        [AT_CALL_END] = read_call_end,
        [AFTER_CALL] = read_after_call,
        [AFTER_LAST_MARKER] = read_after_last_marker};
    for (bool moved = true; moved && !self->failed;) moved = READERS[self->place](self);
    if (self->failed) return KL_FAIL_MEMORY(error);
    if (self->taken) memmove(self->pending.data, rest(self), left(self));
    self->pending.length -= self->taken;
    self->taken = 0;
    return KEEL_OK;
}

keel_status keel_reply_parser_create(const keel_reply_format *format, keel_reply_listener *listener,
                                     void *argument, keel_reply_parser **parser,
                                     keel_error *error) {
    keel_reply_parser *self = *parser = calloc(1, sizeof *self);
    if (!self) return KL_FAIL_MEMORY(error);
    *self = (keel_reply_parser){
        .format = format, .listen = listener, .argument = argument, .place = IN_ANSWER};
    if (format->thinking != KL_THINKING_NONE)
        self->place = format->thinking == KL_THINKING_OPEN ? IN_THOUGHT : AT_START;
    return KEEL_OK;
}

void keel_reply_parser_destroy(keel_reply_parser *parser) {
    for (keel_reply_parser *trial; parser; parser = trial) {
        trial = parser->trial;
        kl_tracker_free(&parser->tracker);
        free(parser->pending.data);
        free(parser->draft_arguments.data);
        free(parser);
    }
}

keel_status keel_reply_parser_push(keel_reply_parser *parser, const char *text, size_t length,
                                   keel_error *error) {
    parser->failed |= !kl_buffer_append(&parser->pending, text, length);
    return read_pending(parser, error);
}

keel_status keel_reply_parser_finish(keel_reply_parser *parser, bool cut, keel_error *error) {
    parser->finished = true;
    parser->cut = cut;
    return keel_reply_parser_push(parser, "", 0, error);
}
