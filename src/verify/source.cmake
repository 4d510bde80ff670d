# Writes source.c in the current folder, for the checkout at ROOT.
set(commit "")
set(clean false)
find_program(git git)
if(git AND EXISTS ${ROOT}/.git)
  execute_process(COMMAND ${git} -C ${ROOT} rev-parse --verify HEAD
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(COMMAND ${git} -C ${ROOT} --no-optional-locks status --porcelain -uno
    OUTPUT_VARIABLE changes RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed AND changes STREQUAL "")
    set(clean true)
  endif()
endif()
file(CONFIGURE OUTPUT source.c CONTENT [[
#include "verify/source.h"

const char source_commit[] = "@commit@";
const bool source_is_clean = @clean@;
]] @ONLY)
