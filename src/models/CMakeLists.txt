target_sources(keel_objects PRIVATE
  blocks.c builder.c config.c config_json.c digest.c family.c fields.c folder.c
  generation_json.c model.c model_text.c rotary.c rotary_json.c
  families/llama.c families/mistral.c families/qwen2.c families/qwen3.c)
