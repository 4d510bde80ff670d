#include "verify/oracle.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "verify/failure.h"

#define SCRIPT "scripts/oracle.py"

/* Well above what rounding alone does; docs/gate.md has the measurements. */
static const float FINE_TOLERANCE = 0.05F, COARSE_TOLERANCE = 1;

float oracle_default_tolerance(const keel_model *model, const char *numerics) {
    bool coarse = strcmp(numerics, "portable") != 0;
    const keel_tensor_info *tensor;
    for (size_t i = 0; (tensor = keel_model_get_tensor(model, i)); i++) {
        coarse = coarse || strchr(tensor->type, 'Q');
    }
    return coarse ? COARSE_TOLERANCE : FINE_TOLERANCE;
}

static json_t *cases_with(const anchor *oracle, const buffer *prompt) {
    return json_object_getn(oracle->by_prompt, prompt->data, prompt->length);
}

keel_status oracle_read(const char *path, anchor *oracle, keel_error *error) {
    VERIFY_TRY(anchor_read_document(path, ORACLE_FORMAT, oracle, error));
    oracle->by_prompt = json_object();
    for (size_t i = 0; i < case_count(oracle); i++) {
        const buffer *prompt = &case_at(oracle, i)->prompt;
        if (!cases_with(oracle, prompt)) {
            json_object_setn_new_nocheck(oracle->by_prompt, prompt->data, prompt->length,
                                         json_array());
        }
        if (json_array_append_new(cases_with(oracle, prompt), json_integer((json_int_t)i)) != 0) {
            return VERIFY_FAIL_MEMORY(error);
        }
    }
    return KEEL_OK;
}

/* A token that the oracle does not list is at most as likely as the last that it does. */
static void compare_token(oracle_error *worst, size_t position, keel_token_logprob ours) {
    const scored_token *theirs = token_at(worst->scores, position);
    float logprob;
    const float nats = find_logprob(theirs, ours.token, &logprob)
                           ? fabsf(ours.logprob - logprob)
                           : ours.logprob - theirs->top[theirs->top_count - 1].logprob;
    if (nats <= worst->nats) return;
    worst->nats = isnan(nats) ? INFINITY : nats;
    worst->position = position;
    worst->token = ours.token;
}

static size_t positions_in_common(const buffer *a, const buffer *b) {
    const size_t parting = first_token_difference(a, b);
    if (parting == NOWHERE) return token_count(a);
    return token_at(a, parting) && token_at(b, parting) ? parting + 1 : parting;
}

oracle_error oracle_compare(const anchor *oracle, const buffer *prompt, const buffer *tokens) {
    oracle_error worst = {0};
    const json_t *indices = cases_with(oracle, prompt);
    for (size_t i = 0; i < json_array_size(indices); i++) {
        const anchor_case *candidate =
            case_at(oracle, (size_t)json_integer_value(json_array_get(indices, i)));
        const size_t covered = positions_in_common(&candidate->tokens, tokens);
        if (covered > worst.covered) {
            worst = (oracle_error){.scores = &candidate->tokens, .covered = covered};
        }
    }
    for (size_t position = 0; position < worst.covered; position++) {
        const scored_token *ours = token_at(tokens, position);
        if (!ours->top_count) continue;
        compare_token(&worst, position, (keel_token_logprob){ours->token, ours->logprob});
        for (int32_t i = 0; i < ours->top_count; i++) compare_token(&worst, position, ours->top[i]);
    }
    return worst;
}

void oracle_describe(buffer *text, const char *owner, size_t case_index, const oracle_error *error,
                     float tolerance) {
    buffer_format(text,
                  "At case %zu, position %zu, %s logprob of token %d is %.3g nat from the "
                  "oracle's; rounding explains %g.\n",
                  case_index, error->position, owner, error->token, (double)error->nats,
                  (double)tolerance);
}

void write_shell_word(buffer *text, const char *word) {
    static const char PLAIN[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:@+,";
    if (word[0] && !word[strspn(word, PLAIN)]) {
        buffer_format(text, " %s", word);
        return;
    }
    buffer_text(text, " '");
    for (; *word; word++) {
        buffer_format(text, *word == '\'' ? "'\\%c'" : "%c", *word);
    }
    buffer_text(text, "'");
}

/* It lies beside the program's folder: under an installation's prefix, or in a checkout. */
static bool find_script(char script[PATH_MAX]) {
    static const char *const PLACES[] = {KEEL_DATA_FROM_PROGRAM "/keel", ".."};
    char program[PATH_MAX], guess[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", program)) return false;
    *strrchr(program, '/') = '\0';
    for (size_t i = 0; i < sizeof PLACES / sizeof *PLACES; i++) {
        snprintf(guess, sizeof guess, "%s/%s/" SCRIPT, program, PLACES[i]);
        if (realpath(guess, script)) return true;
    }
    return false;
}

void oracle_write_program(buffer *text) {
    char script[PATH_MAX], nearby[PATH_MAX];
    const bool found = find_script(script);
    const bool is_nearby = found && realpath(SCRIPT, nearby) && strcmp(script, nearby) == 0;
    buffer_text(text, "python");
    write_shell_word(text, is_nearby ? SCRIPT : found ? script : "KEEL_SOURCE/" SCRIPT);
}

oracle_output oracle_choose_output(const char *extension) {
    oracle_output output;
    struct stat file;
    snprintf(output.name, sizeof output.name, "oracle.%s", extension);
    for (int number = 2; lstat(output.name, &file) == 0; number++) {
        snprintf(output.name, sizeof output.name, "oracle-%d.%s", number, extension);
    }
    return output;
}
