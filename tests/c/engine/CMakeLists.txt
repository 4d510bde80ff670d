add_library(engine_harness STATIC harness.c)
target_link_libraries(engine_harness PUBLIC test_support)

keel_add_test(test_no_drift SOURCES workload.c LIBRARIES engine_harness)
add_test(NAME test_no_drift_hopper COMMAND test_no_drift --numerics hopper --rounds 1)
set_tests_properties(test_no_drift_hopper PROPERTIES TIMEOUT 300)
foreach(numerics portable hopper)
  add_test(NAME test_no_drift_cuda_${numerics}
    COMMAND test_no_drift --device cuda --numerics ${numerics})
  set_tests_properties(test_no_drift_cuda_${numerics}
    PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 LABELS gpu)
endforeach()
