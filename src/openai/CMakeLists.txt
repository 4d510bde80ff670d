pkg_check_modules(libcrypto REQUIRED IMPORTED_TARGET libcrypto>=3)

add_library(keel_openai STATIC buffer.c call.c error.c fields.c json_input.c logprobs.c prompts.c
  reply.c request.c response.c suggestion.c tokenizer_api.c
  chat_message.c embeddings.c parts.c reply_shape.c tool_history.c
  messages_reply.c messages_request.c responses_reply.c responses_request.c translation.c
  typed_events.c)
target_include_directories(keel_openai PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(keel_openai PUBLIC keel_static PkgConfig::jansson PkgConfig::text_libraries
  PkgConfig::libcrypto)
