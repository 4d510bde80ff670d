#include "verify/finding.h"

void finding_free(finding *found) {
    json_decref(found->json);
    buffer_free(&found->text);
    *found = (finding){0};
}
