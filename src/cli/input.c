#include "cli/input.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/report.h"

enum { READ_SIZE = 1 << 16 };

static const char STANDARD_INPUT[] = "standard input";

static bool starts_with(const char *text, size_t length, const char *prefix) {
    return length >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

size_t byte_order_mark_length(const char *text, size_t length) {
    return starts_with(text, length, "\xef\xbb\xbf") ? 3 : 0;
}

void append_trimmed(buffer *out, const char *word) {
    static const char SPACE[] = " \t\r\n";
    word += byte_order_mark_length(word, strlen(word));
    word += strspn(word, SPACE);
    size_t length = strlen(word);
    while (length && strchr(SPACE, word[length - 1])) length--;
    buffer_append(out, word, length);
}

void unify_line_ends(buffer *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->length; i++) {
        const bool is_return = text->data[i] == '\r';
        if (is_return && text->data[i + 1] == '\n') continue;
        text->data[kept++] = (char)(is_return ? '\n' : text->data[i]);
    }
    text->length = kept;
    buffer_append(text, "", 0);
}

/* Takes the start of a file. */
static bool check_not_utf16(const char *name, const buffer *text) {
    bool marked = starts_with(text->data, text->length, "\xff\xfe") ||
                  starts_with(text->data, text->length, "\xfe\xff");
    if (marked) report("%s is UTF-16 or UTF-32; save it as UTF-8", name);
    return !marked;
}

/* Appends what one read gives and returns its length; reports a failure and returns -1. */
static ssize_t read_some(int descriptor, const char *name, buffer *text) {
    char bytes[READ_SIZE];
    ssize_t length = TEMP_FAILURE_RETRY(read(descriptor, bytes, sizeof bytes));
    if (length >= 0) buffer_append(text, bytes, (size_t)length);
    if (length >= 0 && !text->failed) return length;
    report("cannot read %s: %s", name, strerror(errno));
    return -1;
}

bool read_standard_input(buffer *text, size_t limit) {
    for (ssize_t length; (length = read_some(STDIN_FILENO, STANDARD_INPUT, text)) != 0;) {
        if (length < 0) return false;
        if (text->length > limit) {
            report("standard input is larger than %zu MiB", limit >> 20);
            return false;
        }
    }
    return check_not_utf16(STANDARD_INPUT, text);
}

/* ---- Lines ---- */

bool line_reader_open(line_reader *reader, const char *path, size_t longest_line) {
    bool standard = strcmp(path, "-") == 0;
    *reader = (line_reader){
        .name = standard ? STANDARD_INPUT : path,
        .descriptor = standard ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC),
        .longest_line = longest_line,
    };
    struct stat facts;
    if (reader->descriptor < 0 || fstat(reader->descriptor, &facts) != 0) {
        report("cannot open %s: %s", reader->name, strerror(errno));
        return false;
    }
    if (S_ISDIR(facts.st_mode)) {
        report("%s is a folder, not a file", reader->name);
        line_reader_close(reader);
        return false;
    }
    if (S_ISREG(facts.st_mode)) reader->size = (uint64_t)facts.st_size;
    return true;
}

void line_reader_close(line_reader *reader) {
    close(reader->descriptor);
    buffer_free(&reader->pending);
}

static bool take_line(line_reader *reader, input_line *line) {
    const buffer *pending = &reader->pending;
    if (reader->start == pending->length) return false;
    const char *newline =
        memchr(pending->data + reader->scanned, '\n', pending->length - reader->scanned);
    reader->scanned = newline ? (size_t)(newline - pending->data) + 1 : pending->length;
    if (!newline && !reader->at_end) return false;
    *line = (input_line){
        .text = pending->data + reader->start,
        .length = reader->scanned - reader->start - (newline ? 1 : 0),
        .number = ++reader->line_count,
        .end = reader->bytes_read - (pending->length - reader->scanned),
    };
    reader->start = reader->scanned;
    return true;
}

bool line_reader_next(line_reader *reader, input_line *line) {
    while (take_line(reader, line)) {
        if (line->length > reader->longest_line) return true;
        /* Files that were joined have a mark on later lines too. */
        size_t mark = byte_order_mark_length(line->text, line->length);
        line->text += mark;
        line->length -= mark;
        if (strspn(line->text, " \t\r") < line->length) return true;
    }
    return false;
}

bool line_reader_fill(line_reader *reader) {
    buffer *pending = &reader->pending;
    pending->length -= reader->start;
    if (reader->start) memmove(pending->data, pending->data + reader->start, pending->length);
    if (pending->length > reader->longest_line) pending->length = reader->longest_line + 1;
    reader->start = 0;
    reader->scanned = pending->length;

    ssize_t length = read_some(reader->descriptor, reader->name, pending);
    if (length < 0) return false;
    reader->bytes_read += (uint64_t)length;
    reader->at_end = length == 0;
    return reader->line_count || check_not_utf16(reader->name, pending);
}
