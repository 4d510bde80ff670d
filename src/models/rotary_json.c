/* The rotary settings of config.json. transformers 4 writes rope_theta and rope_scaling, and
 * transformers 5 puts both in rope_parameters. */
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "models/config_json.h"
#include "models/family.h"

static const kl_range POSITIVE_OR_UNSET = {0, 1e6, "from 0 to 1e6"};
static const kl_range SHARES = {0, 1, "from 0 to 1"};

#define SHARE "partial_rotary_factor"
#define ORIGINAL_LENGTH "original_max_position_embeddings"

/* The keys that mean something, and the kinds that they mean it for. */
enum { LLAMA3 = 1 << KL_ROTARY_LLAMA3, YARN = 1 << KL_ROTARY_YARN };
enum { SCALED = 1 << KL_ROTARY_LINEAR | LLAMA3 | YARN, ANY = 1 << KL_ROTARY_PLAIN | SCALED };
static const struct {
    const char *key;
    int kinds;
} KEYS[] = {
    {"rope_type", ANY},
    {"type", ANY},
    {"rope_theta", ANY},
    {SHARE, ANY},
    {"factor", SCALED},
    {ORIGINAL_LENGTH, LLAMA3 | YARN},
    {"low_freq_factor", LLAMA3},
    {"high_freq_factor", LLAMA3},
    {"attention_factor", YARN},
    {"truncate", YARN},
    {"mscale", YARN},
    {"mscale_all_dim", YARN},
    {"beta_fast", YARN},
    {"beta_slow", YARN},
};

static bool is_known(const char *key, kl_rotary_kind kind) {
    for (size_t i = 0; i < KL_COUNT(KEYS); i++) {
        if (strcmp(key, KEYS[i].key) == 0) return KEYS[i].kinds >> kind & 1;
    }
    return false;
}

/* These deal the pairs among the axes of an image. A text token has one position on every axis. */
static bool is_for_images(const char *key) {
    return strcmp(key, "mrope_section") == 0 || strcmp(key, "mrope_interleaved") == 0;
}

static keel_status check_other_keys(const kl_config *config, const kl_fields *rope) {
    const kl_rotary_kind kind = config->rotary.kind;
    const char *key;
    json_t *value;
    json_object_foreach(rope->object, key, value) {
        if (is_known(key, kind) || json_is_null(value)) continue;
        if (config->family->text_name && is_for_images(key)) continue;
        if (json_is_object(value) || json_is_array(value)) {
            return kl_field_fail(rope, KEEL_UNSUPPORTED, key,
                                 "rotary settings by layer type or by section are not supported");
        }
        kl_warn(rope->warnings, "%s: %s%s has no effect with rope_type \"%s\", as in transformers",
                rope->path, rope->prefix, key, kl_rotary_kind_name(kind));
    }
    return KEEL_OK;
}

static keel_status read_kind(const kl_fields *rope, kl_rotary_kind *kind) {
    const char *key = kl_field(rope, "rope_type") ? "rope_type" : "type", *name = "default";
    KL_TRY(kl_field_string(rope, key, &name));
    for (kl_rotary_kind known = 0; known < KL_ROTARY_KIND_COUNT; known++) {
        if (strcmp(name, kl_rotary_kind_name(known)) != 0) continue;
        *kind = known;
        return KEEL_OK;
    }
    return kl_field_fail(rope, KEEL_UNSUPPORTED, key,
                         "only default, linear, llama3 and yarn are supported");
}

static keel_status refuse_partial(const kl_fields *fields) {
    const json_t *share = kl_field(fields, SHARE);
    if (!share || json_number_value(share) == 1) return KEEL_OK;
    return kl_field_fail(fields, KEEL_UNSUPPORTED, SHARE, "only 1 is supported");
}

/* The width is rounded toward zero, as in transformers. */
static keel_status read_width(kl_config *config, const kl_fields *top, const kl_fields *rope) {
    double share = config->family->rotary_share;
    KL_TRY(kl_field_double(top, SHARE, SHARES, &share));
    KL_TRY(kl_field_double(rope, SHARE, SHARES, &share));
    config->rotary.is_partial = true;
    config->rotary.width = (int32_t)(config->head_size * share);
    return KEEL_OK;
}

/* Model cards say to add rope_scaling. In a new-style file transformers then drops the rest. */
static keel_status refuse_dropped(const kl_config *config, const kl_fields *parameters) {
    const kl_rotary_config *rotary = &config->rotary;
    const json_t *theta = kl_field(parameters, "rope_theta"), *share = kl_field(parameters, SHARE);
    const bool other_theta = theta && json_number_value(theta) != rotary->theta;
    const bool other_width = share && rotary->is_partial &&
                             floor(config->head_size * json_number_value(share)) != rotary->width;
    if (!other_theta && !other_width) return KEEL_OK;
    return kl_field_fail(parameters, KEEL_BAD_FILE, other_theta ? "rope_theta" : SHARE,
                         "rope_scaling overrides it, so move the scaling into rope_parameters");
}

static keel_status read_required(const kl_fields *rope, const char *key, kl_range range,
                                 double *value) {
    if (kl_field(rope, key)) return kl_field_double(rope, key, range, value);
    return kl_field_fail(rope, KEEL_BAD_FILE, key, "this rope_type needs it");
}

static keel_status read_llama3(kl_rotary_config *rotary, const kl_fields *rope) {
    double *low = &rotary->llama3.low_frequency_factor;
    double *high = &rotary->llama3.high_frequency_factor;
    KL_TRY(read_required(rope, "factor", KL_FACTORS, &rotary->factor));
    KL_TRY(read_required(rope, "low_freq_factor", KL_POSITIVE, low));
    KL_TRY(read_required(rope, "high_freq_factor", KL_POSITIVE, high));
    if (*high > *low) return KEEL_OK;
    return kl_field_fail(rope, KEEL_BAD_FILE, "high_freq_factor",
                         "it must be greater than low_freq_factor");
}

static keel_status read_yarn_factor(kl_config *config, const kl_fields *rope) {
    kl_rotary_config *rotary = &config->rotary;
    if (!kl_field_is_null(rope, "factor")) {
        return read_required(rope, "factor", KL_FACTORS, &rotary->factor);
    }
    rotary->factor = (double)config->context_length / rotary->original_length;
    if (rotary->factor >= KL_FACTORS.least && rotary->factor <= KL_FACTORS.most) return KEEL_OK;
    return kl_field_fail(rope, KEEL_BAD_FILE, "factor",
                         "max_position_embeddings / " ORIGINAL_LENGTH " must then be %s",
                         KL_FACTORS.words);
}

/* As in transformers, a beta of 0 is an absent one. */
static keel_status read_beta(const kl_fields *rope, const char *key, double usual, double *beta) {
    *beta = usual;
    const json_t *value = kl_field(rope, key);
    if (json_is_number(value) && json_number_value(value) == 0) return KEEL_OK;
    return kl_field_double(rope, key, KL_POSITIVE, beta);
}

static keel_status read_yarn(kl_config *config, const kl_fields *rope) {
    kl_rotary_config *rotary = &config->rotary;
    KL_TRY(read_yarn_factor(config, rope));
    KL_TRY(kl_field_double(rope, "attention_factor", KL_POSITIVE, &rotary->yarn.attention_factor));
    KL_TRY(kl_field_double(rope, "mscale", POSITIVE_OR_UNSET, &rotary->yarn.mscale));
    KL_TRY(
        kl_field_double(rope, "mscale_all_dim", POSITIVE_OR_UNSET, &rotary->yarn.mscale_all_dim));
    KL_TRY(read_beta(rope, "beta_fast", 32, &rotary->yarn.beta_fast));
    KL_TRY(read_beta(rope, "beta_slow", 1, &rotary->yarn.beta_slow));
    rotary->yarn.truncate = !kl_field_is_null(rope, "truncate");
    return kl_field_bool(rope, "truncate", &rotary->yarn.truncate);
}

static keel_status read_scaling(kl_config *config, const kl_fields *top, const kl_fields *rope) {
    kl_rotary_config *rotary = &config->rotary;
    if (rotary->kind == KL_ROTARY_PLAIN) return KEEL_OK;
    if (rotary->kind == KL_ROTARY_LINEAR) {
        return read_required(rope, "factor", KL_FACTORS, &rotary->factor);
    }
    rotary->original_length = config->context_length;
    KL_TRY(kl_field_integer(rope, ORIGINAL_LENGTH, 1, INT32_MAX, &rotary->original_length));
    KL_TRY(kl_field_integer(top, ORIGINAL_LENGTH, 1, INT32_MAX, &rotary->original_length));
    return rotary->kind == KL_ROTARY_LLAMA3 ? read_llama3(rotary, rope) : read_yarn(config, rope);
}

keel_status kl_config_read_rotary(kl_config *config, const kl_fields *fields) {
    kl_fields scaling, parameters;
    KL_TRY(kl_field_section(&scaling, fields, "rope_scaling"));
    KL_TRY(kl_field_section(&parameters, fields, "rope_parameters"));
    const kl_fields *rope = json_object_size(scaling.object) ? &scaling : &parameters;

    kl_rotary_config *rotary = &config->rotary;
    KL_TRY(read_kind(rope, &rotary->kind));
    if (config->family->rotary_share > 0) {
        KL_TRY(read_width(config, fields, rope));
    } else {
        KL_TRY(refuse_partial(fields));
        KL_TRY(refuse_partial(&scaling));
        KL_TRY(refuse_partial(&parameters));
    }
    KL_TRY(check_other_keys(config, rope));
    KL_TRY(kl_field_double(fields, "rope_theta", KL_THETAS, &rotary->theta));
    KL_TRY(kl_field_double(rope, "rope_theta", KL_THETAS, &rotary->theta));
    KL_TRY(refuse_dropped(config, &parameters));
    return read_scaling(config, fields, rope);
}
