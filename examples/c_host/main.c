/* Turns each row of a matrix into percentages, on the first OpenCL device.
 * An argument names a folder for built programs, so that the next start compiles nothing. */
#include <stdio.h>
#include <stdlib.h>

#include "opkiln.h"

static opkiln_error error;

static void check(opkiln_status status) {
    if (status == OPKILN_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static void check_opencl(cl_int code) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL error %d\n", code);
    exit(1);
}

static cl_mem new_buffer(cl_context opencl, size_t bytes, void *data) {
    if (!bytes) return NULL;
    cl_int code;
    cl_mem buffer = clCreateBuffer(opencl, data ? CL_MEM_COPY_HOST_PTR : 0, bytes, data, &code);
    check_opencl(code);
    return buffer;
}

int main(int argc, char **argv) {
    cl_platform_id platform;
    cl_device_id device;
    cl_int code;
    check_opencl(clGetPlatformIDs(1, &platform, NULL));
    check_opencl(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context opencl = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check_opencl(code);
    cl_command_queue queue = clCreateCommandQueue(opencl, device, 0, &code);
    check_opencl(code);

    opkiln_context *context;
    check(opkiln_open(queue, &context, &error));
    if (argc > 1) check(opkiln_keep_programs(context, argv[1], &error));

    float x[2][3] = {{1, 1, 2}, {1, 3, 6}}, y[2][3];
    opkiln_share_args args = {
        .x = opkiln_contiguous(new_buffer(opencl, sizeof x, x), OPKILN_F32, 2, (int64_t[]){2, 3}),
        .total = {100, true},
    };
    check(opkiln_share_infer(&args, &error));
    args.y.buffer = new_buffer(opencl, opkiln_bytes(&args.y), NULL);

    size_t bytes;
    check(opkiln_share_workspace(context, &args, &bytes, &error));
    opkiln_options options = {.workspace = new_buffer(opencl, bytes, NULL)};

    check(opkiln_share_enqueue(context, &args, &options, &error));
    check_opencl(clEnqueueReadBuffer(queue, args.y.buffer, CL_FALSE, 0, sizeof y, y, 0, NULL, NULL));
    check(opkiln_finish(context, &error));
    for (int i = 0; i < 2; i++) printf("%.0f%% %.0f%% %.0f%%\n", y[i][0], y[i][1], y[i][2]);

    args.x.rank = 1;
    if (opkiln_share_enqueue(context, &args, &options, &error) == OPKILN_ARGUMENT_ERROR) puts(error.message);

    opkiln_close(context);
    if (options.workspace) clReleaseMemObject(options.workspace);
    clReleaseMemObject(args.y.buffer);
    clReleaseMemObject(args.x.buffer);
    clReleaseCommandQueue(queue);
    clReleaseContext(opencl);
    return 0;
}
