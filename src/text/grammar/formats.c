#include "text/grammar/formats.h"

#include "text/grammar/regex.h"

/* RFC 3339, without the year 0 or leap seconds, which Python's datetime lacks. */
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURFOLD "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                       \
    "(" YEAR                                                                                       \
    "-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"         \
    "|(\\d\\d" FOURFOLD "|" FOURFOLD "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"

#define COUNT "\\d{1,6}"
#define DAYS "(" COUNT "Y(" COUNT "M)?(" COUNT "D)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define HOURS "T(" COUNT "H(" COUNT "M)?(" COUNT "S)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define VERSIONED_UUID(version) UUID(version, "[89abAB]")

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET

/* RFC 3986's IPv6address: up to so many groups before the "::", and so many after it. */
#define GROUP HEX "{1,4}"
#define UP_TO(count) "((" GROUP ":){0," #count "}" GROUP ")?::"
#define GROUPS(count) "(" GROUP ":){" #count "}"
#define IPV6                                                                                       \
    "((" GROUPS(6) "|::" GROUPS(5) "|" UP_TO(0) GROUPS(4) "|" UP_TO(1) GROUPS(3) "|" UP_TO(2)      \
        GROUPS(2) "|" UP_TO(3) GROUPS(1) "|" UP_TO(4) ")(" GROUP ":" GROUP "|" IPV4 ")|" UP_TO(5)  \
            GROUP "|" UP_TO(6) ")"

/* Up to six labels of 40 characters keep a name within its 253. The last one is no number. */
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
#define LAST_LABEL "[a-zA-Z]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
#define HOST "(" LABEL "\\.){0,5}" LAST_LABEL
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.){1,5}[a-zA-Z]{2,24}"

#define SEGMENT "([\\w.~!$&'()*+,;=:@-]|%" HEX HEX ")"
#define QUERY "(\\?(" SEGMENT "|[/?])*)?(#(" SEGMENT "|[/?])*)?"
#define PORT "(:([1-5]?\\d{1,4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5]))?"
/* Unlike a hostname, this may have underscores and a final dot. */
#define URI_HOST "(\\w([\\w-]{0,38}\\w)?\\.){0,5}[a-zA-Z_]([\\w-]{0,38}\\w)?\\.?"
#define AUTHORITY "//([\\w.~:-]+@)?(" URI_HOST "|" IPV4 ")" PORT
#define PATH "(/" SEGMENT "*)*"
#define SCHEME "[a-zA-Z][a-zA-Z0-9+.-]*:"
#define URI "(" SCHEME "(" AUTHORITY PATH "|(///|/)?" SEGMENT "+" PATH ")|file:///)" QUERY
#define RELATIVE "(/(" SEGMENT "+" PATH ")?|[\\w.~-]+" PATH ")?" QUERY

#define BASE64(digit) "(" digit "{4})*(" digit "{2}==|" digit "{3}=)?"
#define ANY "[^]*"

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)"},
    {"email", EMAIL},
    {"hostname", HOST},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"ipvanyaddress", IPV4 "|" IPV6},
    {"uri", URI},
    {"uri-reference", URI "|" RELATIVE},
    {"uuid", UUID(HEX, HEX)},
    {"uuid1", VERSIONED_UUID("1")},
    {"uuid3", VERSIONED_UUID("3")},
    {"uuid4", VERSIONED_UUID("4")},
    {"uuid5", VERSIONED_UUID("5")},
    {"uuid6", VERSIONED_UUID("6")},
    {"uuid7", VERSIONED_UUID("7")},
    {"uuid8", VERSIONED_UUID("8")},
    {"json-pointer", "(/([^~/]|~[01])*)*"},
    {"base64", BASE64("[A-Za-z0-9+/]")},
    {"base64url", BASE64("[\\w-]")},
    /* These say what a string is for, and nothing about its text. */
    {"binary", ANY},
    {"password", ANY},
    {"path", ANY},
    {"file-path", ANY},
    {"directory-path", ANY},
};

const kl_dfa *kl_format_dfa(kl_compiler *compiler, const char *name) {
    for (size_t i = 0; i < KL_COUNT(FORMATS); i++) {
        if (strcmp(name, FORMATS[i].name) == 0)
            return kl_regex_whole(compiler, kl_c_span(FORMATS[i].pattern));
    }
    return kl_refuse(compiler, KEEL_UNSUPPORTED, "the format \"%.100s\" cannot be enforced", name);
}
