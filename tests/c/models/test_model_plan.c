/* From a sound checkpoint to a plan: the order of ops, their weights, and the head. */
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "models/checkpoint.h"
#include "models/model.h"
#include "ops/scalar.h"

#define EMBEDDING "model.embed_tokens.weight"
#define HEAD "lm_head.weight"

static const kl_op *find_op(const keel_model *model, const char *name) {
    const kl_plan *plan = kl_model_plan(model);
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (strcmp(plan->ops[i].name, name) == 0) return &plan->ops[i];
    }
    fail_msg("there is no op %s", name);
    return plan->ops;
}

static void ops_come_in_the_order_that_backends_fuse(void **state) {
    (void)state;
    static const char *const LAYER[] = {"attn.q",      "attn.k",      "attn.v",      "attn.q_norm",
                                        "attn.k_norm", "attn.q_rope", "attn.k_rope", "attn.attend",
                                        "attn.out",    "mlp.gate",    "mlp.up",      "mlp.swiglu",
                                        "mlp.down"};
    const kl_path folder = checkpoint_create("qwen3");
    keel_model *model = open_model(&folder);
    const kl_plan *plan = kl_model_plan(model);
    assert_int_equal(plan->op_count, 2 + 2 * KL_COUNT(LAYER));
    assert_string_equal(plan->ops[0].name, "embed");
    assert_string_equal(kl_plan_head(plan)->name, "lm_head");
    for (size_t i = 0; i < 2 * KL_COUNT(LAYER); i++) {
        char name[64];
        snprintf(name, sizeof name, "layers.%zu.%s", i / KL_COUNT(LAYER),
                 LAYER[i % KL_COUNT(LAYER)]);
        const kl_op *op = &plan->ops[1 + i];
        assert_string_equal(op->name, name);
        assert_int_equal(op->adds_to_output, strstr(name, ".out") || strstr(name, ".down"));
        assert_int_equal(op->output, plan->ops[1 + i % KL_COUNT(LAYER)].output);
    }
    const kl_op *q = find_op(model, "layers.1.attn.q"), *gate = find_op(model, "layers.1.mlp.gate");
    assert_non_null(q->gain);
    assert_ptr_equal(q[1].gain, q->gain);
    assert_ptr_equal(q[2].gain, q->gain);
    assert_ptr_equal(gate[1].gain, gate->gain);
    assert_ptr_not_equal(gate->gain, q->gain);
    assert_true(gate[2].output != gate[0].output && gate[2].output != gate[1].output);
    assert_int_equal(find_op(model, "layers.1.attn.attend")->cache_layer, 1);
    assert_int_equal(plan->attention.layers, 2);
    keel_model_close(model);
    tiny_model_remove(&folder);
}

static void only_qwen2_has_biases_and_only_qwen3_head_norms(void **state) {
    (void)state;
    static const char *const FAMILIES[] = {"llama", "mistral", "qwen2", "qwen3"};
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        const kl_path folder = checkpoint_create(FAMILIES[i]);
        keel_model *model = open_model(&folder);
        assert_string_equal(keel_model_get_info(model)->architecture, FAMILIES[i]);
        const kl_op *v = find_op(model, "layers.0.attn.v");
        assert_int_equal(v->bias != NULL, strcmp(FAMILIES[i], "qwen2") == 0);
        assert_int_equal(v[1].kind == KL_OP_HEAD_NORM, strcmp(FAMILIES[i], "qwen3") == 0);
        assert_null(find_op(model, "layers.0.attn.out")->bias);
        keel_model_close(model);
        tiny_model_remove(&folder);
    }
}

static float stored_value(const char *bytes, kl_dtype dtype) {
    uint32_t bits = 0;
    memcpy(&bits, bytes, kl_dtype_size(dtype));
    if (dtype == KL_F32) return kl_from_bits(bits);
    return dtype == KL_BF16 ? kl_from_bits(bits << 16) : kl_from_f16((uint16_t)bits);
}

static const char *stored_bytes(const weights_file *file, const char *name) {
    const json_t *offsets = json_object_get(json_object_get(file->header, name), "data_offsets");
    return file->data.data + json_integer_value(json_array_get(offsets, 0));
}

static void matrices_stay_as_stored_and_vectors_widen(void **state) {
    (void)state;
    for (kl_dtype dtype = 0; dtype <= KL_F32; dtype++) {
        tiny_model tiny = tiny_model_default();
        tiny.dtype = dtype;
        const kl_path folder = tiny_model_write(&tiny);
        weights_file file = weights_load(&folder);
        keel_model *model = open_model(&folder);
        const kl_op *head = find_op(model, "lm_head");
        assert_int_equal(head->weight->dtype, dtype);
        assert_non_null(head->weight->mapping.data);
        assert_memory_equal(head->weight->data, stored_bytes(&file, HEAD),
                            (size_t)tiny.vocabulary * kl_tensor_row_bytes(head->weight));
        const char *gain = stored_bytes(&file, "model.norm.weight");
        for (size_t i = 0; i < (size_t)tiny.hidden; i++) {
            const float expected = stored_value(gain + i * kl_dtype_size(dtype), dtype);
            assert_same_floats(&head->gain[i], &expected, 1);
        }
        keel_model_close(model);
        weights_free(&file);
        tiny_model_remove(&folder);
    }
}

static void info_counts_what_the_file_holds(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("qwen3");
    weights_file file = weights_load(&folder);
    keel_model *model = open_model(&folder);
    const keel_model_info *info = keel_model_get_info(model);
    assert_int_equal(info->tensor_count, json_object_size(file.header));
    assert_int_equal(info->weight_bytes, file.data.length);
    assert_int_equal(info->parameters, file.data.length / 2);
    assert_int_equal(info->kv_bytes_per_token, 2 * 2 * 2 * 2 * 22);
    assert_int_equal(info->warning_count, 0);
    const keel_tensor_info *first = keel_model_get_tensor(model, 0);
    assert_string_equal(first->name, HEAD);
    assert_string_equal(first->type, "BF16");
    assert_int_equal(first->rows, 211);
    assert_int_equal(first->columns, 74);
    assert_null(keel_model_get_tensor(model, info->tensor_count));
    keel_model_close(model);
    weights_free(&file);
    tiny_model_remove(&folder);
}

static void expect_head(const kl_path *folder, const char *name, bool tied, const char *warning) {
    keel_model *model = open_model(folder);
    const kl_tensor *head = find_op(model, "lm_head")->weight;
    assert_string_equal(head->name, name);
    assert_int_equal(head == find_op(model, "embed")->weight, tied);
    assert_int_equal(keel_model_get_info(model)->tied_head, tied);
    assert_int_equal(keel_model_get_info(model)->warning_count, warning != NULL);
    if (warning) expect_warning(model, warning);
    keel_model_close(model);
}

static void the_head_is_the_one_that_transformers_uses(void **state) {
    (void)state;
    const kl_path folder = checkpoint_create("llama");
    expect_head(&folder, HEAD, false, NULL);
    patch_config(&folder, "{'tie_word_embeddings': true}");
    expect_head(&folder, HEAD, false, "differs from the embedding");
    edit_tensors(&folder, HEAD, HEAD, EMBEDDING);
    expect_head(&folder, EMBEDDING, true, NULL);
    edit_tensors(&folder, EMBEDDING, NULL, NULL);
    expect_head(&folder, HEAD, true, NULL);
    edit_tensors(&folder, HEAD, EMBEDDING, HEAD);
    expect_head(&folder, EMBEDDING, true, NULL);
    patch_config(&folder, "{'tie_word_embeddings': false}");
    expect_refusal(folder.text, KEEL_BAD_FILE, "model.safetensors", HEAD " is missing");
    tiny_model_remove(&folder);
}

static void a_tied_head_that_differs_in_its_last_byte_is_noticed(void **state) {
    (void)state;
    tiny_model tiny = tiny_model_default();
    tiny.tied = true;
    tiny.vocabulary = 2500;
    const kl_path folder = tiny_model_write(&tiny);
    edit_tensors(&folder, NULL, HEAD, EMBEDDING);
    weights_file file = weights_load(&folder);
    file.data.data[file.data.length - 1] ^= 1;
    weights_save(&file, &folder, "model.safetensors");
    expect_head(&folder, HEAD, false, "differs from the embedding");
    tiny_model_remove(&folder);
}

static void names_may_lack_the_model_prefix(void **state) {
    (void)state;
    const kl_path usual = checkpoint_create("qwen3"), bare = checkpoint_create("qwen3");
    weights_file old = weights_load(&bare), renamed = {.header = json_object()};
    const char *name;
    json_t *entry;
    json_object_foreach(old.header, name, entry) {
        weights_copy(&renamed, strcmp(name, HEAD) ? name + strlen("model.") : name, &old, name);
    }
    weights_free(&old);
    weights_save(&renamed, &bare, "model.safetensors");
    keel_model *expected = open_model(&usual), *actual = open_model(&bare);
    expect_same_plans(actual, expected);
    keel_model_close(actual);
    keel_model_close(expected);
    tiny_model_remove(&bare);
    tiny_model_remove(&usual);
}

static void extra_tensors_are_errors_only_in_the_forward_pass(void **state) {
    (void)state;
    static const char *const HARMFUL[] = {"model.layers.0.self_attn.o_proj.bias",
                                          "model.layers.2.input_layernorm.weight",
                                          "model.layers.1.mlp.up_proj.lora_A.weight",
                                          "model.norm.bias",
                                          "lm_head.bias",
                                          "model.embed_positions.weight",
                                          "norm.weight"};
    const kl_path folder = checkpoint_create("llama");
    for (size_t i = 0; i < KL_COUNT(HARMFUL); i++) {
        edit_tensors(&folder, NULL, HARMFUL[i], "model.norm.weight");
        expect_refusal(folder.text, KEEL_BAD_FILE, "model.safetensors", HARMFUL[i]);
        edit_tensors(&folder, HARMFUL[i], NULL, NULL);
    }
    edit_tensors(&folder, NULL, "model.layers.0.self_attn.rotary_emb.inv_freq",
                 "model.norm.weight");
    edit_tensors(&folder, NULL, "v_head.summary.weight", "model.norm.weight");
    keel_model *model = open_model(&folder);
    expect_warning(model, "skipped 2 tensors");
    assert_int_equal(keel_model_get_info(model)->tensor_count, 21);
    keel_model_close(model);
    tiny_model_remove(&folder);
}

static void every_tensor_is_required(void **state) {
    (void)state;
    static const char *const FAMILIES[] = {"qwen2", "qwen3"};
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        const kl_path folder = checkpoint_create(FAMILIES[i]);
        weights_file whole = weights_load(&folder);
        const char *name;
        json_t *entry;
        json_object_foreach(whole.header, name, entry) {
            edit_tensors(&folder, name, "aside", name);
            expect_refusal(folder.text, KEEL_BAD_FILE, "model.safetensors", name);
            edit_tensors(&folder, "aside", name, "aside");
        }
        weights_free(&whole);
        tiny_model_remove(&folder);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ops_come_in_the_order_that_backends_fuse),
        cmocka_unit_test(only_qwen2_has_biases_and_only_qwen3_head_norms),
        cmocka_unit_test(matrices_stay_as_stored_and_vectors_widen),
        cmocka_unit_test(info_counts_what_the_file_holds),
        cmocka_unit_test(the_head_is_the_one_that_transformers_uses),
        cmocka_unit_test(a_tied_head_that_differs_in_its_last_byte_is_noticed),
        cmocka_unit_test(names_may_lack_the_model_prefix),
        cmocka_unit_test(extra_tensors_are_errors_only_in_the_forward_pass),
        cmocka_unit_test(every_tensor_is_required),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
