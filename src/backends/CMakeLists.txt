target_sources(keel_objects PRIVATE backend.c expansion.c observer.c settings.c)
add_subdirectory(cpu)
add_subdirectory(gpu)
