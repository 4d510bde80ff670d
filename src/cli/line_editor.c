#include "cli/line_editor.h"

#include <locale.h>
#include <signal.h>
#include <string.h>

#include "cli/report.h"

enum { REMEMBERED_LINES = 1000 };

/* A signal handler can reach nothing but a static. */
static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = 1;
}

bool take_interrupt(void) {
    if (!interrupted) return false;
    interrupted = 0;
    return true;
}

static char *prompt_text(EditLine *editor) {
    void *lines;
    el_get(editor, EL_CLIENTDATA, &lines);
    return ((const line_editor *)lines)->continuing ? "... " : ">>> ";
}

bool line_editor_open(line_editor *lines) {
    /* libedit decodes keys by the locale, and drops all but ASCII in the plain one. */
    setlocale(LC_CTYPE, "C.UTF-8");
    /* The prompt goes to standard error, so that standard output holds only replies. */
    *lines = (line_editor){el_init("keel", stdin, stderr, stderr), history_init(), false};
    if (!lines->editor || !lines->history) {
        report("cannot set up line editing");
        line_editor_close(lines);
        return false;
    }
    HistEvent event;
    history(lines->history, &event, H_SETSIZE, REMEMBERED_LINES);
    el_set(lines->editor, EL_HIST, history, lines->history);
    el_set(lines->editor, EL_CLIENTDATA, lines);
    el_set(lines->editor, EL_PROMPT, prompt_text);
    el_set(lines->editor, EL_EDITOR, "emacs");
    el_set(lines->editor, EL_SIGNAL, 1);
    /* A write that waits for a slow terminal must go on, and not fail. */
    const struct sigaction on_interrupt = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &on_interrupt, NULL);
    return true;
}

void line_editor_close(line_editor *lines) {
    if (lines->editor) el_end(lines->editor);
    if (lines->history) history_end(lines->history);
}

bool line_editor_read(line_editor *lines, buffer *message) {
    take_interrupt();
    message->length = 0;
    do {
        int count;
        const char *line = el_gets(lines->editor, &count);
        if (!line) {
            fputc('\n', stderr);
            if (!take_interrupt()) return false;
            line = "";
            message->length = 0;
        }
        size_t length = strcspn(line, "\n");
        HistEvent event;
        if (length) history(lines->history, &event, H_ENTER, line);
        lines->continuing = length && line[length - 1] == '\\';
        buffer_append(message, line, length - lines->continuing);
        if (lines->continuing) buffer_text(message, "\n");
    } while (!message->failed && (lines->continuing || !message->length));
    return !message->failed;
}
