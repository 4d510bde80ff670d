/* Attributes, subscripts and slices, as Jinja's sandbox reads them. */
#ifndef KEEL_TEXT_JINJA_ACCESS_H
#define KEEL_TEXT_JINJA_ACCESS_H

#include "text/jinja/value.h"

/* `object.name` prefers a method to an item and `object[key]` an item to a method. What is not
 * there is undefined, but to look inside something undefined is an error. */
kl_value kl_value_get_attribute(kl_run *run, kl_value object, kl_string name);
kl_value kl_value_get_item(kl_run *run, kl_value object, kl_value key);

/* `sequence[start:stop:step]`. A bound may be none or absent. */
kl_value kl_value_slice(kl_run *run, kl_value sequence, kl_value start, kl_value stop,
                        kl_value step);

#endif
