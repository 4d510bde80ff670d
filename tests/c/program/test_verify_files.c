/* The files that evidence is kept in: atomic writes, versioned documents and their hashes. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/testing.h"
#include "support/tiny_model.h"
#include "verify/document.h"
#include "verify/model_hashes.h"
#include "verify/receipt.h"

static const document_format FORMAT = {"keel-example", 2};

static int enter_new_folder(void **state) {
    kl_path *folder = *state = test_allocate(1, sizeof *folder);
    *folder = kl_path_join(P_tmpdir, "keel-files-XXXXXX");
    return mkdtemp(folder->text) ? chdir(folder->text) : -1;
}

static int remove_folder(void **state) {
    tiny_model_remove(*state);
    free(*state);
    return 0;
}

static void put(const char *path, const char *text) {
    keel_error error;
    assert_ok(output_write(path, OUTPUT_REPLACE, text, strlen(text), &error));
}

static void assert_holds(const char *path, const char *text) {
    char found[512] = "";
    FILE *stream = fopen(path, "r");
    assert_non_null(stream);
    assert_int_equal(fread(found, 1, sizeof found - 1, stream), strlen(text));
    fclose(stream);
    assert_string_equal(found, text);
}

static size_t count_files(void) {
    glob_t found = {0};
    glob("*", 0, NULL, &found);
    const size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void a_file_appears_whole_or_not_at_all(void **state) {
    (void)state;
    keel_error error;
    output_file file;
    put("a", "old");
    assert_ok(output_open(&file, "a", OUTPUT_REPLACE, &error));
    fputs("abandoned", file.stream);
    fflush(file.stream);
    assert_holds("a", "old");
    output_abandon(&file);
    assert_holds("a", "old");
    put("a", "new");
    assert_holds("a", "new");
    assert_int_equal(count_files(), 1);
}

static void a_new_file_overwrites_nothing(void **state) {
    (void)state;
    keel_error error;
    output_file file;
    assert_ok(output_open(&file, "a", OUTPUT_NEW, &error));
    put("a", "came first");
    assert_int_equal(output_commit(&file, &error), KEEL_BAD_FILE);
    assert_string_equal(error.message, "a exists, and will not be overwritten");
    assert_int_equal(output_open(&file, "a", OUTPUT_NEW, &error), KEEL_BAD_FILE);
    assert_holds("a", "came first");
    assert_int_equal(count_files(), 1);
}

static void only_a_regular_file_is_replaced(void **state) {
    (void)state;
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_int_equal(symlink("pipe", "link"), 0);
    assert_int_equal(output_write("pipe", OUTPUT_REPLACE, "x", 1, NULL), KEEL_BAD_FILE);
    assert_int_equal(output_write("link", OUTPUT_REPLACE, "x", 1, NULL), KEEL_BAD_FILE);
    assert_int_equal(count_files(), 2);
}

static void a_document_reads_back(void **state) {
    (void)state;
    keel_error error;
    json_t *written = document_new(FORMAT), *read;
    json_object_set_new(
        written, "rows",
        json_pack("[[o f] {so}]", document_float(0.1f), 0.1, "text", document_string("a\xff\n")));
    assert_ok(document_write("a", OUTPUT_NEW, written, &error));
    assert_holds("a", "{\n  \"format\": \"keel-example\",\n  \"version\": 2,\n  \"rows\": [\n"
                      "    [0.1,0.10000000000000001],\n"
                      "    {\n      \"text\": \"a\xef\xbf\xbd\\n\"\n    }\n  ]\n}\n");
    assert_ok(document_read("a", (document_format){FORMAT.name, 3}, &read, &error));
    assert_true(document_has_format("a", FORMAT));
    json_decref(written);
    json_decref(read);
}

static void a_bad_document_is_refused_with_its_cause(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "cut short"},
        {"{\"format\": \"keel-example\", \"vers", "cut short"},
        {"{\"format\": keel} ", "not a valid keel-example file: line 1"},
        {"\xff\xfe{", "UTF-16"},
        {"[1]", "not a keel-example file"},
        {"{\"format\": \"keel-other\", \"version\": 1}", "is a keel-other file"},
        {"{\"format\": \"keel-example\"}", "no valid version"},
        {"\xef\xbb\xbf{\"format\": \"keel-example\", \"version\": 3}", "upgrade Keel"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        keel_error error;
        json_t *document;
        put("a", cases[i][0]);
        assert_int_not_equal(document_read("a", FORMAT, &document, &error), KEEL_OK);
        if (!strstr(error.message, cases[i][1])) fail_msg("case %zu: %s", i, error.message);
    }
}

/* The expected value is the first example of FIPS 180-2. */
static void files_hash_as_the_standard_says(void **state) {
    (void)state;
    keel_error error;
    sha256 hash;
    uint64_t size;
    put("a", "abc");
    assert_ok(sha256_of_file("a", &hash, &size, &error));
    assert_string_equal(hash.text,
                        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    assert_int_equal(size, 3);
    assert_int_equal(sha256_of_file(".", &hash, &size, &error), KEEL_BAD_FILE);
}

/* The expected value is from the sha256sum pipeline in docs/receipts.md. */
static void a_split_gguf_model_has_one_hash_however_it_is_named(void **state) {
    (void)state;
    static const char *const names[] = {"m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "."};
    put(names[0], "a");
    put(names[1], "b");
    put("mmproj.gguf", "c");
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        keel_error error;
        model_hashes hashes;
        assert_ok(model_hashes_read(names[i], &hashes, &error));
        assert_string_equal(hashes.weights.text,
                            "e31b611bfa25cad7df113c6721feec788606f694069ced6d3d3f738a89d14e2a");
        model_hashes_free(&hashes);
    }
}

/* Each is alone in the folder, since the order in which a folder lists its files is not known. */
static void a_file_that_only_goes_with_a_model_is_not_hashed_as_one(void **state) {
    (void)state;
    static const char *const names[] = {"mtp-m.gguf", "eagle3-m.gguf", "dflash-m.gguf",
                                        "dspark-m.gguf", "._m.gguf"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        keel_error error;
        model_hashes hashes;
        put(names[i], "a");
        assert_int_equal(model_hashes_read(".", &hashes, &error), KEEL_BAD_FILE);
        model_hashes_free(&hashes);
        assert_int_equal(remove(names[i]), 0);
    }
}

#define IN_A_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_new_folder, remove_folder)

/* As when llama.cpp is linked into the adapter, and so loads no library of its own. */
static void a_pin_with_no_comparator_fails_a_receipt(void **state) {
    (void)state;
    sha256 pin = {0};
    memset(pin.text, 'a', SHA256_DIGITS);
    keel_error error;
    receipt *kept;
    assert_ok(receipt_start("receipt.json", "probe", 0, NULL, pin.text, &kept, &error));
    assert_int_equal(receipt_finish(kept, "identical", 0, &error), KEEL_BAD_FILE);
    assert_non_null(strstr(error.message, "--pin"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(a_file_appears_whole_or_not_at_all),
        IN_A_FOLDER(a_new_file_overwrites_nothing),
        IN_A_FOLDER(only_a_regular_file_is_replaced),
        IN_A_FOLDER(a_document_reads_back),
        IN_A_FOLDER(a_bad_document_is_refused_with_its_cause),
        IN_A_FOLDER(files_hash_as_the_standard_says),
        IN_A_FOLDER(a_split_gguf_model_has_one_hash_however_it_is_named),
        IN_A_FOLDER(a_file_that_only_goes_with_a_model_is_not_hashed_as_one),
        IN_A_FOLDER(a_pin_with_no_comparator_fails_a_receipt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
