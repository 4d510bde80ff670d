add_library(keel_terminal STATIC progress.c size.c)
target_include_directories(keel_terminal PUBLIC ${PROJECT_SOURCE_DIR}/src)
