target_sources(keel_objects PRIVATE gguf.c gguf_paths.c gguf_weights.c
  safetensors.c safetensors_folder.c warnings.c weights.c)
