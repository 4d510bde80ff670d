add_library(tiny_tokenizer STATIC tiny_tokenizer.c)
target_link_libraries(tiny_tokenizer PUBLIC test_support)

keel_add_test(test_encoding LIBRARIES tiny_tokenizer LABELS threads)
keel_add_test(test_text_stream LIBRARIES tiny_tokenizer)
keel_add_test(test_tokenizer_files LIBRARIES tiny_tokenizer)
keel_add_test(test_tokenizer_memory LIBRARIES tiny_tokenizer)
target_link_options(test_tokenizer_memory PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
