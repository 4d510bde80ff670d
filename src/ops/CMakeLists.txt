target_sources(keel_objects PRIVATE
  elementary.c plan.c reference.c reference_sampling.c tensor_core.c)
target_sources(keel_objects PRIVATE quantized.c reference_experts.c reference_recurrent.c)
