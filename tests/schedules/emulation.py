"""NVIDIA's instructions for matrix units, in OpenCL C."""

import re

from opkiln_runtime.package import from_files

# What the PTX manual says that the two instructions do, for a group whose `tiles` have room at their end.
EMULATION = """
#define SHARED(n) tiles[sizeof_tiles + (get_local_id(0) / 32 * 32 + (n)) * 6]
#define sizeof_tiles 9216
#define FUNCTION static inline __attribute__((always_inline))
#define LANE ((int)get_local_id(0) % 32)
FUNCTION uint4 ldmatrix(__local uint *tiles, uint address, int trans) {
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(LANE) = address;
    barrier(CLK_LOCAL_MEM_FENCE);
    union { uint4 all; ushort b16[4][2]; } got;
    for (int m = 0; m < 4; m++) for (int e = 0; e < 2; e++) {
        const int row = trans ? LANE % 4 * 2 + e : LANE / 4, column = trans ? LANE / 4 : LANE % 4 * 2 + e;
        const uint word = tiles[(SHARED(8 * m + row) - (uint)(size_t)tiles) / 4 + column / 2];
        got.b16[m][e] = word >> column % 2 * 16;
    }
    return got.all;
}
float element(uint word, int k, int is_signed) {
    const ushort bits = word >> k % 2 * 16;
    const uchar byte = word >> k % 4 * 8;
    if (UNITS == 1) return vload_half(0, (const half *)&bits);
    return UNITS == 2 ? as_float((uint)bits << 16) : is_signed ? (char)byte : byte;
}
FUNCTION float4 mma(__local uint *tiles, __constant char *name, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
    const int per_word = name[0] == '1' ? 2 : 4;
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore4((uint4)(a0, a1, a2, a3), 0, &SHARED(LANE));
    vstore2((uint2)(b0, b1), 2, &SHARED(LANE));
    barrier(CLK_LOCAL_MEM_FENCE);
    union { float4 all; float c[4]; } d = {(float4)0};
    for (int i = 0; i < 4; i++) for (int k = 0; k < 8 * per_word; k++) {
        const int row = LANE / 4 + i / 2 * 8, column = LANE % 4 * 2 + i % 2;
        const int thread = k / per_word % 4, later = k / per_word / 4;
        d.c[i] += element((&SHARED(row % 8 * 4 + thread))[row / 8 + 2 * later], k, name[15] == 's')
            * element((&SHARED(column * 4 + thread))[4 + later], k, name[18] == 's');
    }
    return d.all;
}
"""


def with_emulation(files):
    """The kernels as NVIDIA's compiler sees them, with each `asm` statement's own operands given to an emulation."""

    def operands(text):
        return re.findall(r'"[=+]?[rf]"\(([\w\[\] +]+)\)', text)

    def loading(match):
        *to, address = operands(match[0])
        copies = "".join(f"{each} = got.s{n}; " for n, each in enumerate(to))
        return (
            f"{{ const uint4 got = ldmatrix((__local uint *)tiles, {address}, {int('.trans' in match[0])}); {copies}}}"
        )

    def multiplying(match):
        found, names = (
            operands(match[0]),
            re.search(r"#if.*#endif", match[0], re.DOTALL)[0].replace("mma.sync.aligned.m16n8k", ""),
        )
        added = "".join(
            f"if (UNITS > 2) {each} += (int)d.s{n}; else {each} += d.s{n}; " for n, each in enumerate(found[:4])
        )
        return f"const float4 d = mma(tiles,\n{names}\n, {', '.join(found[4:])}); {added}"

    prelude = files["prelude.cl"].replace("#define MMA (PTX && NVIDIA >= 80)", f"#define MMA 1\n{EMULATION}")
    prelude = re.sub(r'asm volatile\("ldmatrix.*?"memory"\);', loading, prelude, flags=re.DOTALL)
    prelude = re.sub(r'asm volatile\(\s*#if UNITS.*?"r"\(second\)\);', multiplying, prelude, flags=re.DOTALL)
    prelude = re.sub(r"#if MMA(\s+(if .*)?asm volatile\(\"cp)", r"#if 0\1", prelude)
    with_tiles = r"#define \1(a, b, c, d, e, f) \1_(tiles, a, b, c, d, e, f)\nINLINE void \1_(__local uint *tiles, "
    prelude = re.sub(r"INLINE void (multiply_matrices_\w+)\(", with_tiles, prelude)
    roomy = {
        name: re.sub(r"\[(TILES|OPERANDS)_LENGTH]", "[sizeof_tiles + 6 * GROUP]", text) for name, text in files.items()
    }
    return from_files(roomy | {"prelude.cl": prelude})
