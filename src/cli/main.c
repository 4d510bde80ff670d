#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/report.h"
#include "keel.h"
#include "openai/suggestion.h"

typedef struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} command;

static const command commands[] = {
    {"run", command_run, "stream a reply, or chat"},
    {"serve", command_serve, "serve OpenAI's and Anthropic's APIs, and a chat page"},
    {"batch", command_batch, "answer a file of OpenAI requests"},
    {"tokenize", command_tokenize, "turn text into token ids"},
    {"bench", command_bench, "measure prefill and decode speed, or a server"},
    {"gate", command_gate, "record a model's results, and check a device against them"},
    {"trace", command_trace, "list the ops and kernels of a forward pass"},
    {"diff", command_diff, "find where two traces, anchors, probes or receipts differ"},
    {"probe", command_probe, "see whether batching changes results, in any engine"},
    {"doctor", command_doctor, "check this machine's devices"},
    {"inspect", command_inspect, "describe a model"},
    {"pull", command_pull, "download a model"},
    {0},
};

static void print_help(FILE *stream) {
    fputs("Keel: LLM inference whose answers do not drift.\n\n"
          "Usage: keel COMMAND [MODEL] [arguments]\n\n",
          stream);
    for (const command *entry = commands; entry->name; entry++) {
        fprintf(stream, "  %-10s%s\n", entry->name, entry->summary);
    }
    fputs("\nMODEL is a folder, a GGUF file or a Hugging Face name (org/name, or org/name:Q4_K_M "
          "for\n"
          "GGUF). For example:\n\n"
          "  keel run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n\n"
          "'keel COMMAND --help' describes a command, and 'keel --version' gives the version.\n",
          stream);
}

static int run_command(const char *name, int argc, char **argv) {
    suggestion search = {.typed = name};
    for (const command *entry = commands; entry->name; entry++) {
        if (strcmp(entry->name, name) == 0) return entry->run(argc, argv);
        suggestion_consider(&search, entry->name);
    }
    if (search.best) {
        report("unknown command '%s'; did you mean '%s'?", name, search.best);
    } else {
        report("unknown command '%s'; see 'keel --help'", name);
    }
    return EXIT_BAD_INPUT;
}

int main(int argc, char **argv) {
    /* A closed pipe becomes a write error, which commands report like any other. */
    signal(SIGPIPE, SIG_IGN);
    if (argc < 2) {
        print_help(stderr);
        return EXIT_BAD_INPUT;
    }
    const char *name = argv[1];
    if (strcmp(name, "help") == 0 && argc > 2) {
        return run_command(argv[2], 1, (char *[]){"--help", NULL});
    }
    if (strcmp(name, "help") == 0 || strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_help(stdout);
    } else if (strcmp(name, "--version") == 0) {
        printf("keel %s\n", keel_version());
    } else {
        return run_command(name, argc - 2, argv + 2);
    }
    return flush_output() ? EXIT_OK : EXIT_FAILED;
}
