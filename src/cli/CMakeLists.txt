pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(libcurl REQUIRED IMPORTED_TARGET libcurl>=7.85)

add_executable(keel batch.c batch_job.c bench.c bench_measure.c doctor.c flags.c input.c inspect.c
  line_editor.c main.c pull.c report.c run.c serve.c session.c tokenize.c waker.c)
target_link_libraries(keel PRIVATE keel_hub keel_openai keel_server keel_static PkgConfig::libedit)
set_target_properties(keel PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# keel bench --url
target_sources(keel PRIVATE bench_client.c bench_common.c bench_load.c bench_stream.c bench_url.c)
target_link_libraries(keel PRIVATE PkgConfig::libcurl)

# Receipts and keel probe
target_sources(keel PRIVATE bench_kernels.c evidence.c probe.c probe_command.c probe_reply.c
  probe_server.c probe_url.c)
target_link_libraries(keel PRIVATE keel_verify)

# keel trace, keel diff and keel gate
target_sources(keel PRIVATE diff.c gate.c gate_record.c trace.c)
