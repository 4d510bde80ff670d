#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/evidence.h"
#include "cli/report.h"
#include "verify/anchor_diff.h"
#include "verify/probe_record.h"
#include "verify/trace_diff.h"

typedef struct diff_settings {
    const char *html;
    float tolerance; /* negative for the default */
    bool json;
} diff_settings;

static const flag diff_flags[] = {
    {"html", "FILE", flag_text, offsetof(diff_settings, html),
     "draw a map of the error by layer and position"},
    {"tolerance", "X", flag_number, offsetof(diff_settings, tolerance),
     "for traces: the relative error of a row that passes"},
    {"json", NULL, flag_on, offsetof(diff_settings, json), "print one JSON object"},
    {0},
};

typedef enum file_kind { TOKENS, TRACE, PROBE, RECEIPT } file_kind;

static const char *const KIND_NAMES[] = {"an anchor or a file of tokens", "a trace",
                                         "a probe record", "a receipt"};

static file_kind kind_of(const char *path) {
    if (is_trace_file(path)) return TRACE;
    if (document_has_format(path, PROBE_FORMAT)) return PROBE;
    return document_has_format(path, RECEIPT_FORMAT) ? RECEIPT : TOKENS;
}

static bool find_kind(const char *const paths[2], const diff_settings *settings, file_kind *kind) {
    for (size_t i = 0; i < 2; i++) {
        if (access(paths[i], R_OK) == 0) continue;
        report("cannot read %s: %s", paths[i], strerror(errno));
        return false;
    }
    *kind = kind_of(paths[0]);
    if (kind_of(paths[1]) != *kind) {
        const bool first_is_known = *kind != TOKENS;
        report("%s is %s, and %s is not", paths[!first_is_known],
               KIND_NAMES[kind_of(paths[!first_is_known])], paths[first_is_known]);
    } else if (settings->tolerance >= 0 && *kind != TRACE) {
        report("--tolerance is for traces");
    } else if (settings->html && *kind != TRACE && *kind != TOKENS) {
        report("--html draws traces and anchors, not %s", KIND_NAMES[*kind]);
    } else {
        return true;
    }
    return false;
}

static keel_status compare(file_kind kind, const char *const paths[2], float tolerance,
                           heat_map *map, finding *found, keel_error *error) {
    switch (kind) {
    case TRACE: return trace_diff(paths, tolerance, map, found, error);
    case PROBE: return probe_compare(paths[0], paths[1], found, error);
    case RECEIPT: return receipt_pair(paths[0], paths[1], found, error);
    default: return anchor_diff(paths, map, found, error);
    }
}

int command_diff(int argc, char **argv) {
    diff_settings settings = {.tolerance = -1};
    const command_syntax syntax = {
        .name = "diff",
        .operands = {"A", "B"},
        .description =
            "Says where two files first differ, and by how much. They are two traces, two anchors\n"
            "or files of tokens, two probe records, or two receipts. No model is needed. The exit\n"
            "status is 1 if they differ.\n",
        .groups = {{"Options", diff_flags, &settings}},
    };
    const char *paths[2];
    parse_arguments(&syntax, argc, argv, paths);
    file_kind kind;
    if (!find_kind(paths, &settings, &kind)) return EXIT_BAD_INPUT;

    heat_map map = {0};
    finding found = {0};
    keel_error error;
    keel_status status = compare(kind, paths, settings.tolerance, &map, &found, &error);
    if (status == KEEL_OK && settings.html && !found.text.failed) {
        status = heat_map_write(&map, settings.html, found.text.data, &error);
    }
    heat_map_free(&map);
    if (status == KEEL_OK) return print_finding(&found, settings.json);
    finding_free(&found);
    return report_error(&error);
}
