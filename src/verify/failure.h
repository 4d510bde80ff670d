/* Filling in a keel_error, as the hub does. */
#ifndef KEEL_VERIFY_FAILURE_H
#define KEEL_VERIFY_FAILURE_H

#include "hub/failure.h"

#define VERIFY_FAIL_AS HUB_FAIL_AS         /* (error, status, format, ...) */
#define VERIFY_FAIL HUB_FAIL               /* (error, format, ...), as KEEL_BAD_FILE */
#define VERIFY_FAIL_ERRNO HUB_FAIL_ERRNO   /* (error, "read", path) */
#define VERIFY_FAIL_MEMORY HUB_FAIL_MEMORY /* (error) */
#define VERIFY_TRY HUB_TRY                 /* returns a status other than KEEL_OK */

#endif
