#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/report.h"
#include "hub/hub.h"

static const char description[] =
    "Downloads a model into the Hugging Face cache, or brings it up to date, and prints its\n"
    "path. MODEL is org/name, or org/name:Q4_K_M for one quantization of a GGUF repository.\n"
    "Add @revision for a branch, tag or commit.\n"
    "\n"
    "Environment:\n"
    "  HF_TOKEN        an access token, for gated and private models\n"
    "  HF_HUB_CACHE    the cache (default: $HF_HOME/hub, or ~/.cache/huggingface/hub)\n"
    "  HF_ENDPOINT     a mirror to use in place of https://huggingface.co\n"
    "  HF_HUB_OFFLINE  1 to use only the cache\n";

static const flag pull_flags[] = {
    {"no-update", NULL, flag_off, 0, "keep a cached revision, as the other commands do"},
    {0},
};

int command_pull(int argc, char **argv) {
    bool update = true;
    const command_syntax syntax = {.name = "pull",
                                   .operands = {"MODEL"},
                                   .description = description,
                                   .groups = {{"Options", pull_flags, &update}}};
    const char *model;
    parse_arguments(&syntax, argc, argv, &model);
    char *path;
    keel_error error;
    keel_status status = (update ? hub_pull : hub_resolve)(model, &path, &error);
    if (status != KEEL_OK) return report_error(&error);
    puts(path);
    free(path);
    return flush_output() ? EXIT_OK : EXIT_FAILED;
}
