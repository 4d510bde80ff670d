foreach(name generate embed)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE keel_shared)
endforeach()
