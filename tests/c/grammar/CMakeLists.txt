keel_add_test(test_grammar LIBRARIES tiny_tokenizer LABELS threads)
target_link_options(test_grammar PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
