/* Reads one HTTP/1.1 request (RFC 9112) from bytes as they arrive, with no I/O. */
#ifndef KEEL_SERVER_HTTP_REQUEST_H
#define KEEL_SERVER_HTTP_REQUEST_H

#include "openai/openai.h"

/* The request line and the headers together. Also the limit of each line around a chunk. */
enum { HTTP_MAX_HEAD_BYTES = 32 << 10 };

/* The headers that are kept. A request may have each only once. */
typedef enum http_header {
    HTTP_HOST,
    HTTP_ORIGIN,
    HTTP_AUTHORIZATION,
    HTTP_API_KEY, /* X-Api-Key */
    HTTP_CONTENT_LENGTH,
    HTTP_CONTENT_ENCODING,
    HTTP_TRANSFER_ENCODING,
    HTTP_EXPECT,
    HTTP_REQUESTED_HEADERS, /* Access-Control-Request-Headers */
    HTTP_HEADER_COUNT
} http_header;

typedef enum http_part {
    HTTP_REQUEST_LINE,
    HTTP_HEADERS,
    HTTP_CONTENT,
    HTTP_CHUNK_SIZE,
    HTTP_CHUNK_DATA,
    HTTP_CHUNK_END,
    HTTP_TRAILERS,
    HTTP_END
} http_part;

/* Zero-initialize it. No string in it holds a control character other than a tab. */
typedef struct http_request {
    char *method, *path;              /* the path has no query, and keeps its % escapes */
    char *headers[HTTP_HEADER_COUNT]; /* NULL if absent */
    bool is_http_1_0, wants_close;
    buffer body;

    http_part next;
    buffer line;       /* as much of one as has come */
    size_t head_bytes; /* trailers count too */
    size_t remaining;  /* of the content or the chunk */
} http_request;

typedef enum http_progress {
    HTTP_NEEDS_MORE,
    HTTP_HEAD_READ, /* comes once, before any of the body is read */
    HTTP_ALL_READ,
    HTTP_REFUSED
} http_progress;

/* Reads from `*at` up to `end` or the next milestone, and moves `*at` past what it has read. */
http_progress http_request_read(http_request *request, const char **at, const char *end,
                                openai_error *error);

/* Frees what the request holds, and leaves it ready to read another. */
void http_request_clear(http_request *request);

#endif
