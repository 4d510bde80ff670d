# cpack runs this on the installed files, before it packs them.
if(NOT CPACK_PACKAGE_NAME STREQUAL keel AND NOT CPACK_KEEL_PARTIAL)
  message(FATAL_ERROR "This build lacks GPU code. It has: ${CPACK_KEEL_GPUS}.\n"
    "A release needs nvcc 12.4 or later on the PATH, clang and lld 19, KEEL_GPU on and "
    "KEEL_AMD_TARGETS empty. `make package PARTIAL=1` packs what there is, as "
    "${CPACK_PACKAGE_NAME}.")
endif()

# Where Debian's places differ from those under /usr/local.
set(share ${CPACK_TEMPORARY_DIRECTORY}/usr/share)
execute_process(COMMAND gzip -9n ${share}/man/man1/keel.1 COMMAND_ERROR_IS_FATAL ANY)
file(RENAME ${share}/zsh/site-functions ${share}/zsh/vendor-completions)
file(REMOVE ${share}/doc/keel/LICENSE)
file(RENAME ${share}/doc/keel ${share}/doc/${CPACK_PACKAGE_NAME})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/copyright DESTINATION ${share}/doc/${CPACK_PACKAGE_NAME}
  NO_SOURCE_PERMISSIONS)
