#include "text/tokenizer/steps.h"

#include "base/error.h"
#include "text/tokenizer/nfc.h"
#include "text/tokenizer/unicode.h"
#include "text/utf8.h"

keel_status kl_steps_add(kl_steps *steps, kl_step step, keel_error *error) {
    if (steps->count == KL_MAX_STEPS) {
        kl_pattern_free(step.pattern);
        return KL_FAIL(error, KEEL_UNSUPPORTED, "more than %d steps", KL_MAX_STEPS);
    }
    steps->steps[steps->count++] = step;
    return KEEL_OK;
}

void kl_steps_free(kl_steps *steps) {
    for (size_t i = 0; i < steps->count; i++) kl_pattern_free(steps->steps[i].pattern);
}

void kl_steps_scratch_free(kl_steps_scratch *scratch) {
    for (size_t i = 0; i < KL_MAX_STEPS; i++) {
        kl_piece_writer_free(&scratch->writers[i]);
        kl_search_free(&scratch->searches[i]);
    }
}

static bool starts_with(kl_piece piece, const kl_short_text *prefix) {
    return piece.length >= prefix->length && memcmp(piece.text, prefix->data, prefix->length) == 0;
}

static void copy(kl_piece piece, kl_piece_writer *writer) {
    kl_buffer_append(&writer->text, piece.text, piece.length);
    if (piece.literal) kl_buffer_append(&writer->literal, piece.literal, piece.length);
}

static void replace(const kl_step *step, kl_piece piece, kl_piece_writer *writer) {
    const char *found;
    while ((found = memmem(piece.text, piece.length, step->from.data, step->from.length))) {
        const size_t start = (size_t)(found - piece.text);
        copy(kl_piece_slice(piece, 0, start), writer);
        kl_piece_write(writer, step->to.data, step->to.length, kl_piece_is_literal(piece, start));
        piece = kl_piece_slice(piece, start + step->from.length, piece.length);
    }
    copy(piece, writer);
}

/* The tokenizers library places a replacement at the last character that it replaces. */
static bool keeps_first_character(const kl_step *step, kl_piece piece) {
    if (!starts_with(piece, &step->from)) return true;
    size_t first_end = 0;
    kl_utf8_next(step->from.data, &first_end);
    return first_end == step->from.length && step->to.length > 0;
}

static bool should_prepend(const kl_step *step, kl_piece piece) {
    return !(step->unless_present && starts_with(piece, &step->to)) &&
           (piece.at_start || !step->only_at_start);
}

static void spell_bytes(kl_piece piece, kl_buffer *out) {
    if (!kl_buffer_reserve(out, 2 * piece.length)) return;
    for (size_t i = 0; i < piece.length; i++) {
        const int32_t character = kl_character_of_byte((unsigned char)piece.text[i]);
        out->length += kl_utf8_write(character, out->data + out->length);
    }
}

/* Points `piece` at its rewritten text. False if memory runs out. */
static bool rewrite(const kl_step *step, kl_piece *piece, kl_piece_writer *writer) {
    writer->text.length = writer->literal.length = 0;
    writer->keeps_literal = piece->literal && step->kind != KL_STEP_SPELL_BYTES;
    if (step->kind == KL_STEP_NFC) {
        if (kl_is_plainly_nfc(*piece)) return true;
        kl_write_nfc(*piece, writer);
    } else if (step->kind == KL_STEP_REPLACE) {
        replace(step, *piece, writer);
        piece->at_start = piece->at_start && keeps_first_character(step, *piece);
    } else if (step->kind == KL_STEP_PREPEND) {
        if (!should_prepend(step, *piece)) return true;
        kl_piece_write(writer, step->to.data, step->to.length, false);
        copy(*piece, writer);
    } else {
        spell_bytes(*piece, &writer->text);
    }
    piece->text = writer->text.data;
    piece->length = writer->text.length;
    piece->literal = writer->keeps_literal ? (const uint8_t *)writer->literal.data : NULL;
    return !writer->text.failed && !writer->literal.failed;
}

typedef struct runner {
    const kl_steps *steps;
    kl_steps_scratch *scratch;
    kl_piece_consumer *consume;
    void *context;
    keel_error *error;
} runner;

static keel_status run_from(const runner *run, size_t index, kl_piece piece);

/* A split sees its piece as a row of matches and gaps, and gathers them into new pieces. */
typedef struct splitter {
    const runner *run;
    size_t index;
    kl_piece piece;
    size_t start, end; /* what has been gathered */
    bool last_was_match;
} splitter;

static bool joins(kl_split_behavior behavior, bool last_was_match, bool is_match) {
    switch (behavior) {
    case KL_SPLIT_MERGED_WITH_PREVIOUS: return is_match && !last_was_match;
    case KL_SPLIT_MERGED_WITH_NEXT: return last_was_match && !is_match;
    case KL_SPLIT_CONTIGUOUS: return is_match == last_was_match;
    default: return false;
    }
}

static keel_status pass_on(splitter *split) {
    const kl_piece gathered = kl_piece_slice(split->piece, split->start, split->end);
    split->start = split->end;
    return run_from(split->run, split->index + 1, gathered);
}

/* Takes the match or gap that runs up to `end`. */
static keel_status gather(splitter *split, size_t end, bool matched) {
    const kl_step *step = &split->run->steps->steps[split->index];
    const bool is_match = matched != step->invert;
    if (!joins(step->behavior, split->last_was_match, is_match)) KL_TRY(pass_on(split));
    if (is_match && step->behavior == KL_SPLIT_REMOVED) split->start = end;
    split->end = end;
    split->last_was_match = is_match;
    return KEEL_OK;
}

static keel_status run_split(const runner *run, size_t index, kl_piece piece) {
    kl_search *search = &run->scratch->searches[index];
    KL_TRY(kl_search_begin(search, run->steps->steps[index].pattern,
                           (kl_span){piece.text, piece.length}, run->error));
    splitter split = {.run = run, .index = index, .piece = piece};
    while (split.end < piece.length) {
        KL_TRY(kl_search_next(search, run->error));
        if (search->start > split.end) KL_TRY(gather(&split, search->start, false));
        if (search->found) KL_TRY(gather(&split, search->end, true));
    }
    return pass_on(&split);
}

static keel_status run_from(const runner *run, size_t index, kl_piece piece) {
    for (; piece.length > 0; index++) {
        if (index == run->steps->count) return run->consume(run->context, piece, run->error);
        const kl_step *step = &run->steps->steps[index];
        if (step->kind == KL_STEP_SPLIT) return run_split(run, index, piece);
        if (!rewrite(step, &piece, &run->scratch->writers[index]))
            return KL_FAIL_MEMORY(run->error);
    }
    return KEEL_OK;
}

keel_status kl_steps_run(const kl_steps *steps, kl_piece piece, kl_steps_scratch *scratch,
                         kl_piece_consumer *consume, void *context, keel_error *error) {
    const runner run = {steps, scratch, consume, context, error};
    return run_from(&run, 0, piece);
}

static keel_status append_piece(void *out, kl_piece piece, keel_error *error) {
    return kl_buffer_append(out, piece.text, piece.length) ? KEEL_OK : KL_FAIL_MEMORY(error);
}

keel_status kl_steps_apply(const kl_steps *steps, kl_span text, kl_buffer *out, keel_error *error) {
    kl_steps_scratch scratch = {0};
    const kl_piece piece = {text.data, text.length, NULL, true};
    const keel_status status = kl_steps_run(steps, piece, &scratch, append_piece, out, error);
    kl_steps_scratch_free(&scratch);
    return status;
}
