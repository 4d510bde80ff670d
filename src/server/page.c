#include "server/page.h"

/* Defines `name` as the text of a file in page/. */
#define EMBED(name, file)                                                                          \
    __asm__(".pushsection .rodata\n" #name ":\n"                                                   \
            ".incbin \"" KEEL_PAGE_FOLDER "/" file "\"\n"                                          \
            ".byte 0\n"                                                                            \
            ".popsection\n");                                                                      \
    __attribute__((visibility("hidden"))) extern const char(name)[]

EMBED(page_html, "index.html");
EMBED(page_script, "page.js");
EMBED(page_style, "page.css");

static void serve_file(http_connection *connection, const char *content_type, const char *text) {
    http_add_header(connection, "Content-Security-Policy",
                    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
                    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
                    "require-trusted-types-for 'script'");
    buffer body = {0};
    buffer_text(&body, text);
    http_reply(connection, content_type, &body);
}

void serve_page(server *owner, http_connection *connection) {
    (void)owner;
    serve_file(connection, "text/html; charset=utf-8", page_html);
}

void serve_page_script(server *owner, http_connection *connection) {
    (void)owner;
    serve_file(connection, "text/javascript; charset=utf-8", page_script);
}

void serve_page_style(server *owner, http_connection *connection) {
    (void)owner;
    serve_file(connection, "text/css; charset=utf-8", page_style);
}
