/* Finding and compiling a model's templates. */
#include "text/chat/template.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/tokenizer.h"

static bool is_empty(const keel_chat_template *chat_template) {
    return !chat_template->plain && !chat_template->tool_use;
}

/* Does nothing if there is no such file. */
static keel_status load_file(const char *folder, const char *name, kl_jinja **jinja,
                             keel_error *error) {
    const kl_path path = kl_path_join(folder, name);
    if (!kl_path_exists(path.text)) return KEEL_OK;
    kl_mapping mapping;
    KL_TRY(kl_mapping_open(path.text, &mapping, error));
    size_t length;
    const char *source = kl_mapping_text(&mapping, &length);
    if (!length) {
        kl_mapping_close(&mapping);
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: the file is empty", path.text);
    }
    const keel_status status = kl_jinja_compile(source, length, jinja, error);
    kl_mapping_close(&mapping);
    if (status != KEEL_OK) kl_prefix_error(error, "%s", path.text);
    return status;
}

static keel_status compile_string(const json_t *source, kl_jinja **jinja, keel_error *error) {
    if (!json_is_string(source)) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "expected a string, or a list of objects with a name and a template");
    }
    kl_jinja_destroy(*jinja);
    return kl_jinja_compile(json_string_value(source), json_string_length(source), jinja, error);
}

static keel_status compile_named(keel_chat_template *chat_template, const json_t *list,
                                 keel_error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i), *source = json_object_get(entry, "template");
        const char *name = json_string_value(json_object_get(entry, "name"));
        if (!name) return KL_FAIL(error, KEEL_BAD_FILE, "entry %zu has no name", i);
        kl_jinja **slot = strcmp(name, "default") == 0    ? &chat_template->plain
                          : strcmp(name, "tool_use") == 0 ? &chat_template->tool_use
                                                          : NULL;
        const keel_status status = slot ? compile_string(source, slot, error) : KEEL_OK;
        if (status == KEEL_OK) continue;
        kl_prefix_error(error, "%s", name);
        return status;
    }
    if (!is_empty(chat_template)) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "no template is named default or tool_use");
}

/* Does nothing if `config`, which was read from `path`, has no template. */
static keel_status load_config(keel_chat_template *chat_template, const char *path,
                               const json_t *config, keel_error *error) {
    const json_t *source = json_object_get(config, "chat_template");
    if (!source || json_is_null(source)) return KEEL_OK;
    const keel_status status = json_is_array(source)
                                   ? compile_named(chat_template, source, error)
                                   : compile_string(source, &chat_template->plain, error);
    if (status != KEEL_OK) kl_prefix_error(error, "%s: chat_template", path);
    return status;
}

static keel_status load_json_file(keel_chat_template *chat_template, const char *path,
                                  keel_error *error) {
    if (!kl_path_exists(path)) return KEEL_OK;
    json_t *config;
    KL_TRY(kl_load_json_object(path, 0, &config, error));
    const keel_status status = load_config(chat_template, path, config, error);
    json_decref(config);
    return status;
}

static keel_status load_folder(keel_chat_template *chat_template, const char *folder,
                               keel_error *error) {
    KL_TRY(load_file(folder, "chat_template.jinja", &chat_template->plain, error));
    KL_TRY(load_file(folder, "additional_chat_templates/tool_use.jinja", &chat_template->tool_use,
                     error));
    if (is_empty(chat_template)) {
        const kl_path path = kl_path_join(folder, "chat_template.json");
        KL_TRY(load_json_file(chat_template, path.text, error));
    }
    if (is_empty(chat_template)) {
        const kl_path path = kl_path_join(folder, "tokenizer_config.json");
        const json_t *config = kl_tokenizer_config(chat_template->tokenizer);
        KL_TRY(load_config(chat_template, path.text, config, error));
    }
    if (!is_empty(chat_template)) return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "%s has no chat template in chat_template.jinja, chat_template.json or "
                   "tokenizer_config.json; a base model takes a plain prompt instead",
                   folder);
}

/* Does nothing if the key is absent or empty. */
static keel_status load_key(const kl_gguf *gguf, const char *key, kl_jinja **jinja,
                            keel_error *error) {
    const json_t *source = json_object_get(gguf->metadata, key);
    if (!source || (json_is_string(source) && !json_string_length(source))) return KEEL_OK;
    const keel_status status = json_is_string(source)
                                   ? compile_string(source, jinja, error)
                                   : KL_FAIL(error, KEEL_BAD_FILE, "expected a string");
    if (status != KEEL_OK) kl_prefix_error(error, "%s: %s", gguf->path.text, key);
    return status;
}

static keel_status load_gguf(keel_chat_template *chat_template, kl_gguf *gguf, const char *path,
                             keel_error *error) {
    KL_TRY(kl_gguf_open(gguf, path, error));
    KL_TRY(load_key(gguf, "tokenizer.chat_template", &chat_template->plain, error));
    KL_TRY(load_key(gguf, "tokenizer.chat_template.tool_use", &chat_template->tool_use, error));
    if (!is_empty(chat_template)) return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "%s has no chat template in tokenizer.chat_template; a base model takes a "
                   "plain prompt instead",
                   path);
}

static keel_status load(keel_chat_template *chat_template, const char *path, keel_error *error) {
    kl_path file;
    KL_TRY(kl_tokenizer_locate_gguf(path, &file, error));
    if (!*file.text) return load_folder(chat_template, path, error);
    kl_gguf gguf;
    const keel_status status = load_gguf(chat_template, &gguf, file.text, error);
    kl_gguf_close(&gguf);
    return status;
}

static keel_status create(const keel_tokenizer *tokenizer, keel_chat_template **chat_template,
                          keel_error *error) {
    *chat_template = NULL;
    if (!tokenizer) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "tokenizer",
                             "a chat template needs a tokenizer");
    }
    *chat_template = calloc(1, sizeof **chat_template);
    if (!*chat_template) return KL_FAIL_MEMORY(error);
    (*chat_template)->tokenizer = tokenizer;
    return KEEL_OK;
}

static keel_status close_on_failure(keel_chat_template **chat_template, keel_status status) {
    if (status == KEEL_OK) return KEEL_OK;
    keel_chat_template_close(*chat_template);
    *chat_template = NULL;
    return status;
}

keel_status keel_chat_template_open(const char *path, const keel_tokenizer *tokenizer,
                                    keel_chat_template **chat_template, keel_error *error) {
    KL_TRY(create(tokenizer, chat_template, error));
    return close_on_failure(chat_template, load(*chat_template, path, error));
}

keel_status kl_chat_template_compile(const char *source, size_t length,
                                     const keel_tokenizer *tokenizer,
                                     keel_chat_template **chat_template, keel_error *error) {
    KL_TRY(create(tokenizer, chat_template, error));
    return close_on_failure(chat_template,
                            kl_jinja_compile(source, length, &(*chat_template)->plain, error));
}

const char *keel_chat_template_source(const keel_chat_template *chat_template) {
    return kl_jinja_source(chat_template->plain ? chat_template->plain : chat_template->tool_use);
}

void keel_chat_template_close(keel_chat_template *chat_template) {
    if (!chat_template) return;
    kl_jinja_destroy(chat_template->plain);
    kl_jinja_destroy(chat_template->tool_use);
    free(chat_template);
}
