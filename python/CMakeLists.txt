# The Python package looks for the library and the program in its folder `native`.

# For the wheel. pyproject.toml adds the Python files.
install(FILES $<TARGET_FILE:keel_shared> DESTINATION keel/native RENAME libkeel.so
  COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS keel DESTINATION keel/native COMPONENT python EXCLUDE_FROM_ALL)

# The same layout in links, so that PYTHONPATH=build/python gives the package over this build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/keel)
file(REMOVE_RECURSE ${package})
file(MAKE_DIRECTORY ${package}/native)
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/keel keel/*.py keel/py.typed)
foreach(file ${files})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/keel/${file} ${package}/${file} SYMBOLIC)
endforeach()
foreach(file libkeel.so keel)
  file(CREATE_LINK ../../../${file} ${package}/native/${file} SYMBOLIC)
endforeach()
