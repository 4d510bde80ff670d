#include "hub/client.h"

#include "hub/failure.h"
#include "hub/progress.h"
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
    MAX_LISTING_BYTES = 64 << 20,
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

typedef struct http_request {
    hub_client *client;
    char url[URL_SIZE];
    const char *subject; /* what is asked for, for messages */
    hub_sink *sink;      /* NULL for HEAD */
    int64_t max_length;
    bool resumable;
    keel_error *error;
    /* Of the current attempt: */
    int64_t offset; /* where the next byte of the body belongs; -1 before the first */
    keel_status sink_status;
} http_request;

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

/* The Hub describes a file in the redirect to its content, whose own ETag means something else. */
static const char *linked_header(const hub_client *client, const char *linked, const char *plain) {
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        if (*header_at(client, hop, linked)) return header_at(client, hop, linked);
    }
    return header(client, plain);
}

static bool is_described(const http_request *request) {
    return !request->sink && *header(request->client, "X-Linked-Etag") &&
           *header(request->client, "X-Linked-Size");
}

/* Stops a HEAD request short of the storage host, whose signed URLs need only allow GET. */
static size_t on_header(const char *line, size_t size, size_t count, void *context) {
    (void)line;
    return is_described(context) ? 0 : size * count;
}

static keel_status find_body_offset(http_request *request) {
    request->offset = 0;
    if (response_code(request->client) != 206) return KEEL_OK;
    char expected[48];
    request->offset = request->resumable ? request->sink->length : 0;
    snprintf(expected, sizeof expected, "bytes %" PRId64 "-", request->offset);
    if (strncmp(header(request->client, "Content-Range"), expected, strlen(expected)) == 0) {
        return KEEL_OK;
    }
    return HUB_FAIL(request->error, "%s sent the wrong part of %s", request->client->host,
                    request->subject);
}

static keel_status take_body(http_request *request, const char *data, size_t count) {
    if (request->offset < 0) HUB_TRY(find_body_offset(request));
    if ((int64_t)count > request->max_length - request->offset) {
        return HUB_FAIL(request->error, "%s sent more than %" PRId64 " bytes for %s",
                        request->client->host, request->max_length, request->subject);
    }
    HUB_TRY(request->sink->write(request->sink, request->offset, data, count, request->error));
    request->offset += (int64_t)count;
    return KEEL_OK;
}

static bool is_success(long code) {
    return code == 200 || code == 206;
}

static size_t on_body(const char *data, size_t size, size_t count, void *context) {
    http_request *request = context;
    if (!is_success(response_code(request->client))) return 0;
    request->sink_status = take_body(request, data, size * count);
    return request->sink_status == KEEL_OK ? size * count : 0;
}

static keel_status explain_refusal(const http_request *request, long code) {
    const hub_client *client = request->client;
    const hub_name *name = client->name;
    const char *kind = header(client, "X-Error-Code"), *reason = header(client, "X-Error-Message");
    const bool has_token = *client->settings.token;
    keel_error *error = request->error;
    if (strcmp(kind, "GatedRepo") == 0) {
        return HUB_FAIL(error, "the model is gated: ask for access at https://%s/%s/%s%s",
                        client->host, name->owner, name->model,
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
    const bool is_listing = request->sink && !request->resumable;
    if (strcmp(kind, "RepoNotFound") == 0 || (is_listing && (code == 401 || code == 404))) {
        return HUB_FAIL(error, "no such folder, and %s has no such model; if it is private, %s",
                        client->host, has_token ? "your token cannot read it" : "set HF_TOKEN");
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

static CURLcode perform(http_request *request) {
    CURL *curl = request->client->curl;
    const int64_t start = request->resumable ? request->sink->length : 0;
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", start);
    request->offset = -1;
    request->sink_status = KEEL_OK;
    CURLcode code = curl_easy_setopt(curl, CURLOPT_URL, request->url);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_RANGE, start ? range : NULL);
    if (!code) code = curl_easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    if (!code) code = curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    return code ? code : curl_easy_perform(curl);
}

static keel_status attempt(http_request *request, bool *retry) {
    hub_client *client = request->client;
    const CURLcode result = perform(request);
    const long code = response_code(client);
    *retry = client->unreachable = false;
    client->has_answered |= code != 0;
    HUB_TRY(request->sink_status);
    const bool is_whole = request->resumable && request->sink->length == request->max_length;
    if (is_whole || (result == CURLE_WRITE_ERROR && code < 400 && is_described(request))) {
        return KEEL_OK;
    }
    if (result != CURLE_OK && result != CURLE_WRITE_ERROR) {
        client->unreachable = true;
        *retry = may_pass(client, result);
        return HUB_FAIL(request->error, "cannot get %s from %s: %s", request->subject, client->host,
                        *client->curl_message ? client->curl_message : curl_easy_strerror(result));
    }
    if (!is_success(code)) {
        *retry = client->unreachable = code == 408 || code == 429 || code >= 500;
        return explain_refusal(request, code);
    }
    *retry = request->resumable;
    if (!request->resumable) return KEEL_OK;
    return HUB_FAIL(request->error, "%s sent only part of %s", client->host, request->subject);
}

static void pause_before_retry(const http_request *request, int retries) {
    curl_off_t asked = 0;
    curl_easy_getinfo(request->client->curl, CURLINFO_RETRY_AFTER, &asked);
    long pause_ms = (long)FIRST_PAUSE_MS << retries;
    if (asked > 0) pause_ms = 1000 * (asked < MAX_PAUSE_SECONDS ? asked : MAX_PAUSE_SECONDS);
    hub_progress_clear();
    fprintf(stderr, "Retrying in %g s: %s\n", (double)pause_ms / 1000, request->error->message);
    nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, NULL);
}

static keel_status send_request(http_request *request) {
    int64_t furthest = request->resumable ? request->sink->length : 0;
    for (int retries = 0;; retries++) {
        bool retry;
        const keel_status status = attempt(request, &retry);
        if (request->resumable && request->sink->length > furthest) {
            furthest = request->sink->length;
            retries = 0;
        }
        if (!retry || retries == MAX_RETRIES) return status;
        pause_before_retry(request, retries);
    }
}

/* The URL is the endpoint, `prefix`, the repository, `route` and `last`, which is escaped. */
static keel_status set_url(http_request *request, const char *prefix, const char *route,
                           const char *last, bool keep_slashes) {
    const hub_client *client = request->client;
    char *escaped = curl_easy_escape(client->curl, last, 0);
    if (!escaped) return HUB_FAIL_MEMORY(request->error);
    for (char *at = escaped; keep_slashes && (at = strstr(at, "%2F"));) {
        *at++ = '/';
        memmove(at, at + 2, strlen(at + 2) + 1);
    }
    snprintf(request->url, sizeof request->url, "%s%s/%s/%s/%s/%s", client->settings.endpoint,
             prefix, client->name->owner, client->name->model, route, escaped);
    curl_free(escaped);
    return KEEL_OK;
}

static keel_status send_file_request(http_request *request, const hub_file *file) {
    char route[64];
    snprintf(route, sizeof route, "resolve/%s", file->commit.id);
    request->subject = file->name;
    HUB_TRY(set_url(request, "", route, file->name, true));
    return send_request(request);
}

keel_status hub_client_describe(hub_client *client, hub_file *file, keel_error *error) {
    HUB_TRY(send_file_request(&(http_request){.client = client, .error = error}, file));
    const char *etag = linked_header(client, "X-Linked-Etag", "ETag");
    etag += strspn(etag, "W/\"");
    const size_t digits = strcspn(etag, "\"");
    snprintf(file->etag, sizeof file->etag, "%.*s", (int)digits, etag);
    if ((digits != HUB_SHA1_DIGITS && digits != HUB_SHA256_DIGITS) ||
        !hub_is_hash(file->etag, digits)) {
        return HUB_FAIL(error, "%s gave no hash (ETag) to check %s against", client->host,
                        file->name);
    }
    const char *size = linked_header(client, "X-Linked-Size", "Content-Length");
    char *end;
    file->size = strtoll(size, &end, 10);
    if (end == size || *end || file->size < 0) {
        return HUB_FAIL(error, "%s gave no size for %s", client->host, file->name);
    }
    return KEEL_OK;
}

keel_status hub_client_download(hub_client *client, const hub_file *file, hub_sink *sink,
                                keel_error *error) {
    if (sink->length == file->size) return KEEL_OK;
    http_request request = {.client = client,
                            .sink = sink,
                            .max_length = file->size,
                            .resumable = true,
                            .error = error};
    return send_file_request(&request, file);
}

/* ---- Listings ---- */

typedef struct memory_sink {
    hub_sink base;
    char *data;
} memory_sink;

static keel_status write_to_memory(hub_sink *sink, int64_t offset, const char *data, size_t count,
                                   keel_error *error) {
    memory_sink *memory = (memory_sink *)sink;
    char *grown = realloc(memory->data, (size_t)offset + count + 1);
    if (!grown) return HUB_FAIL_MEMORY(error);
    memcpy(grown + offset, data, count);
    memory->data = grown;
    sink->length = offset + (int64_t)count;
    return KEEL_OK;
}

static keel_status read_listing(const hub_client *client, const json_t *reply, hub_commit *commit,
                                json_t **files, keel_error *error) {
    const char *id = json_string_value(json_object_get(reply, "sha"));
    const json_t *siblings = json_object_get(reply, "siblings");
    if (!id || !hub_parse_commit(id, commit) || !json_is_array(siblings)) {
        return HUB_FAIL(error,
                        "%s did not answer with a commit and its files; check HF_ENDPOINT and any "
                        "proxy",
                        client->host);
    }
    *files = json_object();
    for (size_t i = 0; *files && i < json_array_size(siblings); i++) {
        const json_t *name = json_object_get(json_array_get(siblings, i), "rfilename");
        if (json_is_string(name) &&
            json_object_set_new(*files, json_string_value(name), json_null())) {
            json_decref(*files);
            *files = NULL;
        }
    }
    return *files ? KEEL_OK : HUB_FAIL_MEMORY(error);
}

keel_status hub_client_list(hub_client *client, const char *revision, hub_commit *commit,
                            json_t **files, keel_error *error) {
    char subject[HUB_NAME_MAX + 16];
    snprintf(subject, sizeof subject, "revision %s", revision);
    memory_sink body = {.base.write = write_to_memory};
    http_request request = {.client = client,
                            .subject = subject,
                            .sink = &body.base,
                            .max_length = MAX_LISTING_BYTES,
                            .error = error};
    HUB_TRY(set_url(&request, "/api/models", "revision", revision, false));
    keel_status status = send_request(&request);
    if (status == KEEL_OK) {
        json_t *reply = json_loadb(body.data, (size_t)body.base.length,
                                   JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
        status = read_listing(client, reply, commit, files, error);
        json_decref(reply);
    }
    free(body.data);
    return status;
}
