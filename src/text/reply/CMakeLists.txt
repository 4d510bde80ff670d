target_sources(keel_objects PRIVATE format.c parameter.c parser.c reply_grammar.c syntax.c)
