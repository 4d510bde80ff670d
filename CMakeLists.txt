cmake_minimum_required(VERSION 3.25)
project(keel VERSION 0.1.0 DESCRIPTION "LLM inference whose answers do not drift" LANGUAGES C)

option(KEEL_PROGRAM "Build the program as well as the library" ${PROJECT_IS_TOP_LEVEL})
option(KEEL_INSTALL "Add Keel's install rules" ${PROJECT_IS_TOP_LEVEL})
option(KEEL_TESTS "Build the tests" OFF)
option(KEEL_FUZZ "With KEEL_TESTS and clang, build the fuzzers" OFF)
option(KEEL_GPU "Build GPU kernels if their compiler is installed" ON)
option(KEEL_WERROR "Treat compiler warnings as errors" OFF)
set(KEEL_AMD_TARGETS "" CACHE STRING
  "The AMD GPUs to build for, whatever KEEL_GPU says; by default all that Keel supports")
set(KEEL_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
else()
  # The build type is the parent's to set, and without one nothing would be optimized.
  add_compile_options($<$<CONFIG:>:-O2>)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_definitions(_GNU_SOURCE)
# A contracted multiply-add rounds once where the source rounds twice, so results would depend on
# the compiler. Asserts guard our own invariants and stay on in every build.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -UNDEBUG
  -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wvla -Wstrict-prototypes -Wmissing-prototypes)
# Integer constants are enumerators here, and meet floats as any integer may.
add_compile_options($<$<C_COMPILER_ID:Clang>:-Wno-enum-float-conversion>)
if(KEEL_WERROR)
  add_compile_options(-Werror)
endif()
if(KEEL_SANITIZE)
  add_compile_options(-fsanitize=${KEEL_SANITIZE} -fno-sanitize-recover=all -O1 -g)
  add_link_options(-fsanitize=${KEEL_SANITIZE})
endif()
if(KEEL_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# The library. Each layer's folder adds its files to keel_objects.
add_library(keel_objects OBJECT)
target_include_directories(keel_objects PUBLIC include PRIVATE src)
target_compile_definitions(keel_objects PRIVATE KEEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(keel_objects PUBLIC PkgConfig::jansson PkgConfig::text_libraries
  PkgConfig::xxhash Threads::Threads ${CMAKE_DL_LIBS} m)
foreach(layer json base formats text ops backends models engine)
  add_subdirectory(src/${layer})
endforeach()

add_library(keel_static STATIC)
add_library(keel_shared SHARED)
add_library(keel::keel ALIAS keel_shared)
target_link_libraries(keel_static PUBLIC keel_objects)
target_link_libraries(keel_shared PRIVATE keel_objects)
target_include_directories(keel_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(keel_static keel_shared PROPERTIES OUTPUT_NAME keel)
set_target_properties(keel_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
  EXPORT_NAME keel)

# The program, which sees the library through keel.h alone.
if(KEEL_PROGRAM)
  foreach(layer terminal hub openai verify server cli)
    add_subdirectory(src/${layer})
  endforeach()
endif()

if(KEEL_PROGRAM AND PROJECT_IS_TOP_LEVEL)
  add_subdirectory(examples)
  add_subdirectory(python)
endif()
if(KEEL_INSTALL)
  add_subdirectory(packaging)
endif()

if(KEEL_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/fuzz)
endif()
