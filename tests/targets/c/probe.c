/* Plans the calls on standard input with no device, and prints a line for each. `c_probing.py` is the other end. */
#include "opkiln.c"

/* The ops, as `static const ok_op *const ops[]`. */
#include "ops.h"

static int64_t integer(void) {
    int64_t value;
    if (scanf("%" SCNd64, &value) != 1) exit(feof(stdin) ? 0 : 2);
    return value;
}

static double real(void) {
    double value;
    if (scanf("%la", &value) != 1) exit(2);
    return value;
}

static opkiln_ints ints(ok_call *c) {
    int64_t count = integer();
    if (count < 0) return (opkiln_ints){NULL, 0};
    int64_t *values = ok_allocate(c, &c->kept, count, sizeof *values);
    for (int64_t n = 0; n < count; n++) values[n] = integer();
    return (opkiln_ints){values, (size_t)count};
}

static void read_tensor(opkiln_tensor *tensor) {
    tensor->type = (opkiln_type)integer();
    tensor->rank = (int)integer();
    for (int d = 0; d < tensor->rank; d++) tensor->shape[d] = integer();
    for (int d = 0; d < tensor->rank; d++) tensor->strides[d] = integer();
    tensor->offset = integer();
    tensor->scale = (float)real();
    tensor->zero_point = (int32_t)integer();
}

static void read_field(ok_call *c, char *args, const ok_field *field) {
    void *place = args + field->offset;
    if (field->kind == OK_TENSOR) {
        read_tensor(place);
    } else if (field->kind == OK_INTS) {
        *(opkiln_ints *)place = ints(c);
    } else if (field->kind == OK_CHOICE) {
        opkiln_ints bytes = ints(c);
        char *text = ok_allocate(c, &c->kept, (int64_t)bytes.count + 1, 1);
        for (size_t n = 0; n < bytes.count; n++) text[n] = (char)bytes.values[n];
        *(const char **)place = bytes.values ? text : NULL;
    } else {
        bool given = integer();
        opkiln_number number;
        number.real = real();
        number.integer = integer();
        number.unsigned_integer = (uint64_t)integer();
        if (field->optional) *(bool *)(args + field->given) = given;
        if (field->kind == OK_NUMBER) *(opkiln_number *)place = number;
        if (field->kind == OK_DOUBLE) *(double *)place = number.real + (number.integer ? (double)number.integer : -0.0);
        if (field->kind == OK_INT64) *(int64_t *)place = number.integer;
        if (field->kind == OK_BOOL) *(bool *)place = number.integer;
    }
}

static void print_launch(const ok_call *c, const ok_launch *launch) {
    printf("\t%s %s %" PRId64 " %" PRId64 " ", launch->name, launch->options, launch->groups, launch->group_size);
    for (size_t n = 0; n < launch->geometry_bytes; n++) printf("%02x", launch->geometry[n]);
    for (int64_t n = 0; n < launch->buffers.count; n++) {
        int64_t field = launch->buffers.at[n];
        printf(" %s", field == OK_WORKSPACE ? "$workspace" : c->op->fields[field].name);
    }
    if (launch->faults) printf(" %d %s", launch->may_fault, c->op->faults[launch->faults - 1]);
}

static void plan(ok_call *c) {
    const ok_op *op = c->op;
    char *args = ok_allocate(c, &c->kept, op->field_count, sizeof(opkiln_tensor));
    c->args = args;
    c->target.gpu = integer();
    c->target.compute_units = integer();
    c->target.largest_group = integer();
    c->target.local_bytes = integer();
    c->target.lanes = integer();
    c->target.matrix_units = integer();
    c->has_outputs = integer();
    c->options.window_start = ints(c);
    c->options.window_extent = ints(c);
    for (int n = 0; n < op->field_count; n++) read_field(c, args, &op->fields[n]);

    ok_bind(c);
    ok_plan(c, OK_OUTPUTS);
    ok_bind_window(c);
    ok_plan(c, OK_WORKSPACE_SIZE);
    int64_t workspace_bytes = c->workspace_bytes;
    ok_plan(c, OK_LAUNCHES);
    if (!c->has_outputs) ok_describe_outputs(c);

    printf("%" PRId64, workspace_bytes);
    for (int n = op->first_output; n < op->field_count; n++) {
        const opkiln_tensor *tensor = ok_field_in(c, n);
        printf("\t%s %s %s", ok_types[tensor->type].name,
               ok_show_vector(c, (ok_vector){tensor->rank, tensor->shape}, OK_INT),
               ok_show_vector(c, (ok_vector){tensor->rank, tensor->strides}, OK_INT));
        if (tensor->scale != 0) printf(" %s %d", ok_show_real(c, tensor->scale), (int)tensor->zero_point);
    }
    for (const ok_launch *launch = c->has_outputs ? c->launches : NULL; launch; launch = launch->next) {
        print_launch(c, launch);
    }
}

int main(void) {
    for (;;) {
        opkiln_error error;
        ok_call call = {.op = ops[integer()], .error = &error};
        if (ok_try(&call, plan) != OPKILN_OK) printf("%s", error.message);
        printf("\n");
    }
}
