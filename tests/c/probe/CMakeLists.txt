# llama_early_reuse.c needs llama.h, so tests/python/test_probe_llama_cpp.py builds it.
keel_add_test(test_probe SOURCES mock_engine.c LIBRARIES keel_verify)
