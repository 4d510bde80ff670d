target_sources(keel_objects PRIVATE json_value.c messages.c render.c template.c)
