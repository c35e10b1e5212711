/* A C host that counts the programs that it compiles, and whose driver's version starts with this letter. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

int compiled = 0;
char version = 'a';

static cl_int versioned_info(cl_device_id device, cl_device_info name, size_t room, void *value, size_t *size) {
    cl_int code = clGetDeviceInfo(device, name, room, value, size);
    if (name == CL_DRIVER_VERSION && value) *(char *)value = version;
    return code;
}

#define clGetDeviceInfo versioned_info
#define clCreateProgramWithSource(...) (compiled++, clCreateProgramWithSource(__VA_ARGS__))
#include "opkiln.c"
