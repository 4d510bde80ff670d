target_sources(keel_objects PRIVATE cpu_backend.c isa.c reference_runner.c tuned_attention.c
  tuned_matmul.c tuned_report.c tuned_runner.c tuned_weights.c)

# Only these files may use more than the baseline instruction set; isa.c decides whether they run.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(keel_objects PRIVATE kernels/avx2.c kernels/avx512.c)
  # The kernels unroll their own loops. Instrumented, the unrolled copies take minutes to compile.
  if(KEEL_SANITIZE)
    set(level -Os)
  else()
    set(level $<$<CONFIG:Release>:-O2>)
  endif()
  set_source_files_properties(kernels/avx2.c TARGET_DIRECTORY keel_objects
    PROPERTIES COMPILE_OPTIONS "${level};-mavx2;-mfma;-mf16c")
  set_source_files_properties(kernels/avx512.c TARGET_DIRECTORY keel_objects
    PROPERTIES COMPILE_OPTIONS "${level};-mavx512f;-mavx512vl;-mfma;-mf16c")
endif()
