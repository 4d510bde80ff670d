target_sources(keel_objects PRIVATE gpu_backend.c hopper_tiling.c launcher.c memory.c program.c
  queue.c step_inputs.c tensor_core_check.c)

if(KEEL_GPU)
  find_package(CUDAToolkit 12.4 QUIET)
endif()
if(NOT KEEL_GPU OR NOT CUDAToolkit_FOUND)
  message(STATUS "Building without CUDA kernels, which need nvcc 12.4 or later")
  target_sources(keel_objects PRIVATE cuda_absent.c)
  return()
endif()
message(STATUS "Building CUDA kernels with ${CUDAToolkit_NVCC_EXECUTABLE}")

# Each module is one file of kernels/, compiled to a fat binary and embedded.
set(modules
  portable/attention portable/elementwise portable/matmul portable/prepare_heads portable/sample
  hopper/decode_attention hopper/narrow_matmul hopper/prefill_attention hopper/tensor_core
  hopper/wide_matmul)

# Cards without machine code here have the driver compile the newest PTX that they can run. From
# Hopper on that must be compute_90's, since only it waits for a kernel that it overlaps.
set(portable_targets -gencode=arch=compute_75,code=compute_75 -gencode=arch=compute_80,code=sm_80
  -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90)
set(hopper_targets -gencode=arch=compute_90a,code=sm_90a)
set(nvcc_flags -fatbin -std=c++17 -O3 -fmad=false -prec-div=true -prec-sqrt=true -ftz=false
  -I${PROJECT_SOURCE_DIR}/src)
if(KEEL_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()

foreach(module ${modules})
  string(REPLACE "/" "_" symbol kl_cuda_${module})
  cmake_path(GET module PARENT_PATH family)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.fatbin)
  add_custom_command(OUTPUT ${image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} ${${family}_targets}
      -MD -MF ${image}.d -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${module}.cu
    DEPENDS kernels/${module}.cu DEPFILE ${image}.d
    COMMENT "Compiling the CUDA kernels of ${module}" VERBATIM)
  list(APPEND images ${image})
  string(COMPARE EQUAL ${family} hopper needs_hopper)
  string(APPEND embeddings "EMBED(${symbol}, \"${image}\")\n")
  string(APPEND entries "    {\"${module}\", ${symbol}, ${needs_hopper}},\n")
endforeach()

configure_file(cuda_modules.c.in cuda_modules.c @ONLY)
set(embedder ${CMAKE_CURRENT_BINARY_DIR}/cuda_modules.c)
add_custom_target(keel_cuda_kernels DEPENDS ${images})
add_dependencies(keel_objects keel_cuda_kernels)
target_sources(keel_objects PRIVATE cuda_driver.c ${embedder})
set_source_files_properties(${embedder} TARGET_DIRECTORY keel_objects
  PROPERTIES OBJECT_DEPENDS "${images}")
set_source_files_properties(cuda_driver.c TARGET_DIRECTORY keel_objects
  PROPERTIES COMPILE_OPTIONS "-isystem;${CUDAToolkit_BIN_DIR}/../include")
