"""A C host is small, and gives the driver exactly the text that was packed."""

from dataclasses import replace
from random import Random

from opkiln.frontend.semantics import check_file, check_text
from opkiln.targets.c.packing import packed
from opkiln.targets.package import Generator
from tests.targets.c.building import LIBRARY, SANITIZERS, compile_c, needs_c, run, write_host

FIVE = {
    "activation": {"relu", "sigmoid"},
    "elementwise": {"add"},
    "softmax": {"softmax"},
    "normalisation": {"rms_norm"},
}
UNPACKING = """
#include "opkiln.c"

int main(void) {
    ok_call call = {0};
    %s
    ok_free(&call, &call.scratch);
    return 0;
}
"""


def test_a_host_of_five_ops_and_one_type_stays_under_150_kilobytes():
    generator, parts = Generator(hosts=("c",), types=("f32",)), []
    for spec, names in FIVE.items():
        module = check_file(LIBRARY / f"{spec}.op")
        parts.append(generator.part(replace(module, ops=tuple(op for op in module.ops if op.name in names))))
    assert sum(len(part.ops) for part in parts) == 5
    assert len(generator.assemble(parts)["opkiln.c"].encode()) < 150_000


@needs_c
def test_any_text_unpacks_as_it_was(tmp_path):
    rng = Random(0)
    words = [rng.randbytes(rng.randrange(1, 12)) for _ in range(200)]
    texts = [b"a", b"ab" * 9000, rng.randbytes(3000), b"".join(rng.choices(words, k=9000)), bytes(range(256)) * 3]
    write_host(tmp_path, [check_text("op same(x: f32[N]) -> (y: f32[N]) { y = x }")])
    calls = []
    for text in texts:
        digits = packed(text)
        lines = ", ".join(f'"{digits[start : start + 99]}"' for start in range(0, len(digits), 99))
        unpacked = f"ok_unpack(&call, (const char *const[]){{{lines}}}, {len(text)})"
        calls.append(
            f'{{ const char *t = {unpacked}; for (int n = 0; n < {len(text)}; n++) printf("%02x", t[n] & 255); }}'
        )
    (tmp_path / "main.c").write_text(UNPACKING % "\n".join(calls))
    assert run(compile_c(tmp_path, tmp_path / "main.c", "unpack", *SANITIZERS)) == b"".join(texts).hex()
