#include "server/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool is_allowed(const json_t *allowed, const char *name) {
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        const char *entry = json_string_value(json_array_get(allowed, i));
        if (strcmp(entry, "*") == 0 || strcasecmp(entry, name) == 0) return true;
    }
    return false;
}

/* What follows `prefix`, in any case, or NULL if the text does not start with it. */
static const char *after_prefix(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* Nobody can register a name under .localhost or .internal, as in host.docker.internal. */
static bool is_local_name(const char *name) {
    struct in_addr address;
    const char *dot = strrchr(name, '.'), *last_label = dot ? dot + 1 : name;
    return name[0] == '[' || inet_pton(AF_INET, name, &address) == 1 ||
           strcasecmp(last_label, "localhost") == 0 || strcasecmp(last_label, "internal") == 0;
}

bool check_host(const server_options *options, bool on_loopback, const http_request *request,
                openai_error *error) {
    const char *host = request->headers[HTTP_HOST];
    bool checked = options->allowed_hosts || (on_loopback && !options->api_key);
    if (!host || !checked) return true;
    char name[256];
    size_t length = strcspn(host, ":");
    snprintf(name, sizeof name, "%.*s", (int)length, host);
    if (length < sizeof name && (is_local_name(name) || strcasecmp(name, options->host) == 0 ||
                                 is_allowed(options->allowed_hosts, name))) {
        return true;
    }
    return openai_fail(error, OPENAI_FORBIDDEN, NULL,
                       "the host %s is not allowed; the server's --allowed-hosts can add it", name);
}

static bool is_own_origin(const char *origin, const char *host) {
    const char *authority = after_prefix(origin, "http://");
    if (!authority) authority = after_prefix(origin, "https://"); /* behind a proxy */
    return host && authority && strcasecmp(authority, host) == 0;
}

bool check_origin(const server_options *options, const http_request *request, openai_error *error) {
    const char *origin = request->headers[HTTP_ORIGIN];
    if (!origin || is_own_origin(origin, request->headers[HTTP_HOST]) ||
        is_allowed(options->allowed_origins, origin)) {
        return true;
    }
    return openai_fail(
        error, OPENAI_FORBIDDEN, NULL,
        "the origin %.256s is not allowed; the server's --allowed-origins can add it", origin);
}

/* Digests are compared, so the time shows neither a matching prefix nor a matching length. */
static bool is_same_secret(const char *given, const char *secret) {
    unsigned char digests[2][SHA256_DIGEST_LENGTH];
    return SHA256((const unsigned char *)given, strlen(given), digests[0]) &&
           SHA256((const unsigned char *)secret, strlen(secret), digests[1]) &&
           CRYPTO_memcmp(digests[0], digests[1], SHA256_DIGEST_LENGTH) == 0;
}

bool check_api_key(const server_options *options, const http_request *request,
                   openai_error *error) {
    if (!options->api_key) return true;
    const char *authorization = request->headers[HTTP_AUTHORIZATION];
    const char *key = authorization ? after_prefix(authorization, "Bearer ") : NULL;
    const char *anthropic_key = request->headers[HTTP_API_KEY];
    if (anthropic_key && is_same_secret(anthropic_key, options->api_key)) return true;
    if (!key) key = anthropic_key;
    if (!key) {
        return openai_fail(error, OPENAI_INVALID_API_KEY, NULL,
                           "this server needs an API key, as in Authorization: Bearer KEY");
    }
    return is_same_secret(key + strspn(key, " "), options->api_key) ||
           openai_fail(error, OPENAI_INVALID_API_KEY, NULL, "the API key is wrong");
}
