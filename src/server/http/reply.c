/* Writes replies into a connection's output. */
#include <stdlib.h>
#include <string.h>

#include "server/http/connection.h"

enum { LARGEST_COPIED_BYTES = 16 << 10 };

static const char *reason_phrase(int status) {
    switch (status) {
    case 200: return "OK";
    case 400: return "Bad Request";
    case 401: return "Unauthorized";
    case 403: return "Forbidden";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 429: return "Too Many Requests";
    case 431: return "Request Header Fields Too Large";
    case 503: return "Service Unavailable";
    default: return "Internal Server Error";
    }
}

static void free_lent_data(const void *data, size_t length, void *memory) {
    (void)data, (void)length;
    free(memory);
}

/* Moves the bytes of `data` to the output. If they are many, their memory goes with them. */
static void put(http_connection *connection, buffer *data) {
    struct evbuffer *output = connection->output;
    connection->broken |= data->failed;
    if (data->length > LARGEST_COPIED_BYTES &&
        evbuffer_add_reference(output, data->data, data->length, free_lent_data, data->data) == 0) {
        *data = (buffer){0};
    }
    if (data->length && evbuffer_add(output, data->data, data->length)) connection->broken = true;
    data->length = 0;
}

static void put_text(http_connection *connection, const char *text) {
    if (evbuffer_add(connection->output, text, strlen(text))) connection->broken = true;
}

void http_add_header(http_connection *connection, const char *name, const char *value) {
    buffer_format(&connection->reply_headers, "%s: %s\r\n", name, value);
}

static void put_head(http_connection *connection, int status, const char *content_type) {
    /* After a request that was not read to its end, the next cannot be found. */
    const http_request *request = &connection->request;
    connection->has_unread_input |= request->next != HTTP_END;
    connection->is_last_request |= request->wants_close || connection->has_unread_input;
    if (connection->is_last_request) http_add_header(connection, "Connection", "close");
    if (content_type) http_add_header(connection, "Content-Type", content_type);
    char date[64];
    evutil_date_rfc1123(date, sizeof date, NULL);
    http_add_header(connection, "Date", date);
    http_add_header(connection, "Cache-Control", "no-cache");
    http_add_header(connection, "X-Content-Type-Options", "nosniff");
    buffer_text(&connection->reply_headers, "\r\n");

    if (evbuffer_add_printf(connection->output, "HTTP/1.1 %d %s\r\n", status,
                            reason_phrase(status)) < 0) {
        connection->broken = true;
    }
    put(connection, &connection->reply_headers);
    buffer_free(&connection->reply_headers);
}

static void complete(http_connection *connection) {
    connection->phase = CONNECTION_ANSWERED;
    connection->watcher = (http_watcher){0};
    connection_flush(connection);
}

static void reply(http_connection *connection, int status, const char *content_type, buffer *body) {
    buffer_format(&connection->reply_headers, "Content-Length: %zu\r\n", body->length);
    put_head(connection, status, content_type);
    const char *method = connection->request.method;
    if (!method || strcmp(method, "HEAD") != 0) put(connection, body);
    buffer_free(body);
    complete(connection);
}

void http_reply(http_connection *connection, const char *content_type, buffer *body) {
    if (!body->failed) {
        reply(connection, 200, content_type, body);
        return;
    }
    buffer_free(body);
    openai_error error;
    fail_for_memory(&error);
    http_reply_error(connection, &error);
}

void http_reply_error(http_connection *connection, const openai_error *error) {
    int status = openai_error_http_status(error);
    if (status == 401) http_add_header(connection, "WWW-Authenticate", "Bearer");
    if (status == 429 || status == 503) http_add_header(connection, "Retry-After", "1");
    buffer body = {0};
    connection->server->settings.write_error(connection->request.path, &body, error);
    reply(connection, status, "application/json", &body);
}

/* ---- Streams. HTTP/1.0 has no chunks, and ends a stream by closing. ---- */

void http_stream_begin(http_connection *connection, const char *content_type) {
    if (!connection->request.is_http_1_0) {
        http_add_header(connection, "Transfer-Encoding", "chunked");
    }
    http_add_header(connection, "X-Accel-Buffering", "no"); /* or nginx holds the stream back */
    put_head(connection, 200, content_type);
    connection_flush(connection);
}

void http_stream_write(http_connection *connection, buffer *data, bool is_last) {
    bool chunked = !connection->request.is_http_1_0, framed = chunked && data->length;
    if (framed && evbuffer_add_printf(connection->output, "%zx\r\n", data->length) < 0) {
        connection->broken = true;
    }
    put(connection, data);
    if (framed) put_text(connection, "\r\n");
    if (chunked && is_last) put_text(connection, "0\r\n\r\n");
    (is_last ? complete : connection_flush)(connection);
}
