/* The program's side of the llama.cpp adapter. */
#include <dlfcn.h>
#include <stdlib.h>

#include "verify/failure.h"
#include "verify/probe_rows.h"
#include "verify/receipt_machine.h"

static const char *const GRAPH_SWITCHES[] = {"GGML_CUDA_DISABLE_GRAPHS",
                                             "LLAMA_GRAPH_REUSE_DISABLE"};
static const char *const LIBRARY_NAMES[] = {"libllama", "libggml", NULL};

/* llama.cpp has no call for this: it reads its environment. The user may have set that already. */
static keel_status settle_graphs(bool off, probe_record *record, receipt *kept, keel_error *error) {
    bool on = true;
    for (size_t i = 0; i < sizeof GRAPH_SWITCHES / sizeof *GRAPH_SWITCHES; i++) {
        if (off && setenv(GRAPH_SWITCHES[i], "1", true) != 0) return VERIFY_FAIL_MEMORY(error);
        const char *value = getenv(GRAPH_SWITCHES[i]);
        on &= !value || !machine_is_slowed_by(GRAPH_SWITCHES[i], value);
    }
    probe_record_set(record, record->document, "graphs", json_boolean(on));
    if (!on) receipt_mark_diagnostic(kept, "graphs are off");
    return KEEL_OK;
}

/* It is never unloaded: llama.cpp's threads and GPU runtimes outlive its contexts. */
static keel_status load_adapter(const char *path, const probe_adapter **adapter,
                                keel_error *error) {
    char real[PATH_MAX]; /* dlopen would search the system's folders for a bare name */
    if (!realpath(path, real)) return VERIFY_FAIL_ERRNO(error, "read", path);
    void *library = dlopen(real, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return VERIFY_FAIL(error, "--llama-cpp takes what 'make llama-adapter' builds: %s",
                           dlerror());
    }
    *adapter = dlsym(library, "keel_probe_adapter");
    if (*adapter && (*adapter)->version == PROBE_ADAPTER_VERSION) return KEEL_OK;
    return VERIFY_FAIL(error, "%s is not an adapter for this Keel; run 'make llama-adapter'", path);
}

static void note_options(const probe_llama_options *options, probe_record *record, receipt *kept) {
    probe_record_set(record, record->document, "llama_cpp",
                     json_pack("{si si si sb}", "threads", options->threads, "n_gpu_layers",
                               options->gpu_layers, "flash_attn", options->flash_attention,
                               "kv_unified", options->kv_unified));
    if (!options->flash_attention) receipt_mark_diagnostic(kept, "flash attention is off");
}

keel_status probe_llama_cpp(const probe_llama *llama, const probe_settings *settings,
                            probe_record *record, receipt *kept, keel_error *error) {
    const probe_adapter *adapter;
    probe_engine *engine;
    note_options(&llama->options, record, kept);
    VERIFY_TRY(settle_graphs(llama->graphs_off, record, kept, error));
    VERIFY_TRY(load_adapter(llama->adapter, &adapter, error));
    keel_status status = adapter->open(llama->model, &llama->options, &engine, error);
    if (status == KEEL_OK) {
        receipt_add_model(kept, llama->model);
        status = probe_rows(engine, settings, record, kept, error);
        receipt_add_device(kept, engine->name, engine->device);
        adapter->close(engine);
    }
    receipt_add_libraries(kept, LIBRARY_NAMES);
    return status;
}
