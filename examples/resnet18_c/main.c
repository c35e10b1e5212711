/* Classifies a photo with ResNet-18 in 8 bits, on the first OpenCL device.
 *
 *     resnet18 MODEL PHOTO [FOLDER]
 *
 * export.py writes the model. The photo is a binary PPM file. The folder keeps built programs for the next start.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "opkiln.h"

enum { RESIZED = 235, SIDE = 224, CLASSES = 1000, NAME_BYTES = 128, LARGEST_PHOTO = 16384, RUNS = 11 };

typedef struct {
    enum { PREPARE, CONVOLVE, POOL, JOIN, CLASSIFY } op;
    union {
        opkiln_prepare_args prepare;
        opkiln_convolve_args convolve;
        opkiln_pool_args pool;
        opkiln_join_args join;
        opkiln_classify_args classify;
    } args;
} step;

static cl_context opencl;
static opkiln_context *context;
static opkiln_error error;
static FILE *model;
static step steps[32];
static int step_count;
/* The steps share one workspace. */
static size_t workspace_bytes;

static void need(bool holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "error: %s\n", otherwise);
    exit(1);
}

static void check(opkiln_status status) {
    need(status == OPKILN_OK, error.message);
}

static void check_opencl(cl_int code) {
    snprintf(error.message, sizeof error.message, "OpenCL error %d", code);
    need(code == CL_SUCCESS, error.message);
}

static FILE *open_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (file) return file;
    perror(path);
    exit(1);
}

static void read_bytes(FILE *file, void *into, size_t bytes) {
    need(fread(into, bytes, 1, file) == 1, file == model ? "the model ends too early" : "the photo ends too early");
}

static cl_mem new_buffer(size_t bytes, void *data) {
    cl_int code = CL_SUCCESS;
    cl_mem buffer = bytes ? clCreateBuffer(opencl, data ? CL_MEM_COPY_HOST_PTR : 0, bytes, data, &code) : NULL;
    check_opencl(code);
    return buffer;
}

static opkiln_tensor read_tensor(FILE *file, opkiln_type type, int rank, const int64_t *shape) {
    opkiln_tensor tensor = opkiln_contiguous(NULL, type, rank, shape);
    size_t bytes = opkiln_bytes(&tensor);
    void *data = malloc(bytes);
    need(data, "out of memory");
    read_bytes(file, data, bytes);
    tensor.buffer = new_buffer(bytes, data);
    free(data);
    return tensor;
}

/* One of a PPM header's numbers, and the space after it. Comments may come before it. */
static int64_t read_number(FILE *file) {
    long long number = 0;
    char hash[2];
    while (fscanf(file, " %1[#]%*[^\n]", hash) == 1) continue;
    need(fscanf(file, "%9lld", &number) == 1 && fgetc(file) != EOF, "the photo has no valid header");
    return number;
}

static opkiln_tensor read_photo(const char *path) {
    FILE *file = open_file(path);
    need(fgetc(file) == 'P' && fgetc(file) == '6', "the photo must be a binary PPM file");
    int64_t width = read_number(file), height = read_number(file);
    need(read_number(file) == 255, "the photo must have 8 bits for each colour");
    need(0 < width && width <= LARGEST_PHOTO && 0 < height && height <= LARGEST_PHOTO, "the photo's sides must be 1 to 16,384");
    need(width <= 16 * height && height <= 16 * width, "the photo must be at most 16 times as long as it is wide");
    opkiln_tensor photo = read_tensor(file, OPKILN_U8, 3, (int64_t[]){height, width, 3});
    fclose(file);
    return photo;
}

/* The scale and zero point of the next step's output. */
static opkiln_tensor read_quantization(void) {
    opkiln_tensor y = {0};
    read_bytes(model, &y.scale, sizeof y.scale);
    read_bytes(model, &y.zero_point, sizeof y.zero_point);
    return y;
}

/* Gives a call its output and its share of the workspace, and makes it the next step. */
#define ADD_STEP(OP, name, call) \
    do { \
        size_t bytes; \
        check(opkiln_##name##_infer(&call, &error)); \
        call.y.buffer = new_buffer(opkiln_bytes(&call.y), NULL); \
        check(opkiln_##name##_workspace(context, &call, &bytes, &error)); \
        if (bytes > workspace_bytes) workspace_bytes = bytes; \
        steps[step_count++] = (step){OP, {.name = call}}; \
    } while (0)

static opkiln_tensor convolve(opkiln_tensor x, int64_t filters, int64_t side, int64_t stride) {
    opkiln_convolve_args call = {.x = x, .stride = stride};
    /* The file has the filters' channels last, as the images do. The op takes any strides. */
    int64_t channels = x.shape[3];
    call.w = read_tensor(model, OPKILN_QI8, 4, (int64_t[]){filters, channels, side, side});
    memcpy(call.w.strides + 1, (int64_t[]){1, side * channels, channels}, 3 * sizeof(int64_t));
    call.w.scale = 1;
    call.w_scale = read_tensor(model, OPKILN_F32, 1, &filters);
    call.bias = read_tensor(model, OPKILN_F32, 1, &filters);
    call.y = read_quantization();
    ADD_STEP(CONVOLVE, convolve, call);
    return call.y;
}

static opkiln_tensor residual_block(opkiln_tensor x, int64_t stride) {
    int64_t filters = x.shape[3] * stride;
    opkiln_join_args call = {.a = convolve(convolve(x, filters, 3, stride), filters, 3, 1)};
    call.b = stride > 1 ? convolve(x, filters, 1, stride) : x;
    call.y = read_quantization();
    ADD_STEP(JOIN, join, call);
    return call.y;
}

/* Reads the model's layers, and gives the tensor in which a run leaves each class's chance. */
static opkiln_tensor plan_network(opkiln_tensor photo) {
    static int64_t size[2];
    int64_t shorter = photo.shape[0] < photo.shape[1] ? photo.shape[0] : photo.shape[1];
    for (int d = 0; d < 2; d++) size[d] = llrint((double)(photo.shape[d] * RESIZED) / (double)shorter);
    opkiln_prepare_args prepare = {.photo = photo, .size = {size, 2}, .side = SIDE, .y = read_quantization()};
    ADD_STEP(PREPARE, prepare, prepare);

    opkiln_pool_args pool = {.x = convolve(prepare.y, 64, 7, 2)};
    ADD_STEP(POOL, pool, pool);
    opkiln_classify_args classify = {.x = pool.y};
    for (int layer = 0; layer < 4; layer++) classify.x = residual_block(residual_block(classify.x, layer ? 2 : 1), 1);

    int64_t shape[] = {CLASSES, classify.x.shape[3]};
    classify.w = read_tensor(model, OPKILN_I8, 2, shape);
    classify.w_scale = read_tensor(model, OPKILN_F32, 1, shape);
    classify.bias = read_tensor(model, OPKILN_F32, 1, shape);
    ADD_STEP(CLASSIFY, classify, classify);
    return classify.y;
}

static opkiln_status enqueue(const step *each, const opkiln_options *options) {
    switch (each->op) {
    case PREPARE: return opkiln_prepare_enqueue(context, &each->args.prepare, options, &error);
    case CONVOLVE: return opkiln_convolve_enqueue(context, &each->args.convolve, options, &error);
    case POOL: return opkiln_pool_enqueue(context, &each->args.pool, options, &error);
    case JOIN: return opkiln_join_enqueue(context, &each->args.join, options, &error);
    default: return opkiln_classify_enqueue(context, &each->args.classify, options, &error);
    }
}

/* Runs the steps from `first` on, and gives the milliseconds that they took. */
static double run(int first, const opkiln_options *options) {
    struct timespec start, end;
    timespec_get(&start, TIME_UTC);
    for (int n = first; n < step_count; n++) check(enqueue(&steps[n], options));
    check(opkiln_finish(context, &error));
    timespec_get(&end, TIME_UTC);
    return (double)(end.tv_sec - start.tv_sec) * 1e3 + (double)(end.tv_nsec - start.tv_nsec) / 1e6;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    need(argc == 3 || argc == 4, "usage: resnet18 MODEL PHOTO [FOLDER]");
    char magic[8];
    model = open_file(argv[1]);
    read_bytes(model, magic, sizeof magic);
    need(!memcmp(magic, "resnet18", sizeof magic), "the model must be a file that export.py wrote");

    cl_platform_id platform;
    cl_device_id device;
    cl_int code;
    check_opencl(clGetPlatformIDs(1, &platform, NULL));
    check_opencl(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    opencl = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check_opencl(code);
    cl_command_queue queue = clCreateCommandQueue(opencl, device, 0, &code);
    check_opencl(code);
    check(opkiln_open(queue, &context, &error));
    if (argc == 4) check(opkiln_keep_programs(context, argv[3], &error));

    opkiln_tensor y = plan_network(read_photo(argv[2]));
    static char names[CLASSES][NAME_BYTES];
    read_bytes(model, names, sizeof names);
    opkiln_options options = {.workspace = new_buffer(workspace_bytes, NULL)};
    double first = run(0, &options), times[RUNS];

    float chances[CLASSES];
    check_opencl(clEnqueueReadBuffer(queue, y.buffer, CL_TRUE, 0, sizeof chances, chances, 0, NULL, NULL));
    for (int rank = 0; rank < 5; rank++) {
        int best = 0;
        for (int n = 1; n < CLASSES; n++) best = chances[n] > chances[best] ? n : best;
        printf("%6.1f%%  %.*s\n", 100 * chances[best], NAME_BYTES, names[best]);
        chances[best] = -1;
    }
    for (int n = 0; n < RUNS; n++) times[n] = run(1, &options);
    qsort(times, RUNS, sizeof *times, ascending);
    printf("%.1f ms for the network, after a first run of %.0f ms\n", times[RUNS / 2], first);
    opkiln_close(context);
    return 0;
}
