target_sources(keel_objects PRIVATE
  access.c arithmetic.c builtins.c call.c clock.c collection_methods.c compare.c evaluate.c
  execute.c format.c globals.c jinja.c lexer.c literals.c loop.c parse_operands.c
  parse_operators.c parse_statements.c parser.c predicates.c repr.c run.c scalar_filters.c
  scope.c sequence_filters.c string.c string_case.c string_methods.c string_ops.c tojson.c
  value.c)
