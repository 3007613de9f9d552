/* This file keeps each thread's last error message. */
#include <stdarg.h>
#include <stdio.h>

#include "core.h"

static _Thread_local char message[512];

const char *ovs_error(void) { return message; }

ovs_status fail(ovs_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

ovs_status out_of_heap(void) { return fail(OVS_NO_SLOW, "malloc failed"); }
