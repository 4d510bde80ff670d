#include "hub/client.h"

#include "hub/failure.h"
#include "hub/settings.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

enum {
    MAX_REDIRECTS = 10,
    MAX_RETRIES = 5, /* in a row, without a new byte */
    FIRST_PAUSE_MS = 250,
    MAX_PAUSE_SECONDS = 300,
    RECEIVE_BUFFER_BYTES = 512 << 10,
    URL_SIZE = HUB_SETTING_SIZE + 2048
};

struct hub_client {
    const hub_name *name;
    hub_connection_settings settings;
    CURL *curl;
    char curl_message[CURL_ERROR_SIZE];
    char *host; /* for messages: the endpoint itself may hold a password */
    bool has_answered, unreachable;
};

/* One try at a request. */
typedef struct http_attempt {
    hub_client *client;
    const hub_request *request;
    int64_t offset; /* where the next byte of the body belongs; -1 before the first */
    keel_status sink_status;
    keel_error *error;
} http_attempt;

/* ---- The client ---- */

static keel_status find_host(hub_client *client, keel_error *error) {
    CURLU *url = curl_url();
    if (!url) return HUB_FAIL_MEMORY(error);
    CURLUcode code = curl_url_set(url, CURLUPART_URL, client->settings.endpoint, 0);
    if (code == CURLUE_OK) code = curl_url_get(url, CURLUPART_HOST, &client->host, 0);
    curl_url_cleanup(url);
    if (code == CURLUE_OK) return KEEL_OK;
    return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT, "HF_ENDPOINT is not a valid URL: %s",
                       curl_url_strerror(code));
}

/* libcurl reads the proxy variables itself, and drops the token at a redirect to another scheme,
 * host or port. */
static keel_status configure(hub_client *client, keel_error *error) {
    const hub_connection_settings *settings = &client->settings;
    const bool secure = strncasecmp(settings->endpoint, "https:", 6) == 0;
    const struct {
        CURLoption option;
        long value;
    } numbers[] = {
        {CURLOPT_FOLLOWLOCATION, 1},
        {CURLOPT_MAXREDIRS, MAX_REDIRECTS},
        {CURLOPT_CONNECTTIMEOUT, settings->stall_seconds},
        {CURLOPT_LOW_SPEED_TIME, settings->stall_seconds},
        {CURLOPT_LOW_SPEED_LIMIT, 1},
        {CURLOPT_BUFFERSIZE, RECEIVE_BUFFER_BYTES},
        {CURLOPT_HTTPAUTH, (long)(*settings->token ? CURLAUTH_BEARER : CURLAUTH_BASIC)},
    };
    const struct {
        CURLoption option;
        const char *value;
    } texts[] = {
        {CURLOPT_ERRORBUFFER, client->curl_message},
        {CURLOPT_USERAGENT, "keel/" KEEL_VERSION},
        {CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "http,https"},
        {CURLOPT_XOAUTH2_BEARER, *settings->token ? settings->token : NULL},
        {CURLOPT_CAINFO, settings->ca_file},
        {CURLOPT_CAPATH, settings->ca_folder},
        {CURLOPT_PROXY_CAINFO, settings->ca_file},
        {CURLOPT_PROXY_CAPATH, settings->ca_folder},
    };
    CURLcode code = CURLE_OK;
    for (size_t i = 0; !code && i < sizeof numbers / sizeof *numbers; i++) {
        code = curl_easy_setopt(client->curl, numbers[i].option, numbers[i].value);
    }
    for (size_t i = 0; !code && i < sizeof texts / sizeof *texts; i++) {
        if (texts[i].value) code = curl_easy_setopt(client->curl, texts[i].option, texts[i].value);
    }
    if (code == CURLE_OK) return KEEL_OK;
    return HUB_FAIL(error, "cannot set up libcurl: %s", curl_easy_strerror(code));
}

static keel_status set_up(hub_client *client, keel_error *error) {
    HUB_TRY(hub_read_connection_settings(&client->settings, error));
    client->curl = curl_easy_init();
    if (!client->curl) return HUB_FAIL_MEMORY(error);
    HUB_TRY(find_host(client, error));
    return configure(client, error);
}

keel_status hub_client_create(const hub_name *name, hub_client **client, keel_error *error) {
    *client = calloc(1, sizeof **client);
    if (!*client) return HUB_FAIL_MEMORY(error);
    (*client)->name = name;
    const keel_status status = set_up(*client, error);
    if (status != KEEL_OK) {
        hub_client_destroy(*client);
        *client = NULL;
    }
    return status;
}

void hub_client_destroy(hub_client *client) {
    if (!client) return;
    curl_easy_cleanup(client->curl);
    curl_free(client->host);
    free(client);
}

const char *hub_client_host(const hub_client *client) {
    return client->host;
}

bool hub_client_is_unreachable(const hub_client *client) {
    return client->unreachable;
}

/* ---- Responses ---- */

static long response_code(const hub_client *client) {
    long code = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

/* From the response at `hop` of a chain of redirects, or the last for -1; "" if it has none. */
static const char *header_at(const hub_client *client, int hop, const char *name) {
    struct curl_header *found;
    return curl_easy_header(client->curl, name, 0, CURLH_HEADER, hop, &found) ? "" : found->value;
}

static const char *header(const hub_client *client, const char *name) {
    return header_at(client, -1, name);
}

const char *hub_client_linked_header(const hub_client *client, const char *linked,
                                     const char *plain) {
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        if (*header_at(client, hop, linked)) return header_at(client, hop, linked);
    }
    return header(client, plain);
}

/* A HEAD request stops here, short of the storage host, whose signed URLs need only allow GET. */
static bool is_described(const http_attempt *attempt) {
    const hub_client *client = attempt->client;
    return attempt->request->kind == HUB_DESCRIPTION && response_code(client) < 400 &&
           *header(client, "X-Linked-Etag") && *header(client, "X-Linked-Size");
}

static size_t on_header(const char *line, size_t size, size_t count, void *context) {
    (void)line;
    return is_described(context) ? 0 : size * count;
}

static int64_t resume_offset(const hub_request *request) {
    return request->kind == HUB_CONTENT ? request->sink->length : 0;
}

static keel_status find_body_offset(http_attempt *attempt) {
    const hub_client *client = attempt->client;
    attempt->offset = 0;
    if (response_code(client) != 206) return KEEL_OK;
    attempt->offset = resume_offset(attempt->request);
    char expected[48];
    snprintf(expected, sizeof expected, "bytes %" PRId64 "-", attempt->offset);
    if (strncmp(header(client, "Content-Range"), expected, strlen(expected)) == 0) return KEEL_OK;
    return HUB_FAIL(attempt->error, "%s sent the wrong part of %s", client->host,
                    attempt->request->subject);
}

static keel_status take_body(http_attempt *attempt, const char *data, size_t count) {
    const hub_request *request = attempt->request;
    if (attempt->offset < 0) HUB_TRY(find_body_offset(attempt));
    if ((int64_t)count > request->max_length - attempt->offset) {
        return HUB_FAIL(attempt->error, "%s sent more than %" PRId64 " bytes for %s",
                        attempt->client->host, request->max_length, request->subject);
    }
    HUB_TRY(request->sink->write(request->sink, attempt->offset, data, count, attempt->error));
    attempt->offset += (int64_t)count;
    return KEEL_OK;
}

static bool is_success(long code) {
    return code == 200 || code == 206;
}

static size_t on_body(const char *data, size_t size, size_t count, void *context) {
    http_attempt *attempt = context;
    if (!is_success(response_code(attempt->client))) return 0;
    attempt->sink_status = take_body(attempt, data, size * count);
    return attempt->sink_status == KEEL_OK ? size * count : 0;
}

static keel_status explain_refusal(const hub_client *client, const hub_request *request,
                                   keel_error *error) {
    const long code = response_code(client);
    const char *kind = header(client, "X-Error-Code"), *reason = header(client, "X-Error-Message");
    const bool has_token = *client->settings.token;
    if (strcmp(kind, "GatedRepo") == 0) {
        return HUB_FAIL(error, "the model is gated: ask for access at https://%s/%s/%s%s",
                        client->host, client->name->owner, client->name->model,
                        has_token ? " from the account that your token belongs to"
                                  : ", then set HF_TOKEN to an access token");
    }
    if (strcmp(kind, "RevisionNotFound") == 0) {
        return HUB_FAIL(error, "%s has no %s", client->host, request->subject);
    }
    if (code == 401 && has_token && strcasestr(reason, "credentials")) {
        return HUB_FAIL(error, "%s rejected your access token; check HF_TOKEN or the token file",
                        client->host);
    }
    /* The Hub does not tell strangers whether a private repository exists. */
    if (request->kind == HUB_LISTING && (code == 401 || code == 404)) {
        return HUB_FAIL(error, "%s has no such model; if it is private, %s", client->host,
                        has_token ? "your token cannot read it" : "set HF_TOKEN");
    }
    return HUB_FAIL(error, "%s answered HTTP %ld for %s%s%.300s", client->host, code,
                    request->subject, *reason ? ": " : "", reason);
}

/* ---- Requests ---- */

static bool may_pass(const hub_client *client, CURLcode result) {
    switch (result) {
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
    case CURLE_SSL_CONNECT_ERROR: return true;
    /* A machine with no network should say so at once. */
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: return client->has_answered;
    default: return false;
    }
}

static CURLcode perform(http_attempt *attempt) {
    CURL *curl = attempt->client->curl;
    const CURLoption method =
        attempt->request->kind == HUB_DESCRIPTION ? CURLOPT_NOBODY : CURLOPT_HTTPGET;
    const int64_t start = resume_offset(attempt->request);
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", start);
    CURLcode code = curl_easy_setopt(curl, method, 1L);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_RANGE, start ? range : NULL);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_HEADERDATA, attempt);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_WRITEDATA, attempt);
    return code ? code : curl_easy_perform(curl);
}

static keel_status try_once(hub_client *client, const hub_request *request, bool *retry,
                            keel_error *error) {
    http_attempt attempt = {.client = client, .request = request, .offset = -1, .error = error};
    const CURLcode result = perform(&attempt);
    const long code = response_code(client);
    *retry = client->unreachable = false;
    client->has_answered |= code != 0;
    HUB_TRY(attempt.sink_status);
    if (request->kind == HUB_CONTENT && request->sink->length == request->max_length)
        return KEEL_OK;
    const bool stopped_by_us = result == CURLE_WRITE_ERROR;
    if (stopped_by_us && is_described(&attempt)) return KEEL_OK;
    if (result != CURLE_OK && !stopped_by_us) {
        client->unreachable = true;
        *retry = may_pass(client, result);
        return HUB_FAIL(error, "the request to %s for %s failed: %s", client->host,
                        request->subject,
                        *client->curl_message ? client->curl_message : curl_easy_strerror(result));
    }
    if (!is_success(code)) {
        *retry = client->unreachable = code == 408 || code == 429 || code >= 500;
        return explain_refusal(client, request, error);
    }
    if (request->kind != HUB_CONTENT) return KEEL_OK;
    *retry = true;
    return HUB_FAIL(error, "%s sent only part of %s", client->host, request->subject);
}

static void pause_before_retry(const hub_client *client, int retries, const char *cause) {
    curl_off_t asked = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &asked);
    long pause_ms = (long)FIRST_PAUSE_MS << retries;
    if (asked > 0) pause_ms = 1000 * (asked < MAX_PAUSE_SECONDS ? asked : MAX_PAUSE_SECONDS);
    fprintf(stderr, "Retrying in %g s: %s\n", (double)pause_ms / 1000, cause);
    nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, NULL);
}

static keel_status set_url(hub_client *client, const hub_request *request, keel_error *error) {
    const char *endpoint = client->settings.endpoint;
    const hub_name *name = client->name;
    char url[URL_SIZE];
    char *escaped =
        curl_easy_escape(client->curl, request->file ? request->file : request->revision, 0);
    if (!escaped) return HUB_FAIL_MEMORY(error);
    if (request->file) {
        for (char *at = escaped; (at = strstr(at, "%2F"));) { /* A file's folders stay folders. */
            *at++ = '/';
            memmove(at, at + 2, strlen(at + 2) + 1);
        }
        snprintf(url, sizeof url, "%s/%s/%s/resolve/%s/%s", endpoint, name->owner, name->model,
                 request->revision, escaped);
    } else {
        snprintf(url, sizeof url, "%s/api/models/%s/%s/revision/%s", endpoint, name->owner,
                 name->model, escaped);
    }
    curl_free(escaped);
    if (curl_easy_setopt(client->curl, CURLOPT_URL, url) != CURLE_OK) return HUB_FAIL_MEMORY(error);
    return KEEL_OK;
}

keel_status hub_client_send(hub_client *client, const hub_request *request, keel_error *error) {
    HUB_TRY(set_url(client, request, error));
    int64_t furthest = resume_offset(request);
    for (int retries = 0;; retries++) {
        bool retry;
        const keel_status status = try_once(client, request, &retry, error);
        if (resume_offset(request) > furthest) {
            furthest = resume_offset(request);
            retries = 0;
        }
        if (!retry || retries == MAX_RETRIES) return status;
        if (request->sink) progress_clear(&request->sink->status);
        pause_before_retry(client, retries, error->message);
    }
}
