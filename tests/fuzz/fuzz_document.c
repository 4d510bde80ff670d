/* The input is an anchor, another engine's tokens, an oracle, a trace, a receipt or a probe record.
 * It is compared with the committed sample of its kind. An anchor must survive
 * being written again. */
#include "fuzz.h"
#include "verify/anchor_diff.h"
#include "verify/oracle.h"
#include "verify/probe_record.h"
#include "verify/trace_diff.h"

#define SAMPLES TESTS "/formats/v1/"

static anchor sample_anchor;
static trace sample_trace;

static void seed_json(json_t *document) {
    char *text = json_dumps(document, JSON_COMPACT);
    fuzz_seed(text, strlen(text));
    free(text);
}

void fuzz_set_up(void) {
    static const char *const samples[] = {SAMPLES "anchor.json", SAMPLES "oracle.json",
                                          SAMPLES "trace.json", SAMPLES "receipt.json",
                                          SAMPLES "receipt.probe.json"};
    static const char tokens[] = "{\"prompt\": [1, 2], \"token_ids\": [3, 4]}\n"
                                 "\n{\"prompt\": [1], \"token_ids\": [5]}\n";
    for (size_t i = 0; i < KL_COUNT(samples); i++) fuzz_seed_file(samples[i]);
    fuzz_seed(tokens, strlen(tokens));
    keel_error error;
    FUZZ_MUST(anchor_read(SAMPLES "anchor.json", &sample_anchor, &error));
    FUZZ_MUST(trace_read(SAMPLES "trace.npz", &sample_trace, &error));
    seed_json(sample_trace.document);
    const kl_buffer logits = fuzz_read(SAMPLES "receipt.probe.json.f32");
    fuzz_write("receipt.probe.json.f32", logits.data, logits.length);
    free(logits.data);
}

typedef keel_status comparison(const char *const paths[2], heat_map *map, finding *found,
                               keel_error *error);

static keel_status compare_traces(const char *const paths[2], heat_map *map, finding *found,
                                  keel_error *error) {
    return trace_diff(paths, -1, map, found, error);
}

static keel_status compare_receipts(const char *const paths[2], heat_map *map, finding *found,
                                    keel_error *error) {
    (void)map;
    return receipt_pair(paths[0], paths[1], found, error);
}

static keel_status compare_probes(const char *const paths[2], heat_map *map, finding *found,
                                  keel_error *error) {
    (void)map;
    return probe_compare(paths[0], paths[1], found, error);
}

static void compare(comparison *how, const char *first, const char *second) {
    heat_map map = {0};
    finding found = {0};
    keel_error error;
    if (fuzz_succeeded(how((const char *[]){first, second}, &map, &found, &error), &error)) {
        buffer text = {0};
        document_print(&text, found.json);
        assert(fuzz_is_json(text.data, text.length));
        buffer_free(&text);
        const kl_path page = fuzz_path("map.html");
        if (map.row_title) FUZZ_MUST(heat_map_write(&map, page.text, found.text.data, &error));
    }
    heat_map_free(&map);
    finding_free(&found);
}

/* `way` picks the input as the first file, the second or both. */
static void compare_with(comparison *how, const char *path, const char *sample, size_t way) {
    compare(how, way % 3 == 0 ? sample : path, way % 3 == 1 ? sample : path);
}

static void write_and_read_again(const anchor *first) {
    keel_error error;
    const kl_path path = fuzz_path("again.json");
    anchor second;
    FUZZ_MUST(anchor_write(first, path.text, OUTPUT_REPLACE, &error));
    FUZZ_MUST(anchor_read(path.text, &second, &error));
    assert(case_count(&second) == case_count(first));
    for (size_t i = 0; i < case_count(first); i++) {
        assert(same_bytes(&case_at(first, i)->prompt, &case_at(&second, i)->prompt));
        assert(first_difference(&case_at(first, i)->tokens, &case_at(&second, i)->tokens) ==
               NOWHERE);
    }
    anchor_free(&second);
}

static void use_anchor(const char *path, size_t way) {
    keel_error error;
    anchor read;
    if (fuzz_succeeded(anchor_read(path, &read, &error), &error)) {
        if (read.document) write_and_read_again(&read);
        compare_with(anchor_diff, path, SAMPLES "anchor.json", way);
    }
    anchor_free(&read);
}

static void use_oracle(const char *path) {
    keel_error error;
    anchor read;
    if (fuzz_succeeded(oracle_read(path, &read, &error), &error)) {
        const anchor_case *first = case_at(&sample_anchor, 0);
        oracle_compare(&read, &first->prompt, &first->tokens);
    }
    anchor_free(&read);
}

/* A trace is also put in an archive, with those of the sample's values that it names. */
static void use_trace(const char *path, size_t way) {
    keel_error error;
    trace read;
    if (fuzz_succeeded(trace_read(path, &read, &error), &error)) {
        compare_with(compare_traces, path, SAMPLES "trace.json", way);
        const kl_path archive = fuzz_write("trace.npz", "", 0);
        FILE *stream = fopen(archive.text, "wb");
        trace with_values = sample_trace;
        with_values.document = read.document;
        FUZZ_MUST(trace_write(&with_values, stream, &error));
        fclose(stream);
        compare_with(compare_traces, archive.text, SAMPLES "trace.npz", way);
    }
    trace_free(&read);
}

static bool mentions(const char *data, size_t size, document_format format) {
    return memmem(data, size, format.name, strlen(format.name)) != NULL;
}

void fuzz_one(const char *data, size_t size) {
    const kl_path file = fuzz_write("receipt.probe.json", data, size);
    if (mentions(data, size, TRACE_FORMAT)) {
        use_trace(file.text, size);
    } else if (mentions(data, size, ORACLE_FORMAT)) {
        use_oracle(file.text);
    } else if (mentions(data, size, RECEIPT_FORMAT)) {
        compare_with(compare_receipts, file.text, SAMPLES "receipt.json", size);
    } else if (mentions(data, size, PROBE_FORMAT)) {
        compare_with(compare_probes, file.text, SAMPLES "receipt.probe.json", size);
    } else {
        use_anchor(file.text, size);
    }
}
