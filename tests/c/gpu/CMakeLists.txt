keel_add_test(test_gpu_host)

# Each of these programs takes the profile, and is skipped without a GPU that runs it.
foreach(name test_gpu_kernels test_gpu_replay test_gpu_sampling)
  add_executable(${name} ${name}.c gpu_fixture.c)
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  foreach(profile portable hopper ampere)
    add_test(NAME ${name}_${profile} COMMAND ${name} ${profile})
    set_tests_properties(${name}_${profile} PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
  endforeach()
  add_test(NAME ${name}_hopper_mma COMMAND ${name} --gpu-kernels mma hopper)
  set_tests_properties(${name}_hopper_mma PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
endforeach()

add_executable(bench_step_cliffs bench_step_cliffs.c)
target_link_libraries(bench_step_cliffs PRIVATE test_support)
set_target_properties(bench_step_cliffs
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# The double of the HIP runtime poses as a gfx1151, and its fibers are written for x86-64.
get_target_property(amd_targets keel_objects AMD_TARGETS)
if(NOT gfx1151 IN_LIST amd_targets OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()
add_subdirectory(hip_double)
keel_add_test(test_hip LIBRARIES hip_double)
if(NOT KEEL_SANITIZE)
  add_test(NAME test_no_drift_hip_double COMMAND test_no_drift --device rocm --rounds 1 --crowd 3)
  set_tests_properties(test_no_drift_hip_double PROPERTIES TIMEOUT 300 ENVIRONMENT
    "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:hip_double>;HIP_DOUBLE_DEVICES=gfx1151/shared")
endif()
