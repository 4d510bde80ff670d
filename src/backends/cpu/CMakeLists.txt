target_sources(keel_objects PRIVATE cpu_backend.c reference_runner.c)
