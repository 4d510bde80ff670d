keel_add_test(test_observer LIBRARIES engine_harness)

# The program with kernels that can be told to go wrong, for tests/python/test_gate.py.
add_executable(keel_faulty faulty_kernels.c $<TARGET_OBJECTS:keel>)
get_target_property(program_libraries keel LINK_LIBRARIES)
list(FILTER program_libraries INCLUDE REGEX "^keel_")
pkg_check_modules(program_packages REQUIRED IMPORTED_TARGET libedit libcurl)
target_link_libraries(keel_faulty PRIVATE ${program_libraries} PkgConfig::program_packages)
target_link_options(keel_faulty PRIVATE -Wl,--wrap=kl_cpu_isa_choose)
set_target_properties(keel_faulty PROPERTIES OUTPUT_NAME keel
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/faulty)
