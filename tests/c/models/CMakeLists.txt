foreach(name test_model_plan test_model_config test_model_files test_model_hybrids test_model_gguf)
  keel_add_test(${name} SOURCES checkpoint.c)
endforeach()
keel_add_test(test_model_text SOURCES checkpoint.c LABELS threads)
