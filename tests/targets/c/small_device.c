/* A C host whose device has no f64, and says of itself what these variables do. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <string.h>

size_t most_argument_bytes = 1024;
int is_embedded = 0;

static cl_int small_info(cl_device_id device, cl_device_info name, size_t room, void *value, size_t *size) {
    const char *text = name == CL_DEVICE_EXTENSIONS ? "" : name == CL_DEVICE_PROFILE && is_embedded ? "EMBEDDED_PROFILE" : NULL;
    if (name == CL_DEVICE_MAX_PARAMETER_SIZE) memcpy(value, &most_argument_bytes, sizeof most_argument_bytes);
    else if (!text) return clGetDeviceInfo(device, name, room, value, size);
    else if (value) strcpy(value, text);
    else *size = strlen(text) + 1;
    return CL_SUCCESS;
}

/* A host sets all arguments, in order. */
static cl_int small_argument(cl_kernel kernel, cl_uint position, size_t size, const void *value) {
    static size_t total;
    total = position ? total + size : size;
    return total > most_argument_bytes ? CL_OUT_OF_RESOURCES : clSetKernelArg(kernel, position, size, value);
}

#define clGetDeviceInfo small_info
#define clSetKernelArg small_argument
#include "opkiln.c"
