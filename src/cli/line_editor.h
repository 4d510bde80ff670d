/* Reads what the user types, with editing and history, and notices Ctrl-C. */
#ifndef KEEL_CLI_LINE_EDITOR_H
#define KEEL_CLI_LINE_EDITOR_H

#include <histedit.h>

#include "openai/buffer.h"

typedef struct line_editor {
    EditLine *editor;
    History *history;
    bool continuing;
} line_editor;

/* From here on Ctrl-C no longer ends the program. Reports a failure. The struct must not move. */
bool line_editor_open(line_editor *lines);
void line_editor_close(line_editor *lines);

/* Replaces `message` with the next one that is not empty. A backslash at the end of a line goes on
 * to the next, and Ctrl-C starts over. Returns false at the end of input. */
bool line_editor_read(line_editor *lines, buffer *message);

/* Whether Ctrl-C has been pressed since the last call. It also interrupts poll. */
bool take_interrupt(void);

#endif
