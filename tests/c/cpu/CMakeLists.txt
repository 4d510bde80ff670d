add_library(each_isa STATIC each_isa.c)
target_link_libraries(each_isa PUBLIC test_support)

foreach(kernels attention layers matmul rows sampler)
  keel_add_test(test_cpu_${kernels} LIBRARIES each_isa)
endforeach()
keel_add_test(test_cpu_steps LIBRARIES each_isa LABELS threads)
keel_add_test(test_cpu_backend)
