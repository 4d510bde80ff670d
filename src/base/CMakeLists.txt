target_sources(keel_objects PRIVATE buffer.c dtype.c error.c file.c library.c mapping.c
  options.c tensor.c)
target_sources(keel_objects PRIVATE memory.c pool.c system.c thread.c)
