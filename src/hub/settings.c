#include "hub/settings.h"

#include "hub/failure.h"

#include <ctype.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum { DEFAULT_STALL_SECONDS = 30, MAX_STALL_SECONDS = 86400 };

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* `name` if that variable is set, else `other`. */
static const char *first_set(const char *name, const char *other) {
    return variable(name) ? name : other;
}

static bool is_true(const char *name) {
    const char *value = variable(name);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

const char *hub_offline_variable(void) {
    const char *name = first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    return is_true(name) ? name : NULL;
}

/* ---- Paths ---- */

static const char *home_folder(void) {
    if (variable("HOME")) return variable("HOME");
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : NULL;
}

/* If `*text` starts with $NAME or ${NAME} and that variable is set, moves past it and gives its
 * value. */
static const char *take_variable(const char **text) {
    char name[128];
    int length = 0;
    if (sscanf(*text, "${%127[A-Za-z0-9_]}%n", name, &length) != 1) {
        sscanf(*text, "$%127[A-Za-z0-9_]%n", name, &length);
    }
    const char *value = length ? getenv(name) : NULL;
    if (value) *text += length;
    return value;
}

static bool append(char path[HUB_SETTING_SIZE], const char *text, size_t length) {
    const size_t used = strlen(path);
    if (used + length >= HUB_SETTING_SIZE) return false;
    memcpy(path + used, text, length);
    path[used + length] = '\0';
    return true;
}

/* Joins two parts, expanding ~ and variables in the first: no shell has done so for a value that
 * comes from a Dockerfile or a service unit. */
static keel_status expand_path(const char *start, const char *end, char path[HUB_SETTING_SIZE],
                               keel_error *error) {
    const char *rest = start;
    bool fits = true;
    path[0] = '\0';
    if (rest[0] == '~' && (rest[1] == '/' || !rest[1])) {
        const char *home = home_folder();
        if (!home) return HUB_FAIL(error, "there is no home folder to keep models in; set HF_HOME");
        fits = append(path, home, strlen(home));
        rest++;
    }
    while (fits && *rest) {
        const char *value = take_variable(&rest);
        fits = value ? append(path, value, strlen(value)) : append(path, rest++, 1);
    }
    if (fits && append(path, end, strlen(end))) return KEEL_OK;
    return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT, "the path %.100s... is too long", start);
}

/* The path that the variable `name` holds or, without it, `entry` in Hugging Face's home folder. */
static keel_status find_path(const char *name, const char *entry, char path[HUB_SETTING_SIZE],
                             keel_error *error) {
    if (variable(name)) return expand_path(variable(name), "", path, error);
    char end[32];
    snprintf(end, sizeof end, "%s/%s", variable("HF_HOME") ? "" : "/huggingface", entry);
    const char *start = variable(first_set("HF_HOME", "XDG_CACHE_HOME"));
    return expand_path(start ? start : "~/.cache", end, path, error);
}

keel_status hub_cache_folder(char folder[HUB_SETTING_SIZE], keel_error *error) {
    return find_path(first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", folder, error);
}

/* ---- The connection ---- */

/* A token goes into a header, so it must be one printable word. Messages never quote it. */
static keel_status clean_token(const char *text, size_t length, const char *source,
                               char token[HUB_SETTING_SIZE], keel_error *error) {
    bool valid = length < HUB_SETTING_SIZE;
    const char *end = text + length;
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3;
    while (text < end && isspace((unsigned char)*text)) text++;
    while (text < end && isspace((unsigned char)end[-1])) end--;
    for (const char *at = text; at < end; at++) valid = valid && isgraph((unsigned char)*at);
    if (!valid) {
        return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                           "%s must hold only an access token: one word of plain ASCII text",
                           source);
    }
    snprintf(token, HUB_SETTING_SIZE, "%.*s", (int)(end - text), text);
    return KEEL_OK;
}

static keel_status read_token(char token[HUB_SETTING_SIZE], keel_error *error) {
    token[0] = '\0';
    if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return KEEL_OK;
    const char *name = first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    const char *value = variable(name);
    if (value) return clean_token(value, strlen(value), name, token, error);

    char path[HUB_SETTING_SIZE], text[HUB_SETTING_SIZE];
    HUB_TRY(find_path("HF_TOKEN_PATH", "token", path, error));
    FILE *file = fopen(path, "re");
    if (!file) return KEEL_OK; /* In a shared HF_HOME it may be someone else's, and private. */
    const size_t length = fread(text, 1, sizeof text, file);
    fclose(file);
    return clean_token(text, length, path, token, error);
}

static keel_status read_endpoint(char endpoint[HUB_SETTING_SIZE], keel_error *error) {
    const char *url = variable("HF_ENDPOINT");
    if (!url) url = "https://huggingface.co";
    size_t length = strlen(url);
    if ((strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0) ||
        length >= HUB_SETTING_SIZE) {
        return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                           "HF_ENDPOINT must be a URL that starts with https:// or http://");
    }
    while (url[length - 1] == '/') length--;
    snprintf(endpoint, HUB_SETTING_SIZE, "%.*s", (int)length, url);
    return KEEL_OK;
}

static keel_status read_stall_seconds(long *seconds, keel_error *error) {
    const char *text = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    char *end = NULL;
    *seconds = text ? strtol(text, &end, 10) : 0;
    if ((end && *end) || *seconds < 0) {
        return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                           "HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds");
    }
    if (*seconds == 0) *seconds = DEFAULT_STALL_SECONDS;
    if (*seconds > MAX_STALL_SECONDS) *seconds = MAX_STALL_SECONDS;
    return KEEL_OK;
}

keel_status hub_read_connection_settings(hub_connection_settings *settings, keel_error *error) {
    settings->ca_file =
        variable(first_set("REQUESTS_CA_BUNDLE", first_set("CURL_CA_BUNDLE", "SSL_CERT_FILE")));
    settings->ca_folder = variable("SSL_CERT_DIR");
    HUB_TRY(read_endpoint(settings->endpoint, error));
    HUB_TRY(read_stall_seconds(&settings->stall_seconds, error));
    return read_token(settings->token, error);
}
