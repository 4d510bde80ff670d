#include "engine/engine.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/options.h"
#include "base/sizes.h"
#include "base/thread.h"
#include "engine/start_up.h"
#include "models/model.h"

/* ---- The engine's thread ---- */

static void read_mail(keel_engine *engine) {
    struct kl_request_list submitted = STAILQ_HEAD_INITIALIZER(submitted);
    struct kl_request_list cancelled = STAILQ_HEAD_INITIALIZER(cancelled);
    pthread_mutex_lock(&engine->lock);
    STAILQ_CONCAT(&submitted, &engine->submitted);
    STAILQ_CONCAT(&cancelled, &engine->cancelled);
    engine->stats.waiting += engine->submitted_choices;
    engine->submitted_choices = 0;
    pthread_mutex_unlock(&engine->lock);

    keel_request *request;
    STAILQ_FOREACH(request, &submitted, submitted_link) {
        kl_step_loop_add(&engine->loop, request);
    }
    while ((request = STAILQ_FIRST(&cancelled))) {
        STAILQ_REMOVE_HEAD(&cancelled, cancelled_link);
        kl_step_loop_cancel(&engine->loop, request);
        kl_request_drop(request);
    }
}

bool kl_engine_turn(keel_engine *engine) {
    read_mail(engine);
    kl_step_loop_prepare(&engine->loop);
    /* Before any finish is announced, so that whoever reads one finds it counted. */
    pthread_mutex_lock(&engine->lock);
    engine->stats = kl_step_loop_stats(&engine->loop);
    pthread_mutex_unlock(&engine->lock);
    return kl_step_loop_run(&engine->loop);
}

static bool has_mail(const keel_engine *engine) {
    return !STAILQ_EMPTY(&engine->submitted) || !STAILQ_EMPTY(&engine->cancelled);
}

/* False once the engine is being destroyed and its mailbox is empty. */
static bool wait_for_mail(keel_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (!has_mail(engine) && !engine->stopping) {
        pthread_cond_wait(&engine->has_mail, &engine->lock);
    }
    const bool goes_on = has_mail(engine);
    pthread_mutex_unlock(&engine->lock);
    return goes_on;
}

static void *serve(void *argument) {
    keel_engine *engine = argument;
    while (kl_engine_turn(engine) || wait_for_mail(engine)) continue;
    return NULL;
}

/* ---- Engines ---- */

static keel_status load(keel_engine *engine, keel_model *model, const keel_options *given,
                        keel_error *error) {
    keel_options options = {0};
    if (given) KL_TRY(kl_copy_options(&options, sizeof options, given, error));
    const keel_model_info *info = keel_model_get_info(model);
    KL_TRY(kl_start_backend(model, given, &engine->backend, error));
    KL_TRY(kl_step_loop_init(&engine->loop, engine->backend, kl_model_plan(model),
                             &engine->mask_workers, !options.disable_prefix_caching, error));
    /* Last, since it has been parsing in the background all the while. */
    const keel_tokenizer *tokenizer;
    KL_TRY(keel_model_get_tokenizer(model, &tokenizer, error));
    engine->setting = (kl_request_setting){
        .model = model,
        .tokenizer = tokenizer,
        .tokenizer_eos = tokenizer ? keel_tokenizer_special_token(tokenizer, "eos_token") : -1,
        .vocabulary = info->vocabulary_size,
        .max_model_len = engine->backend->info.max_model_len,
        .page_size = engine->backend->info.block_size,
    };
    return KEEL_OK;
}

static void free_engine(keel_engine *engine) {
    kl_mask_workers_free(&engine->mask_workers);
    kl_step_loop_free(&engine->loop);
    if (engine->backend) kl_backend_destroy(engine->backend);
    pthread_cond_destroy(&engine->has_mail);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

keel_status kl_engine_open(keel_model *model, const keel_options *options, keel_engine **engine,
                           keel_error *error) {
    *engine = NULL;
    keel_engine *opened = malloc(sizeof *opened);
    if (!opened) return KL_FAIL_MEMORY(error);
    *opened = (keel_engine){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_mail = PTHREAD_COND_INITIALIZER,
        .submitted = STAILQ_HEAD_INITIALIZER(opened->submitted),
        .cancelled = STAILQ_HEAD_INITIALIZER(opened->cancelled),
    };
    kl_mask_workers_init(&opened->mask_workers);
    const keel_status status = load(opened, model, options, error);
    if (status == KEEL_OK) {
        *engine = opened;
    } else {
        free_engine(opened);
    }
    return status;
}

keel_status keel_engine_create(keel_model *model, const keel_options *options, keel_engine **engine,
                               keel_error *error) {
    const fenv_t host_mode = kl_enter_default_float_mode();
    keel_status status = kl_engine_open(model, options, engine, error);
    if (status == KEEL_OK) {
        status = kl_thread_start(&(*engine)->thread, serve, *engine, error);
        (*engine)->has_thread = status == KEEL_OK;
    }
    kl_restore_float_mode(&host_mode);
    if (status != KEEL_OK) {
        keel_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

void keel_engine_destroy(keel_engine *engine) {
    if (!engine) return;
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    pthread_cond_signal(&engine->has_mail);
    pthread_mutex_unlock(&engine->lock);
    if (engine->has_thread) {
        pthread_join(engine->thread, NULL);
    } else {
        serve(engine);
    }
    free_engine(engine);
}

const keel_runtime_info *keel_engine_get_info(const keel_engine *engine) {
    return &engine->backend->info;
}

void keel_engine_get_stats(keel_engine *engine, keel_engine_stats *stats) {
    pthread_mutex_lock(&engine->lock);
    keel_engine_stats latest = engine->stats;
    latest.waiting += engine->submitted_choices;
    pthread_mutex_unlock(&engine->lock);
    latest.size = stats->size;
    memset(stats, 0, latest.size);
    memcpy(stats, &latest, KL_MIN(latest.size, sizeof latest));
}

keel_status keel_engine_measure_limits(keel_engine *engine, keel_limits *limits,
                                       keel_error *error) {
    const kl_backend *backend = engine->backend;
    if (!backend->methods->measure_limits) {
        return KL_FAIL(error, KEEL_UNSUPPORTED, "only a CPU's limits can be measured");
    }
    keel_limits measured = {.size = limits->size};
    KL_TRY(backend->methods->measure_limits(backend, &measured, error));
    memset(limits, 0, measured.size);
    memcpy(limits, &measured, KL_MIN(measured.size, sizeof measured));
    return KEEL_OK;
}

/* ---- Requests ---- */

static keel_status create_request(keel_engine *engine, const keel_request_options *options,
                                  keel_request **request, keel_error *error) {
    KL_TRY(kl_request_create(&engine->setting, options, request, error));
    if (!(*request)->options.grammar) return KEEL_OK;
    const keel_status status = kl_mask_workers_start(&engine->mask_workers, error);
    if (status != KEEL_OK) {
        kl_request_drop(*request);
        *request = NULL;
    }
    return status;
}

keel_status keel_engine_submit(keel_engine *engine, const keel_request_options *options,
                               keel_request **request, keel_error *error) {
    *request = NULL;
    const fenv_t host_mode = kl_enter_default_float_mode();
    const keel_status status = create_request(engine, options, request, error);
    kl_restore_float_mode(&host_mode);
    if (status != KEEL_OK) return status;
    keel_request *created = *request;
    created->engine = engine;
    kl_request_retain(created);
    pthread_mutex_lock(&engine->lock);
    STAILQ_INSERT_TAIL(&engine->submitted, created, submitted_link);
    engine->submitted_choices += created->options.n;
    pthread_cond_signal(&engine->has_mail);
    pthread_mutex_unlock(&engine->lock);
    return KEEL_OK;
}

const keel_event *keel_request_wait(keel_request *request) {
    return kl_event_queue_next(&request->events, true);
}

const keel_event *keel_request_poll(keel_request *request) {
    return kl_event_queue_next(&request->events, false);
}

void keel_request_cancel(keel_request *request) {
    if (kl_event_queue_is_complete(&request->events)) return;
    keel_engine *engine = request->engine;
    pthread_mutex_lock(&engine->lock);
    if (!request->cancel_sent) {
        request->cancel_sent = true;
        kl_request_retain(request);
        STAILQ_INSERT_TAIL(&engine->cancelled, request, cancelled_link);
        pthread_cond_signal(&engine->has_mail);
    }
    pthread_mutex_unlock(&engine->lock);
}

void keel_request_release(keel_request *request) {
    if (!request) return;
    kl_event_queue_silence(&request->events);
    keel_request_cancel(request);
    kl_request_drop(request);
}
