/* The input is model.safetensors for a fixed config.json or, as a JSON object, a model's whole
 * folder. Then "header" is the header of the weights, and bytes are made up to fit it. */
#include "exercise.h"
#include "fuzz.h"
#include "support/testing.h"

#define WEIGHTS "model.safetensors"
#define INDEX WEIGHTS ".index.json"

static char payload[1 << 16];
static json_t *fixed_folder;

static json_t *index_of(json_t *header) {
    json_t *map = json_object(), *entry;
    const char *name;
    json_object_foreach(header, name, entry) json_object_set_new(map, name, json_string(WEIGHTS));
    return json_pack("{so}", "weight_map", map);
}

/* Seeds both forms of a model. */
static void seed(size_t index, const json_t *settings) {
    tiny_model shape = seed_model(index);
    shape.dtype = (kl_dtype)(index % KL_FLOAT_TYPE_COUNT);
    const kl_path folder = tiny_model_write(&shape);
    const kl_path config_path = kl_path_join(folder.text, "config.json");
    const kl_path weights_path = kl_path_join(folder.text, WEIGHTS);
    const kl_buffer weights = fuzz_read(weights_path.text);
    json_t *config = json_load_file(config_path.text, 0, NULL);
    json_t *header = json_loads(weights.data + sizeof(uint64_t), JSON_DISABLE_EOF_CHECK, NULL);
    json_object_update(config, json_object_get(settings, "config.json"));
    json_t *files = json_pack("{so so}", "config.json", config, "header", header);
    json_object_update_missing(files, (json_t *)settings);
    if (index % 8 == 1) json_object_set_new(files, INDEX, index_of(header));

    char *text = json_dumps(files, JSON_COMPACT);
    fuzz_seed(text, strlen(text));
    if (index == 0) {
        fixed_folder = json_pack("{sO}", "config.json", config);
        fuzz_seed(weights.data, weights.length);
    }
    free(text);
    json_decref(files);
    free(weights.data);
    tiny_model_remove(&folder);
}

void fuzz_set_up(void) {
    uint64_t random = 1;
    /* Such bytes are modest numbers in every float type. */
    for (size_t i = 0; i < sizeof payload; i++) {
        payload[i] = (char)test_random_between(&random, 0x38, 0x3f);
    }
    json_t *settings = json_load_file(TESTS "/fuzz/seeds/settings.json", 0, NULL);
    for (size_t i = 0; i < SEED_MODELS; i++) seed(i, json_array_get(settings, i));
    json_decref(settings);
}

static size_t payload_size(json_t *header) {
    json_int_t size = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        const json_t *end = json_array_get(json_object_get(entry, "data_offsets"), 1);
        size = KL_MAX(size, json_integer_value(end));
    }
    return KL_MIN((size_t)size, sizeof payload);
}

void fuzz_one(const char *data, size_t size) {
    static const char *const beside[] = {"config.json", "generation_config.json", INDEX};
    json_t *files = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    json_t *header = json_object_get(files, "header");
    const kl_path weights = fuzz_write(WEIGHTS, data, size);
    if (json_is_object(header)) {
        tiny_model_write_weights(weights.text, header, payload, payload_size(header));
    }
    for (size_t i = 0; i < KL_COUNT(beside); i++) {
        fuzz_write_member(files ? files : fixed_folder, beside[i]);
    }
    json_decref(files);
    exercise_model(fuzz_folder()->text);
}
