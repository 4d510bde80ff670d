# What `cmake --install` gives. docs/install.md lists it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS keel_shared EXPORT keel INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/include/keel.h TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/keel)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/keel)
write_basic_package_version_file(keelConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT keel NAMESPACE keel:: FILE keelConfig.cmake DESTINATION ${cmake_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/keelConfigVersion.cmake DESTINATION ${cmake_folder})

# Its paths start from the file itself, since the prefix may change after configuring.
file(RELATIVE_PATH library_to_header ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(keel.pc.in keel.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/keel.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT KEEL_PROGRAM)
  return()
endif()

install(TARGETS keel)
install(FILES ${PROJECT_SOURCE_DIR}/deploy/keel@.service DESTINATION lib/systemd/system)
set(data ${CMAKE_INSTALL_DATAROOTDIR})
# Reports of `keel gate` say to run it.
install(FILES ${PROJECT_SOURCE_DIR}/scripts/oracle.py DESTINATION ${data}/keel/scripts)
install(FILES completion/keel.bash DESTINATION ${data}/bash-completion/completions RENAME keel)
install(FILES completion/keel.fish DESTINATION ${data}/fish/vendor_completions.d)
install(FILES completion/keel.zsh DESTINATION ${data}/zsh/site-functions RENAME _keel)

# The man page is made of the program's own help, which takes running it.
if(NOT CMAKE_CROSSCOMPILING)
  add_custom_command(OUTPUT keel.1
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/write-man-page.sh $<TARGET_FILE:keel> keel.1
    DEPENDS keel write-man-page.sh help-to-man.awk COMMENT "Writing the man page" VERBATIM)
  add_custom_target(keel_man_page ALL DEPENDS keel.1)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/keel.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(debian/package.cmake)
endif()
