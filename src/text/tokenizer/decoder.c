#include "text/tokenizer/decoder.h"

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/unicode.h"
#include "text/utf8.h"

/* The byte that a token such as <0x0A> stands for, or -1. */
static int fallback_byte(const kl_decoder *decoder, kl_span spelling) {
    if (!decoder->byte_fallback || spelling.length != 6 || memcmp(spelling.data, "<0x", 3) != 0 ||
        spelling.data[5] != '>' || strspn(spelling.data + 3, "0123456789abcdefABCDEF") != 2)
        return -1;
    return (int)strtol(spelling.data + 3, NULL, 16);
}

/* A spelling with a character outside the byte alphabet stands for itself. */
static size_t write_byte_level(kl_span spelling, char *out) {
    size_t length = 0;
    for (size_t offset = 0; offset < spelling.length;) {
        const int byte = kl_byte_of_character(kl_utf8_next(spelling.data, &offset));
        if (byte < 0) {
            memcpy(out, spelling.data, spelling.length);
            return spelling.length;
        }
        out[length++] = (char)byte;
    }
    return length;
}

static size_t write_replaced(kl_span spelling, const kl_short_text *from, const kl_short_text *to,
                             char *out) {
    size_t length = 0;
    for (size_t offset = 0; offset < spelling.length;) {
        if (from->length && spelling.length - offset >= from->length &&
            memcmp(spelling.data + offset, from->data, from->length) == 0) {
            memcpy(out + length, to->data, to->length);
            length += to->length;
            offset += from->length;
        } else {
            out[length++] = spelling.data[offset++];
        }
    }
    return length;
}

/* Writes what a spelling stands for, with `to` as the replacement, and gives its length. */
static size_t write_token(const kl_decoder *decoder, kl_span spelling, const kl_short_text *to,
                          char *out) {
    if (decoder->byte_level) return write_byte_level(spelling, out);
    const int byte = fallback_byte(decoder, spelling);
    if (byte < 0) return write_replaced(spelling, &decoder->replace.from, to, out);
    *out = (char)byte;
    return 1;
}

static bool append_token(kl_decoder *decoder, kl_span spelling) {
    kl_buffer *bytes = &decoder->bytes;
    const size_t start = bytes->length;
    if (decoder->spaced) kl_buffer_append(bytes, " ", 1);
    const size_t most = spelling.length * KL_MAX(decoder->replace.to.length, 1);
    if (!kl_buffer_reserve(bytes, most)) return false;
    bytes->length +=
        write_token(decoder, spelling, &decoder->replace.to, bytes->data + bytes->length);
    decoder->longest = KL_MAX(decoder->longest, KL_MAX(bytes->length - start, spelling.length));
    return true;
}

static keel_status add_token(kl_decoder *decoder, int32_t id, const kl_steps *normalizer,
                             keel_error *error) {
    const kl_span spelling = kl_vocabulary_spelling(decoder->vocabulary, id);
    if (!(kl_vocabulary_flags(decoder->vocabulary, id) & KL_TOKEN_NORMALIZED))
        return append_token(decoder, spelling) ? KEEL_OK : KL_FAIL_MEMORY(error);
    decoder->longest = KL_MAX(decoder->longest, spelling.length);
    kl_buffer normalized = {0};
    keel_status status = kl_steps_apply(normalizer, spelling, &normalized, error);
    if (status == KEEL_OK && !append_token(decoder, (kl_span){normalized.data, normalized.length}))
        status = KL_FAIL_MEMORY(error);
    free(normalized.data);
    return status;
}

keel_status kl_decoder_finish(kl_decoder *decoder, const kl_vocabulary *vocabulary,
                              const kl_steps *normalizer, keel_error *error) {
    decoder->vocabulary = vocabulary;
    decoder->offsets = calloc((size_t)vocabulary->size + 1, sizeof *decoder->offsets);
    if (!decoder->offsets) return KL_FAIL_MEMORY(error);
    for (int32_t id = 0; id < vocabulary->size; id++) {
        if (kl_vocabulary_flags(vocabulary, id)) KL_TRY(add_token(decoder, id, normalizer, error));
        decoder->offsets[id + 1] = decoder->bytes.length;
    }
    return KEEL_OK;
}

void kl_decoder_free(kl_decoder *decoder) {
    free(decoder->bytes.data);
    free(decoder->offsets);
}

kl_span kl_decoder_token_bytes(const kl_decoder *decoder, int32_t token) {
    const size_t *offsets = &decoder->offsets[token];
    return (kl_span){decoder->bytes.data + offsets[0], offsets[1] - offsets[0]};
}

static bool is_shown(const kl_decoder *decoder, const kl_decoding *decoding, int32_t token) {
    const unsigned flags = kl_vocabulary_flags(decoder->vocabulary, token);
    return flags && !(decoding->skip_control && (flags & KL_TOKEN_CONTROL));
}

size_t kl_decode_token(const kl_decoder *decoder, kl_decoding *decoding, int32_t token, char *out) {
    if (!is_shown(decoder, decoding, token)) return 0;
    const kl_text_start rule = decoding->started ? KL_START_UNCHANGED : decoder->start;
    decoding->started = true;
    if (rule == KL_START_LOSES_REPLACEMENT) {
        const kl_short_text nothing = {0};
        return write_token(decoder, kl_vocabulary_spelling(decoder->vocabulary, token), &nothing,
                           out);
    }
    const kl_span bytes = kl_decoder_token_bytes(decoder, token);
    const size_t lost = rule == KL_START_LOSES_SPACE && bytes.length > 0 && bytes.data[0] == ' ';
    memcpy(out, bytes.data + lost, bytes.length - lost);
    return bytes.length - lost;
}

/* A run of fallback bytes at the end of a text. */
typedef struct byte_run {
    size_t start, token_count;
} byte_run;

/* As in the tokenizers library, a run that is not valid as a whole gives U+FFFD for each token. */
static void close_run(byte_run *run, kl_buffer *bytes) {
    const size_t length = bytes->length - run->start;
    if (run->token_count && kl_utf8_valid_length(bytes->data + run->start, length) < length) {
        bytes->length = run->start;
        for (size_t i = 0; i < run->token_count; i++)
            kl_buffer_append(bytes, KL_UTF8_REPLACEMENT, KL_UTF8_REPLACEMENT_LENGTH);
    }
    run->token_count = 0;
}

static void join_tokens(const kl_decoder *decoder, const int32_t *tokens, size_t count,
                        bool skip_control, kl_buffer *bytes) {
    kl_decoding decoding = {.skip_control = skip_control};
    byte_run run = {0};
    for (size_t i = 0; i < count; i++) {
        if (!is_shown(decoder, &decoding, tokens[i])) continue;
        if (fallback_byte(decoder, kl_vocabulary_spelling(decoder->vocabulary, tokens[i])) < 0) {
            close_run(&run, bytes);
        } else if (run.token_count++ == 0) {
            run.start = bytes->length;
        }
        if (!kl_buffer_reserve(bytes, decoder->longest)) return;
        bytes->length +=
            kl_decode_token(decoder, &decoding, tokens[i], bytes->data + bytes->length);
    }
    close_run(&run, bytes);
}

bool kl_decode_text(const kl_decoder *decoder, const int32_t *tokens, size_t count,
                    bool skip_control, kl_buffer *text) {
    kl_buffer bytes = {0};
    join_tokens(decoder, tokens, count, skip_control, &bytes);
    const bool fits = !bytes.failed && kl_buffer_reserve(text, KL_UTF8_MENDED_SIZE(bytes.length));
    if (fits) {
        kl_utf8_mender mender = {0};
        text->length += kl_utf8_mend(&mender, bytes.data, bytes.length, text->data + text->length);
        text->length += kl_utf8_mend_finish(&mender, text->data + text->length);
        text->data[text->length] = '\0';
    }
    free(bytes.data);
    return fits;
}
