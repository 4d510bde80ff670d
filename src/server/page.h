/* The chat page, whose files are part of the program. */
#ifndef KEEL_SERVER_PAGE_H
#define KEEL_SERVER_PAGE_H

#include "server/state.h"

void serve_page(server *owner, http_connection *connection);
void serve_page_script(server *owner, http_connection *connection);
void serve_page_style(server *owner, http_connection *connection);

#endif
