pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support/testing.c support/tiny_gguf.c support/tiny_model.c)
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC keel_static PkgConfig::cmocka)

# keel_add_test(NAME [SOURCES more.c...] [LIBRARIES more...] [LABELS label...]
#   [ARGUMENTS word...]) builds NAME.c.
# Tests labelled "threads" also run under ThreadSanitizer; those labelled "gpu" need a GPU.
function(keel_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES;LABELS;ARGUMENTS")
  add_executable(${name} ${name}.c ${test_SOURCES})
  target_link_libraries(${name} PRIVATE test_support ${test_LIBRARIES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name} ${test_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 LABELS "${test_LABELS}")
endfunction()

foreach(area base tokenizer chat grammar ops cpu gpu models engine observer program probe server
    memory)
  add_subdirectory(${area})
endforeach()
