target_sources(keel_objects PRIVATE gpu_backend.c hip_driver.c memory.c observation.c queue.c
  step_inputs.c tensor_core_check.c)
target_sources(keel_objects PRIVATE program.c lowering.c lower_attention.c lower_experts.c
  lower_matmuls.c lower_recurrent.c)
target_sources(keel_objects PRIVATE launcher.c launch_attention.c hopper_matmul.c hopper_packing.c
  portable_matmul.c portable_packer.c)
target_sources(keel_objects PRIVATE hopper_tiling.c matmul_variants.c narrow_tiling.c wide_tiling.c)

# Each module is one file of kernels/. It is compiled for each vendor that can run it, and embedded.
set(portable_modules
  portable/attention
  portable/elementwise
  portable/experts
  portable/matmul
  portable/prepare_heads
  portable/quantized_matmul
  portable/recurrent
  portable/sample)
set(tensor_core_files decode_attention embed narrow_floats narrow_quantized prefill_attention
  tensor_core wide_floats wide_quantized)
set(hopper_only_files direct_floats direct_heads)

# keel_embed(VENDOR MODULE SOURCE TARGET IMAGE COMPILER...)
macro(keel_embed vendor module source target image)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${vendor}/${image})
  cmake_path(GET path PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${path}
    COMMAND ${ARGN} -I${PROJECT_SOURCE_DIR}/src -MD -MF ${path}.d -o ${path}
      ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source}.cu
    DEPENDS kernels/${source}.cu DEPFILE ${path}.d
    COMMENT "Compiling ${vendor}/${image}" VERBATIM)
  string(MAKE_C_IDENTIFIER kl_${vendor}_${image} symbol)
  list(APPEND images ${path})
  string(APPEND embeddings "EMBED(${symbol}, \"${path}\")\n")
  string(APPEND ${vendor}_entries "    {\"${module}\", \"${target}\", ${symbol}},\n")
endmacro()

# ---- NVIDIA ----

if(KEEL_GPU)
  find_package(CUDAToolkit 12.4 QUIET)
endif()
if(KEEL_GPU AND CUDAToolkit_FOUND)
  message(STATUS "Building CUDA kernels with ${CUDAToolkit_NVCC_EXECUTABLE}")
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -O3 -fmad=false -prec-div=true
    -prec-sqrt=true -ftz=false)
  if(KEEL_WERROR)
    list(APPEND nvcc -Werror=all-warnings)
  endif()
  # Cards without machine code here have the driver compile the newest PTX that they can run. From
  # Hopper on that must be compute_90's, since only it waits for a kernel that it overlaps.
  foreach(module ${portable_modules})
    keel_embed(cuda ${module} ${module} any ${module}.fatbin ${nvcc}
      -gencode=arch=compute_75,code=compute_75
      -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
      -gencode=arch=compute_90,code=compute_90)
  endforeach()
  foreach(file ${tensor_core_files} ${hopper_only_files})
    keel_embed(cuda hopper/${file} hopper/${file} sm_90 hopper/${file}.fatbin ${nvcc}
      -gencode=arch=compute_90a,code=sm_90a)
  endforeach()
  foreach(file ${tensor_core_files})
    keel_embed(cuda mma/${file} hopper/${file} sm_80 mma/${file}.fatbin ${nvcc} -DKL_MMA_SET
      -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
  endforeach()
  set_target_properties(keel_objects PROPERTIES CUDA_KERNELS ON)
  target_sources(keel_objects PRIVATE cuda_driver.c)
  set_source_files_properties(cuda_driver.c TARGET_DIRECTORY keel_objects
    PROPERTIES COMPILE_OPTIONS "-isystem;${CUDAToolkit_BIN_DIR}/../include")
else()
  message(STATUS "Building without CUDA kernels, which need nvcc 12.4 or later")
  target_sources(keel_objects PRIVATE cuda_absent.c)
endif()

# ---- AMD ----

# A code object for a whole generation would need ROCm 6.4, so each target has its own.
set(amd_targets ${KEEL_AMD_TARGETS})
if(KEEL_GPU AND NOT amd_targets)
  set(amd_targets gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201)
endif()
if(amd_targets)
  find_program(KEEL_HIP_COMPILER NAMES clang-19 clang-20 clang-21 clang-22
    DOC "The clang, 19 or later, that compiles kernels for AMD GPUs")
endif()
if(KEEL_HIP_COMPILER)
  execute_process(COMMAND ${KEEL_HIP_COMPILER} -print-prog-name=lld OUTPUT_VARIABLE lld
    OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(amd_targets AND EXISTS "${lld}")
  message(STATUS "Building AMD kernels with ${KEEL_HIP_COMPILER}")
  set(clang ${KEEL_HIP_COMPILER} -x hip --offload-device-only --no-gpu-bundle-output -nogpulib
    -nogpuinc -mcode-object-version=5 -O3 -ffp-contract=off -fno-gpu-flush-denormals-to-zero
    -fhip-fp32-correctly-rounded-divide-sqrt -Wall -Wextra -Wno-unused-function)
  if(KEEL_WERROR)
    list(APPEND clang -Werror)
  endif()
  foreach(target ${amd_targets})
    foreach(module ${portable_modules})
      keel_embed(hip ${module} ${module} ${target} ${target}/${module}.hsaco ${clang}
        --offload-arch=${target})
    endforeach()
  endforeach()
  # The tests' double of the HIP runtime compiles the same modules for the CPU.
  set_target_properties(keel_objects PROPERTIES
    AMD_TARGETS "${amd_targets}" PORTABLE_MODULES "${portable_modules}")
else()
  message(STATUS "Building without AMD kernels, which need clang and lld 19 or later")
endif()

configure_file(modules.c.in modules.c @ONLY)
set(embedder ${CMAKE_CURRENT_BINARY_DIR}/modules.c)
add_custom_target(keel_gpu_kernels DEPENDS ${images})
add_dependencies(keel_objects keel_gpu_kernels)
target_sources(keel_objects PRIVATE ${embedder})
set_source_files_properties(${embedder} TARGET_DIRECTORY keel_objects
  PROPERTIES OBJECT_DEPENDS "${images}")
