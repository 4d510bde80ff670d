/* Counts of bytes, written for people. */
#ifndef KEEL_TERMINAL_SIZE_H
#define KEEL_TERMINAL_SIZE_H

typedef struct size_text {
    char text[32];
} size_text;

/* Such as "512 B" or "269.1 MB". */
size_text format_size(double bytes);

#endif
