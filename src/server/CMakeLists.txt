pkg_check_modules(server_libraries REQUIRED IMPORTED_TARGET
  libevent_core>=2.1.8 libevent_extra libevent_pthreads libcrypto>=3)

add_library(keel_server STATIC
  access.c generation.c health.c listener.c metrics.c models.c page.c routes.c server.c task.c
  tokenizer_routes.c workers.c
  http/acceptor.c http/connection.c http/reply.c http/request.c http/unread.c)
target_link_libraries(keel_server PUBLIC keel_openai PkgConfig::server_libraries)

set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
set_source_files_properties(page.c PROPERTIES
  COMPILE_DEFINITIONS KEEL_PAGE_FOLDER="${page}"
  OBJECT_DEPENDS "${page}/index.html;${page}/page.js;${page}/page.css")
