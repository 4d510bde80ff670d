target_sources(keel_objects PRIVATE safetensors.c safetensors_folder.c warnings.c weights.c)
