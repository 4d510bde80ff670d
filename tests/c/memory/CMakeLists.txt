# test_out_of_memory.py preloads this. It comes before a sanitizer's runtime, so it cannot use one.
add_library(failing_memory MODULE failing_memory.c)
set_target_properties(failing_memory PROPERTIES C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_compile_options(failing_memory PRIVATE -fno-sanitize=all)
target_link_options(failing_memory PRIVATE -fno-sanitize=all)
target_link_libraries(failing_memory PRIVATE ${CMAKE_DL_LIBS})
