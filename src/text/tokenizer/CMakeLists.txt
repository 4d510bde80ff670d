# The core, which knows no file format.
target_sources(keel_objects PRIVATE added_tokens.c bpe.c decoder.c encode.c nfc.c pattern.c steps.c
  tokenizer.c unicode.c unicode_versions.c vocabulary.c)
# The reader of tokenizer.json and the files beside it.
target_sources(keel_objects PRIVATE json_cursor.c open.c read_components.c read_config.c
  read_fields.c read_model.c)
# The reader of GGUF metadata.
target_sources(keel_objects PRIVATE gguf_byte_level.c gguf_reader.c gguf_sentencepiece.c)
