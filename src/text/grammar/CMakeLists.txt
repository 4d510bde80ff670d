# From patterns, schemas and descriptions to nodes.
target_sources(keel_objects PRIVATE compiler.c dfa.c formats.c free_text.c grammar.c node.c number.c
  parts.c regex.c regex_class.c regex_syntax.c schema.c schema_objects.c schema_scalars.c
  schema_terms.c text_rule.c)
# From nodes to masks.
target_sources(keel_objects PRIVATE matcher.c reading.c stacks.c token_index.c tracker.c)
