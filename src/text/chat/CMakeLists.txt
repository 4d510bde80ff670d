target_sources(keel_objects PRIVATE json_value.c marks.c messages.c render.c template.c)
