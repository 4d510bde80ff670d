add_library(engine_harness STATIC harness.c late_backend.c)
target_link_libraries(engine_harness PUBLIC test_support)

add_library(backend_spy OBJECT backend_spy.c)
target_link_libraries(backend_spy PUBLIC engine_harness)
target_link_options(backend_spy INTERFACE -Wl,--wrap=kl_backend_create)

keel_add_test(test_scheduler)
keel_add_test(test_request_options LIBRARIES engine_harness)
keel_add_test(test_stopping LIBRARIES engine_harness)
keel_add_test(test_resume LIBRARIES engine_harness)
keel_add_test(test_recurrent LIBRARIES engine_harness)
keel_add_test(test_embeddings LIBRARIES engine_harness)
keel_add_test(test_overlap LIBRARIES backend_spy)
keel_add_test(test_choices LIBRARIES backend_spy)
keel_add_test(test_isolation LIBRARIES backend_spy)
keel_add_test(test_context LIBRARIES backend_spy)
keel_add_test(test_engine_threads LIBRARIES backend_spy LABELS threads)

keel_add_test(test_prefix_cache LIBRARIES engine_harness)
target_link_options(test_prefix_cache PRIVATE -Wl,--wrap=XXH3_64bits_withSeed)

keel_add_test(test_constraints LIBRARIES engine_harness LABELS threads)
target_link_options(test_constraints PRIVATE -Wl,--wrap=keel_matcher_get_mask)

keel_add_test(test_start_up)
foreach(function kl_open_chosen_gpu keel_run_self_test kl_backend_create)
  target_link_options(test_start_up PRIVATE -Wl,--wrap=${function})
endforeach()

keel_add_test(test_allocation LIBRARIES engine_harness)
foreach(function malloc calloc realloc reallocarray aligned_alloc strdup mmap)
  target_link_options(test_allocation PRIVATE -Wl,--wrap=${function})
endforeach()

# Sanitizers slow the scalar arithmetic severalfold, and the replay of `hopper` most of all.
if(KEEL_SANITIZE)
  set(fewer_rounds --rounds 2)
else()
  add_test(NAME test_no_drift_hopper COMMAND test_no_drift --numerics hopper --rounds 2)
  add_test(NAME test_no_drift_quantized COMMAND test_no_drift --quantized)
  set_tests_properties(test_no_drift_hopper test_no_drift_quantized PROPERTIES TIMEOUT 300)
endif()
keel_add_test(test_no_drift SOURCES workload.c LIBRARIES engine_harness ARGUMENTS ${fewer_rounds})
foreach(numerics portable hopper ampere)
  add_test(NAME test_no_drift_cuda_${numerics}
    COMMAND test_no_drift --device cuda --numerics ${numerics})
  add_test(NAME test_no_drift_cuda_${numerics}_quantized
    COMMAND test_no_drift --device cuda --numerics ${numerics} --quantized)
  set_tests_properties(test_no_drift_cuda_${numerics} test_no_drift_cuda_${numerics}_quantized
    PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 LABELS gpu)
endforeach()
add_test(NAME test_no_drift_cuda_hopper_mma
  COMMAND test_no_drift --device cuda --numerics hopper --gpu-kernels mma)
set_tests_properties(test_no_drift_cuda_hopper_mma
  PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 LABELS gpu)

add_executable(bench_step_overhead bench_step_overhead.c)
target_link_libraries(bench_step_overhead PRIVATE engine_harness)
set_target_properties(bench_step_overhead
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
