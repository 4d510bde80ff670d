# The double takes the runtime's own name, so a program finds it through LD_LIBRARY_PATH.
add_library(hip_double SHARED lanes.c memory.c module.c record.c runtime.c stream.c)
target_include_directories(hip_double PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(hip_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
set_target_properties(hip_double PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/hip_double)

# The kernels are compiled as C. Their own compilers judge their style.
get_target_property(kernels keel_objects PORTABLE_MODULES)
list(TRANSFORM kernels REPLACE .+ ${PROJECT_SOURCE_DIR}/src/backends/gpu/kernels/\\0.cu)
set(kernel_options -include ${CMAKE_CURRENT_SOURCE_DIR}/dialect.h -O2 -march=x86-64-v3
  -fno-strict-aliasing -Wno-conversion -Wno-sign-conversion -Wno-pedantic -Wno-missing-prototypes -Wno-unknown-pragmas
  -Wno-maybe-uninitialized -Wno-shadow -Wno-sign-compare)
target_sources(hip_double PRIVATE ${kernels})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE C COMPILE_OPTIONS "${kernel_options}")
