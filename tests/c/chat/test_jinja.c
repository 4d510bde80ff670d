/* The engine's limits, and its safety on broken templates. The Python tests check what it prints.
 */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/file.h"
#include "base/sizes.h"
#include "support/testing.h"
#include "text/chat/json_value.h"
#include "text/jinja/jinja.h"
#include "text/utf8.h"

static const kl_run_limits small = {
    .steps = 1000000, .memory = 8 << 20, .text = 1 << 20, .depth = 100};

enum { MAX_CASES = 256 };

/* The lines of a file of templates, less its comments. */
typedef struct cases {
    char *text;
    const char *lines[MAX_CASES];
    size_t count;
} cases;

typedef struct fixture {
    char *variables;
    cases renders, fails;
} fixture;

static char *read_file(const char *name) {
    keel_error error;
    kl_mapping mapping;
    assert_ok(kl_mapping_open(kl_path_join(TEMPLATES, name).text, &mapping, &error));
    char *text = memcpy(test_allocate(mapping.size + 1, 1), mapping.data, mapping.size);
    kl_mapping_close(&mapping);
    return text;
}

static void read_cases(const char *name, cases *list) {
    char *rest = list->text = read_file(name);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        assert_true(list->count < MAX_CASES);
        if (*line && *line != '#') list->lines[list->count++] = line;
    }
    assert_true(list->count > 0);
}

static int set_up(void **state) {
    fixture *files = *state = test_allocate(1, sizeof *files);
    files->variables = read_file("variables.json");
    read_cases("renders.txt", &files->renders);
    read_cases("fails.txt", &files->fails);
    return 0;
}

static int tear_down(void **state) {
    fixture *files = *state;
    free(files->variables);
    free(files->renders.text);
    free(files->fails.text);
    free(files);
    return 0;
}

typedef struct attempt {
    const char *variables; /* JSON */
    kl_jinja *jinja;
    kl_string output;
} attempt;

static void render(kl_run *run, void *argument) {
    attempt *job = argument;
    json_error_t cause;
    const kl_value variables =
        kl_value_parse_json(run, job->variables, strlen(job->variables), 0, &cause);
    assert_int_equal(variables.kind, KL_DICT);
    job->output = kl_jinja_render(run, job->jinja, variables.dict);
}

typedef struct outcome {
    keel_status status;
    keel_error error;
    size_t length, steps, memory;
} outcome;

static outcome try_template(const char *source, const char *variables, kl_run_limits limits) {
    outcome result = {0};
    attempt job = {.variables = variables};
    result.status = kl_jinja_compile(source, strlen(source), &job.jinja, &result.error);
    if (result.status != KEEL_OK) return result;
    kl_run run = {.limits = limits};
    result.status = kl_run_guard(&run, render, &job);
    const size_t length = job.output.length;
    assert_int_equal(kl_utf8_valid_length(job.output.bytes, length), length);
    for (size_t i = 0; i < length; i++) assert_true(kl_string_origin(job.output, i) <= 1);
    result = (outcome){result.status, run.error, length, run.steps, run.memory};
    kl_run_release(&run);
    kl_jinja_destroy(job.jinja);
    return result;
}

static void expect_refusal(const char *source, const char *words) {
    const outcome result = try_template(source, "{}", small);
    if (result.status == KEEL_OK || !strstr(result.error.message, words)) {
        fail_msg("%.100s: expected \"%s\", got \"%s\"", source, words, result.error.message);
    }
}

static void every_case_renders_or_fails_as_listed(void **state) {
    const fixture *files = *state;
    for (size_t i = 0; i < files->renders.count; i++) {
        const char *source = files->renders.lines[i];
        if (strstr(source, "⏎")) continue;
        const outcome result = try_template(source, files->variables, small);
        if (result.status != KEEL_OK) fail_msg("%s: %s", source, result.error.message);
    }
    for (size_t i = 0; i < files->fails.count; i++) {
        const outcome result = try_template(files->fails.lines[i], files->variables, small);
        assert_int_not_equal(result.status, KEEL_OK);
        assert_memory_equal(result.error.message, "line 1: ", strlen("line 1: "));
    }
}

static void runaway_templates_meet_a_limit(void **state) {
    (void)state;
    expect_refusal("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                   "1000000 steps");
    expect_refusal("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(20) }}",
                   "steps");
    expect_refusal("{% set s = 'a' * 99999 %}{% for a in range(999) %}{{ 'b' in s }}{% endfor %}",
                   "steps");
    expect_refusal(
        "{% set ns = namespace(a=[], b=[]) %}{% for i in range(60) %}"
        "{% set ns.a, ns.b = [ns.a, ns.a], [ns.b, ns.b] %}{% endfor %}{{ ns.a == ns.b }}",
        "steps");
    expect_refusal("{{ 'a' * 2 ** 62 }}", "1 MiB of text");
    expect_refusal("{% for a in range(99999) %}01234567890123456789{% endfor %}", "MiB of text");
    expect_refusal("{{ [[1]]|tojson(indent=2 ** 40) }}", "MiB of text");
    expect_refusal("{{ [1] * 2 ** 62 }}", "8 MiB of memory");
    expect_refusal("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "100 levels");
    expect_refusal("{% set ns = namespace(a=[]) %}{% for i in range(999) %}{% set ns.a = [ns.a] %}"
                   "{% endfor %}{{ ns.a|tojson }}",
                   "100 levels");
}

static void expect_repetition_refused(const char *start, const char *piece, size_t times,
                                      const char *end, const char *words) {
    kl_buffer source = {0};
    kl_buffer_append(&source, start, strlen(start));
    for (size_t i = 0; i < times; i++) kl_buffer_append(&source, piece, strlen(piece));
    assert_true(kl_buffer_append(&source, end, strlen(end)));
    expect_refusal(source.data, words);
    free(source.data);
}

static void deep_or_long_templates_meet_a_limit(void **state) {
    (void)state;
    const char *const nested[] = {"(", "[", "-", "not ", "f(", "a[", "1 if 1 else "};
    for (size_t i = 0; i < KL_COUNT(nested); i++) {
        expect_repetition_refused("{{ ", nested[i], 5000, "1 }}", "levels");
    }
    const char *const chained[] = {"+ 1", "|abs", " or 1", ".a", " if 1"};
    for (size_t i = 0; i < KL_COUNT(chained); i++) {
        expect_repetition_refused("{{ a", chained[i], 5000, " }}", "levels");
    }
    expect_repetition_refused("", "{% if 1 %}", 5000, "", "levels");
    expect_repetition_refused("{% set ", "(", 5000, "%}", "levels");
    expect_repetition_refused("{% filter trim", "|trim", 5000, " %}{% endfilter %}", "levels");
    expect_repetition_refused("{{ dict(", "1, ", 5000, ") }}", "arguments");
    expect_repetition_refused("", "0123456789", 110000, "", "limit of 1 MiB");
}

static void integers_do_not_wrap(void **state) {
    (void)state;
    expect_refusal("{{ 9223372036854775808 }}", "64 bits");
    expect_refusal("{{ 9223372036854775807 + 1 }}", "64 bits");
    expect_refusal("{{ (-9223372036854775807 - 1) // -1 }}", "64 bits");
    expect_refusal("{{ (-9223372036854775807 - 1)|abs }}", "64 bits");
    expect_refusal("{{ 1e300|int }}", "64 bits");
    expect_refusal("{{ range(-9223372036854775807, 9223372036854775807) }}", "items in a range");
    const char *extremes = "{% set n = -9223372036854775807 - 1 %}{{ 'abc'[n:-(n + 1)] }}"
                           "{{ 'abc'[::n] }}{{ 'abc'[n] }}{{ range(1, n, n)|length }}";
    assert_int_equal(try_template(extremes, "{}", small).length, strlen("abcc2"));
}

static void building_a_prompt_in_a_variable_is_linear(void **state) {
    (void)state;
    const char *source = "{% set ns = namespace(text='', all=[]) %}{% for i in range(n) %}"
                         "{% set ns.text = ns.text + 'a message' ~ i + '\n' %}"
                         "{% set ns.all = ns.all + [i] %}{% endfor %}{{ ns.text }}";
    const outcome half = try_template(source, "{\"n\": 4000}", small);
    const outcome whole = try_template(source, "{\"n\": 8000}", small);
    assert_int_equal(whole.status, KEEL_OK);
    assert_true(whole.steps < half.steps * 5 / 2);
    assert_true(whole.memory < half.memory * 5 / 2);
}

static void inner_loops_take_no_memory(void **state) {
    (void)state;
    const char *source = "{% macro m(a) %}{% set b = a %}{% endmacro %}{% for i in range(n) %}"
                         "{% if d.get(i) in [1, 2] or m(i) %}{% endif %}{% endfor %}";
    const outcome few = try_template(source, "{\"n\": 10, \"d\": {}}", small);
    const outcome many = try_template(source, "{\"n\": 10000, \"d\": {}}", small);
    assert_int_equal(many.status, KEEL_OK);
    assert_int_equal(many.memory, few.memory);
}

/* Stops a rendering at every point in turn, for the sanitizers to look at what is left. */
static void any_step_may_be_the_last(void **state) {
    const fixture *files = *state;
    const char *source = "{% for p in people|sort(attribute='name') if p.age %}{{ p|tojson }}"
                         "{% endfor %}";
    kl_run_limits limits = small;
    const size_t needed = try_template(source, files->variables, limits).steps;
    for (limits.steps = 0; limits.steps <= needed; limits.steps++) {
        assert_int_equal(try_template(source, files->variables, limits).status,
                         limits.steps < needed ? KEEL_INVALID_ARGUMENT : KEEL_OK);
    }
}

static size_t random_below(uint64_t *seed, size_t bound) {
    return (size_t)(test_random(seed) % bound);
}

/* The start of a word or a symbol, so that many mutants still parse. */
static const char *random_place(uint64_t *seed, const char *text) {
    const char *place = text + random_below(seed, strlen(text));
    return random_below(seed, 4) ? place + strcspn(place, " |.([,") : place;
}

static void mutants_fail_cleanly(void **state) {
    enum { MUTANTS = 10000 };
    const fixture *files = *state;
    uint64_t seed = 1;
    size_t rendered = 0, failed_late = 0;
    for (int i = 0; i < MUTANTS; i++) {
        const char *host = files->renders.lines[random_below(&seed, files->renders.count)];
        const cases *donors = i % 2 ? &files->renders : &files->fails;
        const char *cut = random_place(&seed, host);
        const char *graft = random_place(&seed, donors->lines[random_below(&seed, donors->count)]);
        const size_t removed = *cut && i % 3 ? 1 + strcspn(cut + 1, " |.([,)]") : 0;
        kl_buffer mutant = {0};
        kl_buffer_append(&mutant, host, (size_t)(cut - host));
        kl_buffer_append(&mutant, graft, *graft ? 1 + strcspn(graft + 1, " |.,") : 0);
        assert_true(kl_buffer_append(&mutant, cut + removed, strlen(cut + removed)));
        const outcome result = try_template(mutant.data, files->variables, small);
        if (result.status != KEEL_OK) assert_memory_equal(result.error.message, "line ", 5);
        rendered += result.status == KEEL_OK;
        failed_late += result.status == KEEL_INVALID_ARGUMENT;
        free(mutant.data);
    }
    assert_true(rendered > MUTANTS / 10);
    assert_true(failed_late > MUTANTS / 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_case_renders_or_fails_as_listed),
        cmocka_unit_test(runaway_templates_meet_a_limit),
        cmocka_unit_test(deep_or_long_templates_meet_a_limit),
        cmocka_unit_test(integers_do_not_wrap),
        cmocka_unit_test(building_a_prompt_in_a_variable_is_linear),
        cmocka_unit_test(inner_loops_take_no_memory),
        cmocka_unit_test(any_step_may_be_the_last),
        cmocka_unit_test(mutants_fail_cleanly),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
