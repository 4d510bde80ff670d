pkg_check_modules(libcrypto REQUIRED IMPORTED_TARGET libcrypto>=3)

# Git is asked at every build, and source.c is rewritten only when its answer has changed.
add_custom_target(keel_source
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/source.cmake
  BYPRODUCTS source.c COMMENT "Reading the source commit")

add_library(keel_verify STATIC document.c finding.c json_lines.c model_hashes.c output_file.c
  sha256.c)
target_link_libraries(keel_verify PUBLIC keel_hub keel_openai PRIVATE PkgConfig::libcrypto)

# Receipts
target_sources(keel_verify PRIVATE receipt.c receipt_machine.c receipt_pair.c receipt_verify.c
  ${CMAKE_CURRENT_BINARY_DIR}/source.c)

# The probe. The Makefile builds llama_adapter.c, against the user's llama.cpp.
target_sources(keel_verify PRIVATE probe_compare.c probe_describe.c probe_distance.c probe_keel.c
  probe_llama.c probe_plan.c probe_prompts.c probe_record.c probe_rows.c probe_verdict.c)

# keel trace, keel diff and keel gate
target_sources(keel_verify PRIVATE anchor.c anchor_diff.c anchor_foreign.c case_run.c gate_check.c
  gate_record.c gate_reference.c gate_report.c gate_verdict.c heat_map.c npy.c npz.c oracle.c
  trace.c trace_compare.c trace_diff.c trace_file.c whole_file.c)

# The gate's reports name the installed oracle.py, wherever the prefix has moved.
include(GNUInstallDirs)
file(RELATIVE_PATH data_from_program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATAROOTDIR})
set_property(SOURCE oracle.c PROPERTY COMPILE_DEFINITIONS
  KEEL_DATA_FROM_PROGRAM="${data_from_program}")
