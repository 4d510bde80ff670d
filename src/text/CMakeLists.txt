target_sources(keel_objects PRIVATE text_stream.c utf8.c)
add_subdirectory(tokenizer)
add_subdirectory(jinja)
add_subdirectory(chat)
