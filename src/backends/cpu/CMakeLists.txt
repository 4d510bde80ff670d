target_sources(keel_objects PRIVATE cpu_backend.c isa.c reference_runner.c tuned_attention.c
  tuned_experts.c tuned_limits.c tuned_matmul.c tuned_recurrent.c tuned_report.c tuned_runner.c tuned_weights.c)

# The kernels unroll their own loops. Instrumented, the unrolled copies take minutes to compile.
if(KEEL_SANITIZE)
  set(level -Os)
else()
  set(level $<$<CONFIG:Release>:-O2>)
endif()

# Only these files may use more than the baseline instruction set; isa.c decides whether they run.
function(keel_add_kernels name)
  target_sources(keel_objects PRIVATE kernels/${name}.c)
  set_source_files_properties(kernels/${name}.c TARGET_DIRECTORY keel_objects
    PROPERTIES COMPILE_OPTIONS "${level};${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx512 -mavx512f -mavx512vl -mavx512bw -mfma -mf16c)
  keel_add_kernels(avx2 -mavx2 -mfma -mf16c)
  keel_add_kernels(avx512 ${avx512})
  keel_add_kernels(avx512_vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  keel_add_kernels(neon -march=armv8.2-a+dotprod)
endif()
