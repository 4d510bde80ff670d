target_sources(keel_objects PRIVATE json.c)
