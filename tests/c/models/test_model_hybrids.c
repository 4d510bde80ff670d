/* Qwen3.5 and the expert families: their settings, layouts, plans and digests. */
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "models/checkpoint.h"
#include "models/model.h"

static tiny_model small(const char *family) {
    tiny_model model = tiny_model_default();
    model.family = family;
    model.hidden = 6, model.vocabulary = 11, model.experts = 4;
    return model;
}

static kl_path write_small(const char *family, const char *patch) {
    const tiny_model model = small(family);
    const kl_path folder = tiny_model_write(&model);
    patch_config(&folder, patch);
    return folder;
}

static keel_model *open_and_remove(kl_path folder) {
    keel_model *model = open_model(&folder);
    tiny_model_remove(&folder);
    return model;
}

static uint64_t digest_of(const kl_path *folder) {
    keel_model *model = open_model(folder);
    const uint64_t digest = keel_model_digest(model);
    keel_model_close(model);
    return digest;
}

static void ops_come_in_the_order_that_backends_fuse(void **state) {
    (void)state;
#define EXPERTS                                                                                    \
    "moe.router moe.shared.logit moe.route moe.gate moe.up moe.swiglu moe.down moe.shared.gate "   \
    "moe.shared.up moe.shared.swiglu moe.shared.down moe.combine "
    keel_model *model = open_and_remove(write_small("qwen3_5_moe", "{}"));
    const kl_plan *plan = kl_model_plan(model);
    char names[1024] = "";
    for (const kl_op *op = plan->ops + 1; op < kl_plan_head(plan); op++) {
        const size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s ", op->name + strlen("layers.0."));
        assert_int_equal(op->in_f32, strstr(op->name, "router") || strstr(op->name, "logit"));
    }
    assert_string_equal(
        names, "delta.qkv delta.z delta.a delta.b delta.conv delta.rule delta.norm delta.gate "
               "delta.out " EXPERTS "attn.q attn.k attn.v attn.split attn.q_norm attn.k_norm "
               "attn.q_rope attn.k_rope attn.attend attn.gate attn.out " EXPERTS);
    for (int32_t i = 2; i <= 4; i++) assert_ptr_equal(plan->ops[i].gain, plan->ops[1].gain);
    keel_model_close(model);
}

static void info_counts_layers_states_and_experts(void **state) {
    (void)state;
    tiny_model tiny = small("qwen3_5_moe");
    tiny.layers = 3;
    keel_model *model = open_and_remove(tiny_model_write(&tiny));
    const keel_model_info *info = keel_model_get_info(model);
    const int32_t facts[] = {info->rotary_width,        info->recurrent_layers,
                             info->recurrent_key_heads, info->recurrent_value_heads,
                             info->recurrent_key_size,  info->recurrent_value_size,
                             info->expert_layers,       info->experts,
                             info->experts_per_token,   info->expert_size,
                             info->shared_expert_size,  info->feed_forward_size};
    assert_memory_equal(facts, ((int32_t[]){10, 2, 2, 6, 19, 21, 3, 4, 3, 37, 41, 0}),
                        sizeof facts);
    assert_string_equal(info->rotary, "plain, theta 10000, width 10");
    assert_int_equal(info->kv_bytes_per_token, 2 * 2 * 2 * 22);
    assert_int_equal(info->state_bytes_per_sequence, 2 * 4 * (6 * 19 * 21 + 3 * (76 + 126)));
    assert_int_equal(info->parameters * 2, info->weight_bytes);
    assert_int_equal(info->parameters - info->active_parameters, 3 * 3 * 37 * 6);
    keel_model_close(model);

    model = open_and_remove(write_small("qwen3", "{}"));
    info = keel_model_get_info(model);
    assert_int_equal(info->rotary_width, info->head_size);
    assert_int_equal(info->active_parameters, info->parameters);
    assert_false(info->recurrent_layers || info->state_bytes_per_sequence || info->experts);
    keel_model_close(model);
}

static void the_rotary_width_is_a_share_of_the_head(void **state) {
    (void)state;
    static const struct {
        const char *patch;
        int32_t width;
    } CASES[] = {
        {"{'partial_rotary_factor': 0}", 0},
        {"{'partial_rotary_factor': 1}", 22},
        {"{'partial_rotary_factor': 0.4}", 8},
        {"{'rope_parameters': {'partial_rotary_factor': 0.2, 'mrope_section': [1, 1, 0]}}", 4},
        {"{'rope_scaling': {'partial_rotary_factor': 0.1, 'mrope_interleaved': true}}", 2},
    };
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        keel_model *model = open_and_remove(write_small("qwen3_5", CASES[i].patch));
        assert_int_equal(kl_model_plan(model)->rotary.width, CASES[i].width);
        assert_int_equal(keel_model_get_info(model)->warning_count, 0);
        keel_model_close(model);
    }
}

static void wrong_settings_are_refused_by_name(void **state) {
    (void)state;
    static const struct {
        const char *family, *patch, *cause;
        keel_status status;
    } CASES[] = {
        {"qwen3_5", "{'partial_rotary_factor': -0.1}", "factor is -0.1", KEEL_BAD_FILE},
        {"qwen3_5", "{'partial_rotary_factor': 1.1}", "factor is 1.1", KEEL_BAD_FILE},
        {"qwen3_5", "{'partial_rotary_factor': 0.5}", "width comes to 11", KEEL_BAD_FILE},
        {"qwen3_5", "{'partial_rotary_factor': 'absent'}", "width comes to 5", KEEL_BAD_FILE},
        {"qwen3_5",
         "{'rope_parameters': {'partial_rotary_factor': 1}, 'rope_scaling': {'type': 'yarn', "
         "'factor': 4}}",
         "move the scaling", KEEL_BAD_FILE},
        {"qwen3_5", "{'rope_parameters': {'rope_type': 'nonesuch'}}", "nonesuch", KEEL_UNSUPPORTED},
        {"qwen3_5", "{'linear_num_key_heads': 4}", "not a multiple", KEEL_BAD_FILE},
        {"qwen3_5", "{'linear_num_key_heads': 0}", "heads is 0", KEEL_BAD_FILE},
        {"qwen3_5", "{'linear_key_head_dim': 257}", "dim is 257", KEEL_BAD_FILE},
        {"qwen3_5", "{'linear_conv_kernel_dim': 9}", "dim is 9", KEEL_BAD_FILE},
        {"qwen3_5", "{'linear_conv_kernel_dim': 3}", "implies 202 rows of 3", KEEL_BAD_FILE},
        {"qwen3_5", "{'full_attention_interval': 0}", "interval is 0", KEEL_BAD_FILE},
        {"qwen3_5", "{'full_attention_interval': 1}", "0.self_attn.q_proj", KEEL_BAD_FILE},
        {"qwen3_5", "{'layer_types': ['mamba', 'full_attention']}", "layer 0", KEEL_UNSUPPORTED},
        {"qwen3_5", "{'output_gate_type': 'sigmoid'}", "output_gate_type", KEEL_UNSUPPORTED},
        {"qwen3_5", "{'text_config': 3}", "text_config is 3", KEEL_BAD_FILE},
        {"qwen3_5", "{'text_config': {'hidden_act': 'gelu'}}", "text_config.hidden_act",
         KEEL_UNSUPPORTED},
        {"qwen3_5", "{'text_config': {'rope_parameters': {'rope_theta': 0}}}",
         "text_config.rope_parameters.rope_theta is 0", KEEL_BAD_FILE},
        {"qwen3_5", "{'architectures': ['Qwen3_5ForSequenceClassification']}", "Classification",
         KEEL_UNSUPPORTED},
        {"qwen3_moe", "{'partial_rotary_factor': 0.5}", "only 1", KEEL_UNSUPPORTED},
        {"qwen3_moe", "{'num_experts_per_tok': 5}", "more than num_experts (4)", KEEL_BAD_FILE},
        {"qwen3_moe", "{'num_experts': 1025}", "num_experts is 1025", KEEL_BAD_FILE},
        {"qwen3_moe", "{'num_experts': 5}", "implies 5 rows of 6", KEEL_BAD_FILE},
        {"qwen3_moe", "{'hidden_size': 1000000}", "times hidden_size", KEEL_UNSUPPORTED},
        {"qwen3_moe", "{'mlp_only_layers': [0.5]}", "layer numbers", KEEL_BAD_FILE},
        {"qwen3_moe", "{'mlp_only_layers': [1, 5000]}", "1.mlp.gate_proj", KEEL_BAD_FILE},
        {"qwen3_moe", "{'use_sliding_window': true, 'sliding_window': 8, 'max_window_layers': 2}",
         "sliding_window (8)", KEEL_UNSUPPORTED},
    };
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        const kl_path folder = write_small(CASES[i].family, CASES[i].patch);
        expect_refusal(folder.text, CASES[i].status, "config.json", CASES[i].cause);
        tiny_model_remove(&folder);
    }
}

static void experts_of_unlike_types_are_refused(void **state) {
    (void)state;
    const kl_path folder = write_small("qwen3_moe", "{}");
    const char *name = "model.layers.1.mlp.experts.2.up_proj.weight";
    weights_file file = weights_load(&folder);
    json_object_set_new(json_object_get(file.header, name), "dtype", json_string("F16"));
    weights_save(&file, &folder, "model.safetensors");
    expect_refusal(folder.text, KEEL_UNSUPPORTED, name, "must have one type");
    tiny_model_remove(&folder);
}

/* Moves the settings into text_config, beside those of a vision model. */
static void nest_config(const kl_path *folder, const char *outer) {
    const kl_path path = kl_path_join(folder->text, "config.json");
    json_t *config = parse_json(outer);
    json_object_set_new(config, "text_config", json_load_file(path.text, 0, NULL));
    json_object_set_new(config, "vision_config", parse_json("{'hidden_act': 'gelu'}"));
    assert_int_equal(json_dump_file(config, path.text, 0), 0);
    json_decref(config);
}

static void change_prefix(const kl_path *folder, const char *prefix) {
    weights_file old = weights_load(folder), renamed = {.header = json_object()};
    const char *name;
    json_t *entry;
    json_object_foreach(old.header, name, entry) {
        char new_name[128];
        snprintf(new_name, sizeof new_name, "%s%s", prefix, name + strlen("model."));
        weights_copy(&renamed, strcmp(name, "lm_head.weight") ? new_name : name, &old, name);
    }
    weights_free(&old);
    weights_save(&renamed, folder, "model.safetensors");
}

static void every_layout_of_a_text_model_is_the_same_model(void **state) {
    (void)state;
    static const char *const PREFIXES[] = {"model.", "model.language_model.", "language_model."};
    const kl_path plain = write_small("qwen3_5_moe", "{'model_type': 'qwen3_5_moe_text'}");
    for (size_t variant = 0; variant < 4 * KL_COUNT(PREFIXES); variant++) {
        const kl_path folder = write_small("qwen3_5_moe", "{}");
        change_prefix(&folder, PREFIXES[variant / 4]);
        if (variant & 1) {
            nest_config(&folder, "{'model_type': 'qwen3_5_moe', 'hidden_size': 1, 'architectures': "
                                 "['Qwen3_5MoeForConditionalGeneration']}");
        }
        if (variant & 2) {
            edit_tensors(&folder, NULL, "model.visual.merger.norm.weight", "lm_head.weight");
            edit_tensors(&folder, NULL, "mtp.layers.0.input_layernorm.weight", "lm_head.weight");
        }
        keel_model *model = open_and_remove(folder);
        assert_int_equal(keel_model_digest(model), digest_of(&plain));
        assert_int_equal(keel_model_get_info(model)->warning_count, variant / 2 % 2);
        if (variant & 2) expect_warning(model, "skipped 2 tensors");
        keel_model_close(model);
    }
    tiny_model_remove(&plain);
}

static void a_stray_tensor_of_the_text_model_is_refused(void **state) {
    (void)state;
    const kl_path folder = write_small("qwen3_5", "{}");
    const char *name = "model.language_model.layers.0.linear_attn.conv1d.bias";
    edit_tensors(&folder, NULL, name, "model.norm.weight");
    expect_refusal(folder.text, KEEL_BAD_FILE, name, "has no place");
    tiny_model_remove(&folder);
}

static void both_levels_of_a_config_can_tie_the_head_and_end_a_reply(void **state) {
    (void)state;
    static const char *const LEVELS[][2] = {
        {"{'model_type': 'qwen3_5', 'eos_token_id': 3, 'tie_word_embeddings': true}",
         "{'eos_token_id': 5}"},
        {"{'model_type': 'qwen3_5', 'eos_token_id': 3, 'tie_word_embeddings': false}",
         "{'eos_token_id': 5, 'tie_word_embeddings': true}"}};
    for (size_t i = 0; i < KL_COUNT(LEVELS); i++) {
        const kl_path folder = write_small("qwen3_5", LEVELS[i][1]);
        nest_config(&folder, LEVELS[i][0]);
        edit_tensors(&folder, "lm_head.weight", NULL, NULL);
        keel_model *model = open_and_remove(folder);
        const keel_model_info *info = keel_model_get_info(model);
        assert_true(info->tied_head);
        assert_int_equal(info->eos_token_count, 2);
        assert_memory_equal(info->eos_tokens, ((int32_t[]){3, 5}), 2 * sizeof(int32_t));
        keel_model_close(model);
    }
}

/* Flips the sign of a tensor's last value. */
static void flip(const kl_path *folder, const json_t *entry) {
    weights_file file = weights_load(folder);
    const json_t *end = json_array_get(json_object_get(entry, "data_offsets"), 1);
    ((unsigned char *)file.data.data)[json_integer_value(end) - 1] ^= 0x80U;
    weights_save(&file, folder, "model.safetensors");
}

static void every_tensor_is_required_and_digested(void **state) {
    (void)state;
    tiny_model tiny = small("qwen3_5_moe");
    for (int32_t fused = 0; fused < 2; fused++) {
        tiny.fused_experts = fused;
        const kl_path folder = tiny_model_write(&tiny);
        const uint64_t digest = digest_of(&folder);
        weights_file whole = weights_load(&folder);
        const char *name;
        json_t *entry;
        json_object_foreach(whole.header, name, entry) {
            flip(&folder, entry);
            assert_int_not_equal(digest_of(&folder), digest);
            edit_tensors(&folder, name, NULL, NULL);
            const bool is_stack = fused && strstr(name, "mlp.experts.");
            expect_refusal(folder.text, KEEL_BAD_FILE, is_stack ? "experts" : name, "is missing");
            const kl_path path = kl_path_join(folder.text, "model.safetensors");
            tiny_model_write_weights(path.text, whole.header, whole.data.data, whole.data.length);
        }
        weights_free(&whole);
        tiny_model_remove(&folder);
    }
}

static void the_digest_follows_settings_that_no_tensor_shows(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"qwen3_moe", "{'num_experts_per_tok': 2}"},
        {"qwen3_moe", "{'norm_topk_prob': false}"},
        {"qwen3_5", "{'partial_rotary_factor': 0}"},
        {"qwen3_5", "{'linear_num_key_heads': 1, 'linear_key_head_dim': 38}"}};
    for (size_t i = 0; i < KL_COUNT(CASES); i++) {
        const kl_path folder = write_small(CASES[i][0], "{}");
        const uint64_t digest = digest_of(&folder);
        patch_config(&folder, CASES[i][1]);
        assert_int_not_equal(digest_of(&folder), digest);
        tiny_model_remove(&folder);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ops_come_in_the_order_that_backends_fuse),
        cmocka_unit_test(info_counts_layers_states_and_experts),
        cmocka_unit_test(the_rotary_width_is_a_share_of_the_head),
        cmocka_unit_test(wrong_settings_are_refused_by_name),
        cmocka_unit_test(experts_of_unlike_types_are_refused),
        cmocka_unit_test(every_layout_of_a_text_model_is_the_same_model),
        cmocka_unit_test(a_stray_tensor_of_the_text_model_is_refused),
        cmocka_unit_test(both_levels_of_a_config_can_tie_the_head_and_end_a_reply),
        cmocka_unit_test(every_tensor_is_required_and_digested),
        cmocka_unit_test(the_digest_follows_settings_that_no_tensor_shows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
