target_sources(keel_objects PRIVATE
  block_delta_net.c block_experts.c blocks.c builtin.c layers_json.c
  builder.c config.c config_json.c digest.c family.c fields.c folder.c
  generation.c generation_json.c model.c model_text.c rotary.c rotary_json.c
  families/llama.c families/mistral.c families/qwen2.c families/qwen3.c
  families/qwen3_5.c families/qwen3_moe.c)
target_sources(keel_objects PRIVATE gguf_config.c gguf_generation.c gguf_model.c gguf_names.c)
