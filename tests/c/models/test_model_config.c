/* config.json and generation_config.json: what they mean, and what is refused. */
#include "base/sizes.h"
#include "models/checkpoint.h"
#include "models/model.h"

static keel_model *open_patched(const char *family, const char *patch, const char *generation) {
    const kl_path folder = checkpoint_create(family);
    patch_config(&folder, patch);
    if (generation) write_json(&folder, "generation_config.json", generation);
    keel_model *model = open_model(&folder);
    tiny_model_remove(&folder);
    return model;
}

typedef struct refusal {
    const char *family, *patch, *cause;
} refusal;

static void expect_refusals(const refusal *cases, size_t count, keel_status status) {
    for (size_t i = 0; i < count; i++) {
        const kl_path folder = checkpoint_create(cases[i].family);
        patch_config(&folder, cases[i].patch);
        expect_refusal(folder.text, status, "config.json", cases[i].cause);
        tiny_model_remove(&folder);
    }
}

static void unimplemented_settings_are_refused_by_name(void **state) {
    (void)state;
    static const refusal CASES[] = {
        {"llama", "{'model_type': 'gpt2'}", "\"gpt2\"; Keel runs"},
        {"llama", "{'model_type': 'absent'}", "SmolLM2-135M-Instruct"},
        {"qwen3", "{'architectures': ['Qwen3ForSequenceClassification']}", "Classification"},
        {"llama", "{'hidden_act': 'gelu'}", "hidden_act is \"gelu\""},
        {"qwen2", "{'quantization_config': {'quant_method': 'awq'}}", "quantization_config"},
        {"llama", "{'rope_interleaved': true}", "rope_interleaved"},
        {"llama", "{'final_logit_softcapping': 30}", "final_logit_softcapping"},
        {"qwen3", "{'is_causal': false}", "is_causal"},
        {"qwen3", "{'per_layer_config': {'0': {}}}", "per_layer_config"},
        {"llama", "{'partial_rotary_factor': 0.5}", "partial_rotary_factor is 0.5"},
        {"llama", "{'rope_parameters': {'partial_rotary_factor': 0.5}}", "partial_rotary_factor"},
        {"llama", "{'rope_parameters': {'rope_type': 'nonesuch'}}", "rope_type is \"nonesuch\""},
        {"llama", "{'rope_scaling': {'type': 'dynamic', 'factor': 2}}", "type is \"dynamic\""},
        {"qwen3", "{'rope_parameters': {'full_attention': {}}}", "rope_parameters.full_attention"},
        {"qwen2", "{'rope_scaling': {'mrope_section': [3, 4, 4]}}", "mrope_section"},
        {"qwen3", "{'layer_types': ['full_attention', 'linear_attention']}", "layer_types"},
        {"mistral", "{'sliding_window': 1023}", "sliding_window (1023)"},
        {"mistral", "{'sliding_window': 'absent', 'max_position_embeddings': 8192}",
         "sliding_window (4096)"},
        {"qwen2", "{'use_sliding_window': true, 'sliding_window': 64, 'max_window_layers': 1}",
         "sliding_window (64)"},
        {"qwen3",
         "{'use_sliding_window': true, 'sliding_window': 64, 'layer_types': ['sliding_attention', "
         "'full_attention']}",
         "sliding_window (64)"},
        {"mistral", "{'sliding_window': 1024, 'rope_scaling': {'type': 'yarn', 'factor': 2}}",
         "context (2048)"},
        {"llama", "{'head_dim': 21}", "head_dim comes to 21"},
        {"llama", "{'head_dim': null, 'hidden_size': 4}", "head_dim comes to 0"},
        {"llama", "{'head_dim': null, 'hidden_size': 6000}", "head_dim comes to 1000"},
        {"llama", "{'num_attention_heads': 1048576}", "times head_dim"},
    };
    expect_refusals(CASES, KL_COUNT(CASES), KEEL_UNSUPPORTED);
}

static void wrong_settings_name_the_key_and_the_value(void **state) {
    (void)state;
    static const refusal CASES[] = {
        {"llama", "{'hidden_size': '74'}", "hidden_size is \"74\""},
        {"llama", "{'hidden_size': 74.5}", "hidden_size is 74.5"},
        {"llama", "{'hidden_size': 4294967370}", "hidden_size is 4294967370"},
        {"llama", "{'num_attention_heads': 0}", "num_attention_heads is 0"},
        {"llama", "{'num_hidden_layers': -1}", "num_hidden_layers is -1"},
        {"llama", "{'num_hidden_layers': 2000000000}", "num_hidden_layers"},
        {"llama", "{'vocab_size': 4194305}", "vocab_size"},
        {"llama", "{'head_dim': 258}", "head_dim"},
        {"llama", "{'num_key_value_heads': 4}", "not a multiple of num_key_value_heads (4)"},
        {"llama", "{'rms_norm_eps': -1e-6}", "rms_norm_eps"},
        {"llama", "{'tie_word_embeddings': 'false'}", "true or false"},
        {"llama", "{'model_type': 7}", "model_type is 7"},
        {"llama", "{'eos_token_id': '</s>'}", "eos_token_id"},
        {"llama", "{'rope_theta': 0}", "rope_theta is 0"},
        {"llama", "{'rope_scaling': 'yarn'}", "rope_scaling"},
        {"llama", "{'rope_scaling': {'type': 'yarn'}}", "rope_scaling.factor is missing"},
        {"llama", "{'rope_scaling': {'type': 'linear', 'factor': 0.5}}", "factor is 0.5"},
        {"llama", "{'rope_scaling': {'type': 'llama3', 'factor': 8}}", "low_freq_factor"},
        {"llama",
         "{'rope_scaling': {'type': 'llama3', 'factor': 8, 'low_freq_factor': 4, "
         "'high_freq_factor': 4}}",
         "greater than low_freq_factor"},
        {"qwen3",
         "{'rope_parameters': {'rope_theta': 1e6}, 'rope_scaling': {'type': 'yarn', 'factor': 4}}",
         "move the scaling"},
        {"qwen3", "{'layer_types': ['full_attention']}", "num_hidden_layers (2)"},
        {"qwen3", "{'layer_types': ['sliding_attention', 'full_attention']}", "no sliding_window"},
        {"llama", "{'intermediate_size': 140}",
         "[139, 74], but config.json implies shape [140, 74]"},
        {"llama", "{'vocab_size': 212}", "embed_tokens"},
        {"llama", "{'num_hidden_layers': 3}", "model.layers.2.input_layernorm.weight is missing"},
        {"llama", "{'num_hidden_layers': 1}", "model.layers.1."},
        {"llama", "{'attention_bias': true}", "q_proj.bias is missing"},
        {"llama", "{'mlp_bias': true}", "gate_proj.bias is missing"},
        {"qwen2", "{'model_type': 'llama'}", "k_proj.bias has no place"},
        {"qwen3", "{'model_type': 'llama'}", "k_norm.weight has no place"},
        /* The families' defaults show in the shapes that they imply. */
        {"qwen3", "{'head_dim': 'absent'}", "implies shape [768, 74]"},
        {"qwen2", "{'head_dim': 'absent'}", "implies shape [72, 74]"},
        {"llama", "{'num_key_value_heads': 'absent'}", "implies shape [132, 74]"},
        {"qwen2", "{'num_key_value_heads': null}", "implies shape [132, 74]"},
        {"qwen2", "{'num_key_value_heads': 'absent'}", "num_key_value_heads (32)"},
        {"mistral", "{'num_key_value_heads': 'absent'}", "num_key_value_heads (8)"},
    };
    expect_refusals(CASES, KL_COUNT(CASES), KEEL_BAD_FILE);
}

static void the_context_follows_the_config(void **state) {
    (void)state;
    static const struct {
        const char *family, *patch;
        int32_t context;
    } CASES[] = {
        {"llama", "{'max_position_embeddings': 'absent'}", 2048},
        {"qwen3", "{'max_position_embeddings': 'absent'}", 32768},
        {"mistral", "{'max_position_embeddings': 'absent'}", 131072},
        {"llama", "{'max_position_embeddings': 2000000000}", 1 << 22},
        {"llama", "{'hidden_act': 'swish', 'partial_rotary_factor': 1, 'rope_scaling': {}}", 1024},
        {"mistral", "{'sliding_window': 1024}", 1024},
        {"qwen2", "{'sliding_window': 64, 'max_window_layers': 0}", 1024},
        {"qwen2", "{'sliding_window': 64, 'use_sliding_window': true, 'max_window_layers': 2}",
         1024},
        {"mistral", "{'sliding_window': 64, 'layer_types': ['full_attention', 'full_attention']}",
         1024},
        {"llama", "{'rope_scaling': {'type': 'linear', 'factor': 4}}", 1024},
        {"qwen3", "{'rope_scaling': {'type': 'yarn', 'factor': 4}}", 4096},
        {"qwen3",
         "{'rope_scaling': {'type': 'yarn', 'factor': 4, 'original_max_position_embeddings': 800}}",
         3200},
        {"qwen3",
         "{'rope_scaling': {'type': 'yarn', 'factor': 4, 'original_max_position_embeddings': 100}}",
         1024},
    };
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        keel_model *model = open_patched(CASES[i].family, CASES[i].patch, NULL);
        assert_int_equal(keel_model_get_info(model)->context_length, CASES[i].context);
        keel_model_close(model);
    }
}

/* The frequencies are the inv_freq of transformers 5.27, for a head of 22 and a theta of 5000. */
static const struct {
    const char *patches[4], *description;
    float amplitude, frequencies[11];
} ROTARIES[] = {
    {{"{'rope_theta': 5000}", "{'rope_theta': 1e6, 'rope_parameters': {'rope_theta': 5000}}"},
     "plain, theta 5000",
     1,
     {0x1.000000p+0F, 0x1.d8187ap-2F, 0x1.b34d1ep-3F, 0x1.915fe6p-4F, 0x1.721798p-5F,
      0x1.553f72p-6F, 0x1.3aa6ccp-7F, 0x1.2220d2p-8F, 0x1.0b841cp-9F, 0x1.ed5530p-11F,
      0x1.c6e214p-12F}},
    {{"{'rope_theta': 5000, 'rope_scaling': {'type': 'linear', 'factor': 3}}"},
     "linear, theta 5000, factor 3",
     1,
     {0x1.555556p-2F, 0x1.3abafcp-3F, 0x1.22336ap-4F, 0x1.0b9544p-5F, 0x1.ed74cap-7F,
      0x1.c6ff42p-8F, 0x1.a38910p-9F, 0x1.82d66ep-10F, 0x1.64b026p-11F, 0x1.48e376p-12F,
      0x1.2f4162p-13F}},
    {{"{'rope_theta': 5000, 'rope_scaling': {'rope_type': 'llama3', 'factor': 8, "
      "'low_freq_factor': 1, 'high_freq_factor': 4, 'original_max_position_embeddings': 256}}",
      "{'rope_parameters': {'rope_theta': 5000, 'rope_type': 'llama3', 'factor': 8, "
      "'low_freq_factor': 1, 'high_freq_factor': 4, 'original_max_position_embeddings': 256}}"},
     "llama3, theta 5000, factor 8, original length 256, frequency factors 1 to 4",
     1,
     {0x1.000000p+0F, 0x1.d8187ap-2F, 0x1.b34d1ep-3F, 0x1.90808ap-4F, 0x1.120440p-6F,
      0x1.553f72p-9F, 0x1.3aa6ccp-10F, 0x1.2220d2p-11F, 0x1.0b841cp-12F, 0x1.ed5530p-14F,
      0x1.c6e214p-15F}},
    {{"{'rope_theta': 5000, 'rope_scaling': {'type': 'yarn', 'factor': 4, "
      "'original_max_position_embeddings': 256}}",
      "{'rope_theta': 5000, 'original_max_position_embeddings': 256, 'rope_scaling': {'type': "
      "'yarn', 'factor': null, 'beta_fast': 0, 'mscale': 3}}"},
     "yarn, theta 5000, factor 4, original length 256, attention factor 1.13863, beta 1 to 32",
     0x1.237d38p+0F,
     {0x1.000000p+0F, 0x1.914800p-2F, 0x1.30b5fcp-3F, 0x1.b98316p-5F, 0x1.2812e0p-6F,
      0x1.553f72p-8F, 0x1.3aa6ccp-9F, 0x1.2220d2p-10F, 0x1.0b841cp-11F, 0x1.ed5530p-13F,
      0x1.c6e214p-14F}},
    {{"{'rope_parameters': {'rope_theta': 5000, 'rope_type': 'yarn', 'factor': 4, "
      "'original_max_position_embeddings': 256, 'truncate': false, 'beta_fast': 16, 'beta_slow': "
      "2, 'mscale': 1, 'mscale_all_dim': 0.5}}"},
     "yarn, theta 5000, factor 4, original length 256, attention factor 1.06482, beta 2 to 16, not "
     "truncated",
     0x1.109826p+0F,
     {0x1.000000p+0F, 0x1.d8187ap-2F, 0x1.52ec38p-3F, 0x1.90d5b0p-5F, 0x1.721798p-7F,
      0x1.553f72p-8F, 0x1.3aa6ccp-9F, 0x1.2220d2p-10F, 0x1.0b841cp-11F, 0x1.ed5530p-13F,
      0x1.c6e214p-14F}},
};

static void rotary_frequencies_have_the_bits_of_transformers(void **state) {
    (void)state;
    for (size_t i = 0; i < KL_COUNT(ROTARIES); i++) {
        for (const char *const *patch = ROTARIES[i].patches; *patch; patch++) {
            keel_model *model = open_patched("llama", *patch, NULL);
            const kl_rotary *rotary = &kl_model_plan(model)->rotary;
            assert_int_equal(rotary->width, 22);
            assert_same_floats(rotary->frequencies, ROTARIES[i].frequencies, 11);
            assert_same_floats(&rotary->amplitude, &ROTARIES[i].amplitude, 1);
            assert_string_equal(keel_model_get_info(model)->rotary, ROTARIES[i].description);
            assert_int_equal(keel_model_get_info(model)->warning_count, 0);
            keel_model_close(model);
        }
    }
}

static void a_rotary_key_with_no_effect_gets_a_warning(void **state) {
    (void)state;
    keel_model *model = open_patched("llama", "{'rope_scaling': {'factor': 4}}", NULL);
    expect_warning(model, "rope_scaling.factor has no effect");
    keel_model_close(model);
}

static void eos_tokens_come_from_both_files(void **state) {
    (void)state;
    static const struct {
        const char *family, *patch, *generation;
        size_t count, warnings;
        int32_t tokens[3];
    } CASES[] = {
        {"llama", "{'eos_token_id': 5}", "{'eos_token_id': [5, 6]}", 2, 0, {5, 6}},
        {"llama", "{'eos_token_id': [0, 9]}", "{'eos_token_id': 4}", 3, 0, {0, 9, 4}},
        {"llama", "{'eos_token_id': 'absent'}", NULL, 1, 0, {2}},
        {"llama", "{'eos_token_id': 'absent'}", "{'eos_token_id': 6}", 1, 0, {6}},
        {"llama", "{'eos_token_id': null}", NULL, 0, 0, {0}},
        {"qwen3", "{'eos_token_id': 'absent'}", NULL, 0, 0, {0}},
        {"qwen3", "{'eos_token_id': [-1, 210, 211]}", NULL, 1, 2, {210}},
    };
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        keel_model *model = open_patched(CASES[i].family, CASES[i].patch, CASES[i].generation);
        const keel_model_info *info = keel_model_get_info(model);
        assert_int_equal(info->eos_token_count, CASES[i].count);
        assert_memory_equal(info->eos_tokens, CASES[i].tokens, CASES[i].count * sizeof(int32_t));
        assert_int_equal(info->warning_count, CASES[i].warnings);
        keel_model_close(model);
    }
}

static void sampling_defaults_come_from_the_generation_config(void **state) {
    (void)state;
    static const struct {
        const char *generation;
        kl_sampling_defaults expected;
    } CASES[] = {
        {NULL, {1, 1, 0, 1, 0}},
        {"{'top_p': 0.8, 'temperature': null, 'top_k': -1}", {1, 0.8F, 0, 1, 0}},
        {"{'temperature': 0, 'top_k': 20, 'min_p': 0.05, 'repetition_penalty': 1.1, 'max_length': "
         "1000000000000000019884624838656}",
         {0, 1, 0.05F, 1.1F, 20}},
    };
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        keel_model *model = open_patched("qwen3", "{}", CASES[i].generation);
        assert_memory_equal(kl_model_sampling_defaults(model), &CASES[i].expected,
                            sizeof CASES[i].expected);
        keel_model_close(model);
    }
}

static void a_damaged_generation_config_stops_the_load(void **state) {
    (void)state;
    static const char *const CASES[][2] = {{"{'top_p': 1.5}", "top_p is 1.5"},
                                           {"{'temperature': -1}", "temperature is -1"},
                                           {"{'eos_token_id': [[1]]}", "eos_token_id"},
                                           {"{'top_p': 0.", "line 1"}};
    const kl_path folder = checkpoint_create("qwen3");
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        write_json(&folder, "generation_config.json", CASES[i][0]);
        expect_refusal(folder.text, KEEL_BAD_FILE, "generation_config.json", CASES[i][1]);
    }
    tiny_model_remove(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unimplemented_settings_are_refused_by_name),
        cmocka_unit_test(wrong_settings_name_the_key_and_the_value),
        cmocka_unit_test(the_context_follows_the_config),
        cmocka_unit_test(rotary_frequencies_have_the_bits_of_transformers),
        cmocka_unit_test(a_rotary_key_with_no_effect_gets_a_warning),
        cmocka_unit_test(eos_tokens_come_from_both_files),
        cmocka_unit_test(sampling_defaults_come_from_the_generation_config),
        cmocka_unit_test(a_damaged_generation_config_stops_the_load),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
