/* libcurl is told which socket is ready, so a token costs the same among 4 streams or 4,000. */
#include "cli/bench_client.h"

#include <curl/curl.h>
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/input.h"
#include "cli/report.h"
#include "terminal/progress.h"

enum { EVENTS_AT_ONCE = 256, HTTP_OK = 200, MOST_RECEIVED_MIB = 16 };

struct bench_client {
    buffer url;
    buffer api_key;
    struct curl_slist *headers;
    CURLM *transfers;
    int sockets;     /* an epoll instance */
    double curl_due; /* when libcurl wants to be called even if no socket is ready */
    int32_t timeout_seconds;
};

void exchange_fail(exchange *request, const char *format, ...) {
    if (request->failure[0]) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(request->failure, sizeof request->failure, format, arguments);
    va_end(arguments);
}

void exchange_free(exchange *request) {
    buffer_free(&request->body);
    buffer_free(&request->received);
}

/* ---- Setting up ---- */

static bool has_part(CURLU *url, CURLUPart part) {
    char *text = NULL;
    bool present = curl_url_get(url, part, &text, 0) == CURLUE_OK;
    curl_free(text);
    return present;
}

/* Returns NULL unless this is an HTTP URL that a route can be appended to. Free it with curl_free.
 */
static char *normalize_url(const char *typed) {
    CURLU *url = curl_url();
    char *text = NULL;
    if (url && curl_url_set(url, CURLUPART_URL, typed, CURLU_GUESS_SCHEME) == CURLUE_OK &&
        !has_part(url, CURLUPART_USER) && !has_part(url, CURLUPART_QUERY) &&
        !has_part(url, CURLUPART_FRAGMENT)) {
        curl_url_get(url, CURLUPART_URL, &text, 0);
    }
    curl_url_cleanup(url);
    if (text && strncmp(text, "http", strlen("http")) == 0) return text;
    curl_free(text);
    return NULL;
}

static bool set_url(bench_client *client, const char *typed) {
    static const char *const endings[] = {"/", "/chat/completions", "/completions", "/v1"};
    char *url = normalize_url(typed);
    if (!url) return false;
    char *path = strchr(url + strlen("https://"), '/');
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        size_t length = strlen(path), ending = strlen(endings[i]);
        if (length >= ending && strcmp(path + length - ending, endings[i]) == 0) {
            path[length - ending] = '\0';
        }
    }
    buffer_format(&client->url, "%s/v1", url);
    curl_free(url);
    return true;
}

static bool add_header(bench_client *client, const char *name, const char *value) {
    buffer line = {0};
    buffer_format(&line, "%s%s", name, value);
    struct curl_slist *longer = line.failed ? NULL : curl_slist_append(client->headers, line.data);
    buffer_free(&line);
    if (longer) client->headers = longer;
    return longer;
}

static int watch_socket(CURL *handle, curl_socket_t socket, int wanted, void *context, void *data) {
    (void)handle, (void)data;
    const bench_client *client = context;
    epoll_ctl(client->sockets, EPOLL_CTL_DEL, socket, NULL);
    if (wanted == CURL_POLL_REMOVE) return 0;
    struct epoll_event event = {.data.fd = socket};
    if (wanted & CURL_POLL_IN) event.events |= EPOLLIN;
    if (wanted & CURL_POLL_OUT) event.events |= EPOLLOUT;
    /* Should this fail, the request fails alone, at its time limit. */
    epoll_ctl(client->sockets, EPOLL_CTL_ADD, socket, &event);
    return 0;
}

static int set_timer(CURLM *transfers, long milliseconds, void *context) {
    (void)transfers;
    bench_client *client = context;
    client->curl_due = milliseconds < 0 ? INFINITY : seconds_now() + (double)milliseconds / 1e3;
    return 0;
}

/* Each stream is a connection, and the usual soft limit is 1,024. */
static void allow_many_sockets(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

static bool set_up(bench_client *client, const char *api_key) {
    allow_many_sockets();
    client->transfers = curl_multi_init();
    CURLM *transfers = client->transfers;
    return transfers && client->sockets >= 0 && !client->url.failed &&
           add_header(client, "Content-Type: ", "application/json") &&
           add_header(client, "Expect:", "") && /* or a long prompt would cost a round trip */
           (!api_key[0] || add_header(client, "Authorization: Bearer ", api_key)) &&
           !curl_multi_setopt(transfers, CURLMOPT_SOCKETFUNCTION, watch_socket) &&
           !curl_multi_setopt(transfers, CURLMOPT_SOCKETDATA, client) &&
           !curl_multi_setopt(transfers, CURLMOPT_TIMERFUNCTION, set_timer) &&
           !curl_multi_setopt(transfers, CURLMOPT_TIMERDATA, client) &&
           !curl_multi_setopt(transfers, CURLMOPT_MAXCONNECTS, (long)INT_MAX);
}

int bench_client_open(const char *url, const char *api_key, int32_t timeout_seconds,
                      bench_client **client) {
    *client = malloc(sizeof **client);
    if (!*client) {
        report("out of memory");
        return EXIT_FAILED;
    }
    **client = (bench_client){.sockets = epoll_create1(EPOLL_CLOEXEC),
                              .curl_due = INFINITY,
                              .timeout_seconds = timeout_seconds};
    if (!set_url(*client, url)) {
        report("--url must be like http://127.0.0.1:8000, with no user name or query");
        return EXIT_BAD_INPUT;
    }
    buffer *key = &(*client)->api_key;
    append_trimmed(key, api_key);
    if (!key->failed && strpbrk(key->data, "\r\n")) {
        report("the API key has a line break in it");
        return EXIT_BAD_INPUT;
    }
    if (!key->failed && set_up(*client, key->data)) return EXIT_OK;
    report("cannot set up libcurl: %s", strerror(errno));
    return EXIT_FAILED;
}

void bench_client_close(bench_client *client) {
    if (!client) return;
    curl_multi_cleanup(client->transfers);
    curl_slist_free_all(client->headers);
    if (client->sockets >= 0) close(client->sockets);
    buffer_free(&client->url);
    buffer_free(&client->api_key);
    free(client);
}

const char *bench_client_url(const bench_client *client) {
    return client->url.data;
}

/* ---- Exchanges ---- */

static long status_of(const exchange *request) {
    long status = 0;
    curl_easy_getinfo(request->handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(const char *data, size_t size, size_t count, void *context) {
    exchange *request = context;
    buffer_append(&request->received, data, size * count);
    if (request->received.failed) {
        exchange_fail(request, "out of memory");
    } else if (request->received.length > (size_t)MOST_RECEIVED_MIB << 20) {
        exchange_fail(request, "the server sent more than %d MiB in one piece", MOST_RECEIVED_MIB);
    } else if (request->on_data && status_of(request) == HTTP_OK) {
        request->on_data(request);
    }
    return request->failure[0] ? 0 : size * count;
}

static bool configure(const bench_client *client, const char *url, exchange *request) {
    CURL *handle = request->handle;
    return !curl_easy_setopt(handle, CURLOPT_URL, url) &&
           !curl_easy_setopt(handle, CURLOPT_PROXY, "") &&
           !curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
           !curl_easy_setopt(handle, CURLOPT_HTTPHEADER, client->headers) &&
           !curl_easy_setopt(handle, CURLOPT_TIMEOUT, (long)client->timeout_seconds) &&
           !curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L) &&
           !curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive) &&
           !curl_easy_setopt(handle, CURLOPT_WRITEDATA, request) &&
           !curl_easy_setopt(handle, CURLOPT_PRIVATE, request) &&
           (!request->body.length ||
            !curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request->body.data));
}

bool bench_client_start(bench_client *client, const char *route, exchange *request) {
    buffer url = {0};
    buffer_format(&url, "%s%s", client->url.data, route);
    request->handle = curl_easy_init();
    bool started = request->handle && !url.failed && !request->body.failed &&
                   configure(client, url.data, request) &&
                   curl_multi_add_handle(client->transfers, request->handle) == CURLM_OK;
    if (!started) curl_easy_cleanup(request->handle);
    buffer_free(&url);
    return started;
}

/* A server may quote a key that it refuses, and failures go into files that people share. */
static void hide_key(const bench_client *client, buffer *body) {
    const buffer *key = &client->api_key;
    if (!key->length || !body->length) return;
    for (char *at = body->data; (at = strstr(at, key->data)); at += key->length) {
        memset(at, '*', key->length);
    }
}

/* Servers shape their errors in many ways, so this quotes the start of the body as it is. */
static void note_failure(const bench_client *client, exchange *request, CURLcode code) {
    long status = request->status = status_of(request);
    if (status != HTTP_OK) hide_key(client, &request->received);
    char *location = NULL;
    curl_easy_getinfo(request->handle, CURLINFO_REDIRECT_URL, &location);
    const char *body = request->received.length ? request->received.data : "";
    if (location) {
        exchange_fail(request, "status %ld: not following a redirect to %s", status, location);
    } else if (status && status != HTTP_OK) {
        exchange_fail(request, "status %ld: %.*s", status, (int)strcspn(body, "\r\n"), body);
    } else if (code == CURLE_OPERATION_TIMEDOUT) {
        exchange_fail(request, "timed out (--timeout is %d s)", client->timeout_seconds);
    } else if (code != CURLE_OK) {
        exchange_fail(request, "%s", curl_easy_strerror(code));
    }
}

static exchange *take_ended(bench_client *client) {
    int left;
    const CURLMsg *message = curl_multi_info_read(client->transfers, &left);
    if (!message) return NULL;
    char *owner = NULL;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
    exchange *request = (exchange *)(void *)owner;
    note_failure(client, request, message->data.result);
    curl_multi_remove_handle(client->transfers, request->handle);
    curl_easy_cleanup(request->handle);
    return request;
}

exchange *bench_client_poll(bench_client *client, double seconds) {
    exchange *ended = take_ended(client);
    if (ended) return ended;

    double wait = fmax(0, fmin(seconds, client->curl_due - seconds_now()));
    struct epoll_event events[EVENTS_AT_ONCE];
    int ready = epoll_wait(client->sockets, events, EVENTS_AT_ONCE, (int)ceil(wait * 1e3)), running;
    for (int i = 0; i < ready; i++) {
        int can = (events[i].events & EPOLLIN ? CURL_CSELECT_IN : 0) |
                  (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        curl_multi_socket_action(client->transfers, events[i].data.fd, can, &running);
    }
    if (seconds_now() >= client->curl_due) {
        client->curl_due = INFINITY;
        curl_multi_socket_action(client->transfers, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    return NULL;
}

bool bench_client_find_model(bench_client *client, buffer *name, exchange *listing) {
    *listing = (exchange){0};
    if (bench_client_start(client, "/models", listing)) {
        while (!bench_client_poll(client, 1)) continue;
    } else {
        exchange_fail(listing, "out of memory");
    }
    json_t *answer = json_loadb(listing->received.data, listing->received.length, 0, NULL);
    const json_t *first = json_array_get(json_object_get(answer, "data"), 0);
    const char *id = json_string_value(json_object_get(first, "id"));
    if (id) buffer_text(name, id);
    if (!name->length) exchange_fail(listing, "it lists no model; name one as MODEL");
    json_decref(answer);
    exchange_free(listing);
    return !listing->failure[0];
}
