add_executable(keel flags.c main.c pull.c report.c)
target_include_directories(keel PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(keel PRIVATE keel_hub keel_static)
set_target_properties(keel PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
