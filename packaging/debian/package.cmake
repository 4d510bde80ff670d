# The .deb that cpack builds. One that lacks any GPU code has another name, such as keel-cpu.
get_target_property(has_cuda keel_objects CUDA_KERNELS)
get_target_property(amd_targets keel_objects AMD_TARGETS)
set(name keel)
set(gpus "")
if(has_cuda)
  string(APPEND name -cuda)
  list(APPEND gpus "NVIDIA")
endif()
if(amd_targets)
  string(APPEND name -rocm)
  list(JOIN amd_targets " " targets)
  list(APPEND gpus "AMD ${targets}")
endif()
if(has_cuda AND amd_targets AND NOT KEEL_AMD_TARGETS)
  set(name keel)
elseif(NOT gpus)
  set(name keel-cpu)
  set(gpus "none")
endif()
list(JOIN gpus ", " CPACK_KEEL_GPUS)

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_NAME ${name})
set(CPACK_PACKAGE_CONTACT "The Keel maintainers" CACHE STRING "The package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION "\
A request gets the same logits, bit for bit, alone or in a batch, cached or
cold, on any number of threads. This is the program, its server and the C
library with its header.

GPU code: ${CPACK_KEEL_GPUS}")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
  GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/prepare.cmake)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates) # for downloads
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_BINARY_DIR}/shlibs)
# Packages that link the library will depend on `keel`, which the other names provide.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/shlibs "libkeel 0 keel (>= ${PROJECT_VERSION})\n")
if(NOT name STREQUAL keel)
  set(CPACK_DEBIAN_PACKAGE_PROVIDES "keel (= ${PROJECT_VERSION})")
  set(CPACK_DEBIAN_PACKAGE_CONFLICTS keel)
  set(CPACK_DEBIAN_PACKAGE_REPLACES keel)
endif()
include(CPack)
