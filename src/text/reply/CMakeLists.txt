target_sources(keel_objects PRIVATE format.c parser.c reply_grammar.c syntax.c)
