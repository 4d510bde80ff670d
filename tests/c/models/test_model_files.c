/* Finding a model's files, and refusing damaged ones. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "models/checkpoint.h"
#include "models/model.h"

#define SINGLE "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define SHARD_1 "model-00001-of-00002.safetensors"
#define SHARD_2 "model-00002-of-00002.safetensors"
#define NORM "model.norm.weight"

/* Tensors go to the two shards in turn, and the final norm to the second. */
static kl_path create_sharded(void) {
    const kl_path folder = checkpoint_create("qwen3");
    weights_file whole = weights_load(&folder);
    weights_file shards[] = {{.header = json_object()}, {.header = json_object()}};
    json_t *weight_map = json_object(), *entry;
    const char *name;
    json_object_foreach(whole.header, name, entry) {
        const size_t shard = strcmp(name, NORM) == 0 ? 1 : json_object_size(weight_map) % 2;
        weights_copy(&shards[shard], name, &whole, name);
        json_object_set_new(weight_map, name, json_string(shard ? SHARD_2 : SHARD_1));
    }
    weights_free(&whole);
    weights_save(&shards[0], &folder, SHARD_1);
    weights_save(&shards[1], &folder, SHARD_2);
    remove_file(&folder, SINGLE);
    json_t *index = json_pack("{s:o}", "weight_map", weight_map);
    const kl_path path = kl_path_join(folder.text, INDEX);
    assert_int_equal(json_dump_file(index, path.text, 0), 0);
    json_decref(index);
    return folder;
}

static void resize_by(const kl_path *folder, const char *name, off_t change) {
    const kl_path path = kl_path_join(folder->text, name);
    struct stat status;
    assert_int_equal(stat(path.text, &status), 0);
    assert_int_equal(truncate(path.text, status.st_size + change), 0);
}

static void shards_equal_the_whole_and_strays_are_not_read(void **state) {
    (void)state;
    const kl_path single = checkpoint_create("qwen3"), sharded = create_sharded();
    write_json(&sharded, "consolidated.safetensors", "junk");
    write_json(&sharded, SINGLE, "junk");
    keel_model *expected = open_model(&single), *actual = open_model(&sharded);
    expect_same_plans(actual, expected);
    expect_warning(actual, SINGLE ": not read");
    keel_model_close(actual);
    keel_model_close(expected);
    remove_file(&sharded, SHARD_2);
    expect_refusal(sharded.text, KEEL_BAD_FILE, SHARD_2, "delete this index to use " SINGLE);
    tiny_model_remove(&sharded);
    tiny_model_remove(&single);
}

static void a_damaged_shard_is_named(void **state) {
    (void)state;
    const kl_path folder = create_sharded();
    resize_by(&folder, SHARD_2, 1);
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "stray bytes");
    resize_by(&folder, SHARD_2, -2);
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "cut short");
    write_json(&folder, SHARD_2, "version https://git-lfs.github.com/spec/v1\noid sha256:00\n");
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "Git LFS pointer");
    write_json(&folder, SHARD_2, "<!DOCTYPE html><title>Sign in</title>");
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "not a safetensors file");
    remove_file(&folder, SHARD_2);
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "missing");
    const kl_path second = kl_path_join(folder.text, SHARD_2);
    assert_int_equal(symlink(SHARD_1, second.text), 0);
    expect_refusal(folder.text, KEEL_BAD_FILE, SHARD_2, "is also in");
    tiny_model_remove(&folder);
}

static void a_wrong_index_is_named(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"{'weight_map': {'" NORM "': '" SHARD_1 "'}}", NORM " is missing"},
        {"{'weight_map': {'" NORM "': '" SHARD_2 "'}}", "embed_tokens.weight is missing"},
        {"{'weight_map': {'" NORM "': '../" SHARD_2 "'}}", "in the same folder"},
        {"{'weight_map': {'" NORM "': 2}}", "must be a file name"},
        {"{'weight_map': []}", "weight_map is missing or empty"},
        {"{'weight_map': {", "JSON"},
    };
    const kl_path folder = create_sharded();
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        write_json(&folder, INDEX, CASES[i][0]);
        expect_refusal(folder.text, KEEL_BAD_FILE, INDEX, CASES[i][1]);
    }
    tiny_model_remove(&folder);
}

static void no_number_in_a_header_is_trusted(void **state) {
    (void)state;
#define ENTRY(shape, offsets) "{'dtype': 'F32', 'shape': " shape ", 'data_offsets': " offsets "}"
    static const char *const CASES[][2] = {
        {"{'t': " ENTRY("[4294967296, 1073741824]", "[0, 0]") "}", "by its shape"},
        {"{'t': " ENTRY("[4294967296, 4294967296]", "[0, 0]") "}", "valid dtype, shape"},
        {"{'t': " ENTRY("[-2, -2]", "[0, 16]") "}", "valid dtype, shape"},
        {"{'t': " ENTRY("4", "[0, 16]") "}", "valid dtype, shape"},
        {"{'t': " ENTRY("[4, 0]", "[0, 16]") "}", "0 F32 elements"},
        {"{'t': " ENTRY("[4]", "[-16, 0]") "}", "data_offsets"},
        {"{'t': " ENTRY("[4]", "[16, 0]") "}", "data_offsets"},
        {"{'t': " ENTRY("[4]", "[0, 16, 32]") "}", "data_offsets"},
        {"{'t': " ENTRY("[4]", "[0, 9223372036854775807]") "}", "past the end"},
        {"{'t': " ENTRY("[3]", "[4, 16]") "}", "after a gap"},
        {"{'t': " ENTRY("[4]", "[0, 16]") ", 'u': " ENTRY("[2]", "[8, 16]") "}", "overlaps"},
        {"{'t': null}", "tensor t lacks"},
        {"[]", "not a JSON object"},
        {"{}", "16 stray bytes"},
        {"{'model.embed_tokens.weight': " ENTRY("[1, 2, 2]", "[0, 16]") "}", "3 dimensions"},
    };
    const kl_path folder = checkpoint_create("qwen3"), path = kl_path_join(folder.text, SINGLE);
    const char data[16] = {0};
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        json_t *header = parse_json(CASES[i][0]);
        tiny_model_write_weights(path.text, header, data, sizeof data);
        json_decref(header);
        expect_refusal(folder.text, KEEL_BAD_FILE, SINGLE, CASES[i][1]);
    }
    tiny_model_remove(&folder);
}

static void another_dtype_is_refused_by_name(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("qwen3");
    weights_file file = weights_load(&folder);
    json_object_set_new(json_object_get(file.header, NORM), "dtype", json_string("I16"));
    weights_save(&file, &folder, SINGLE);
    expect_refusal(folder.text, KEEL_UNSUPPORTED, SINGLE, NORM " has the dtype I16");
    tiny_model_remove(&folder);
}

static void a_file_cut_anywhere_is_refused(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("qwen3"), path = kl_path_join(folder.text, SINGLE);
    for (off_t size = 1 << 18; size > 0;) {
        size = size * 3 / 4;
        assert_int_equal(truncate(path.text, size), 0);
        expect_refusal(folder.text, KEEL_BAD_FILE, SINGLE, "cut short");
    }
    tiny_model_remove(&folder);
}

/* Whatever opens must point only at bytes of the file. */
static void expect_sound_or_refused(const kl_path *folder, size_t *refusals) {
    keel_model *model;
    keel_error error;
    if (keel_model_open(folder->text, &model, &error) != KEEL_OK) {
        expect_text(error.message, folder->text);
        ++*refusals;
        return;
    }
    expect_same_plans(model, model);
    keel_model_close(model);
}

static void random_damage_never_crashes(void **state) {
    (void)state;
    static const char *const FILES[] = {SINGLE, "config.json"};
    static const char BYTES[] = "0123456789-e.,:[]{}\"\\\xff";
    const int32_t damaged_bytes[] = {2400, 250}, rounds = 600;
    const kl_path folder = checkpoint_create("qwen3");
    uint64_t random = 7;
    size_t refusals = 0;
    for (int32_t round = 0; round < rounds; round++) {
        const kl_path path = kl_path_join(folder.text, FILES[round % 2]);
        const int file = open(path.text, O_RDWR);
        const off_t place = test_random_between(&random, 0, damaged_bytes[round % 2]);
        char original;
        assert_int_equal(pread(file, &original, 1, place), 1);
        assert_int_equal(pwrite(file, &BYTES[test_random(&random) % sizeof BYTES], 1, place), 1);
        expect_sound_or_refused(&folder, &refusals);
        assert_int_equal(pwrite(file, &original, 1, place), 1);
        close(file);
    }
    assert_in_range(refusals, rounds / 2, rounds - 1);
    tiny_model_remove(&folder);
}

static void a_path_that_is_no_model_gets_advice(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("qwen3");
    const kl_path weights = kl_path_join(folder.text, SINGLE);
    const kl_path gguf = kl_path_join(folder.text, "model.gguf");
    expect_refusal(weights.text, KEEL_BAD_FILE, SINGLE, "give the folder");
    expect_refusal(gguf.text, KEEL_BAD_FILE, "model.gguf", "No such file");
    write_json(&folder, "model.gguf", "GGUF");
    expect_refusal(gguf.text, KEEL_BAD_FILE, "model.gguf", "cut short");
    remove_file(&folder, SINGLE);
    expect_refusal(folder.text, KEEL_BAD_FILE, "model.gguf", "cut short");
    remove_file(&folder, "model.gguf");
    expect_refusal(folder.text, KEEL_BAD_FILE, SINGLE, "the weights are missing");
    write_json(&folder, SHARD_1, "");
    expect_refusal(folder.text, KEEL_BAD_FILE, INDEX, "the weights are missing");
    write_json(&folder, "pytorch_model.bin", "PK");
    expect_refusal(folder.text, KEEL_UNSUPPORTED, "pytorch_model.bin", "save_pretrained");
    remove_file(&folder, "pytorch_model.bin");
    remove_file(&folder, "config.json");
    expect_refusal(folder.text, KEEL_BAD_FILE, "config.json", "No such file");
    write_json(&folder, "adapter_config.json", "{}");
    expect_refusal(folder.text, KEEL_UNSUPPORTED, "adapter_config.json", "merge");
    tiny_model_remove(&folder);
}

static void link_to_blob(const kl_path *snapshot, const char *name, const kl_path *blobs,
                         const char *hash) {
    const kl_path file = kl_path_join(snapshot->text, name), blob = kl_path_join(blobs->text, hash);
    assert_int_equal(rename(file.text, blob.text), 0);
    assert_int_equal(symlink(blob.text, file.text), 0);
}

static void a_snapshot_of_links_finds_its_siblings(void **state) {
    (void)state;
    static const char *const FILES[][2] = {{"config.json", "a1"},
                                           {INDEX, "b2"},
                                           {SHARD_1, "c3"},
                                           {SHARD_2, "d4"},
                                           {"generation_config.json", "e5"}};
    const kl_path snapshot = create_sharded(), blobs = checkpoint_create("llama");
    write_json(&snapshot, "generation_config.json", "{'eos_token_id': 6}");
    for (size_t i = 0; i < KL_COUNT(FILES); i++) {
        link_to_blob(&snapshot, FILES[i][0], &blobs, FILES[i][1]);
    }
    keel_model *model = open_model(&snapshot);
    assert_string_equal(keel_model_get_info(model)->architecture, "qwen3");
    assert_int_equal(keel_model_get_info(model)->eos_tokens[0], 6);
    keel_model_close(model);
    remove_file(&blobs, "e5");
    expect_refusal(snapshot.text, KEEL_BAD_FILE, "generation_config.json", "No such file");
    tiny_model_remove(&blobs);
    tiny_model_remove(&snapshot);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_equal_the_whole_and_strays_are_not_read),
        cmocka_unit_test(a_damaged_shard_is_named),
        cmocka_unit_test(a_wrong_index_is_named),
        cmocka_unit_test(no_number_in_a_header_is_trusted),
        cmocka_unit_test(another_dtype_is_refused_by_name),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(random_damage_never_crashes),
        cmocka_unit_test(a_path_that_is_no_model_gets_advice),
        cmocka_unit_test(a_snapshot_of_links_finds_its_siblings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
