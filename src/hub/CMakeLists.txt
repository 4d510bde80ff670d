pkg_check_modules(hub_libraries REQUIRED IMPORTED_TARGET libcurl>=7.85 libcrypto>=3)

add_library(keel_hub STATIC
  api.c cache.c client.c download.c failure.c gguf.c hub.c names.c settings.c snapshot.c)
target_include_directories(keel_hub PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(keel_hub PRIVATE KEEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(keel_hub PUBLIC keel_terminal PRIVATE PkgConfig::hub_libraries PkgConfig::jansson)
