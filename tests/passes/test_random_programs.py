"""Programs drawn from a small grammar mean the same after the passes. They compute in integers, so exactly."""

import random

import numpy as np
import pytest

from tests.passes.specs import Optimized

TENSORS = ("s", "t", "y", "z")
SIGNATURE = "op f(x: i32[N, N], ids: i32[N], flag: int, mode: int) -> (y: i32[N, N], z: i16[N, N])"


class Programs(random.Random):
    def program(self):
        self.names = 0
        readable, lines = ["x"], ["temp s: i32[N, N]", "temp t: i8[N, N]"]
        for tensor in self.sample(TENSORS, len(TENSORS)):
            lines.append(self.definition(tensor, readable))
            readable.append(tensor)
            lines += [self.update(readable) for _ in range(self.choice([0, 0, 1]))]
        return f'{SIGNATURE} {{\nrequire N > 1, "too small"\n' + "\n".join(lines) + "\n}"

    def definition(self, tensor, readable):
        if self.random() < 0.2:
            first, second = (self.definition(tensor, readable) for _ in range(2))
            return f"if {self.condition()} {{\n{first}\n}} else {{\n{second}\n}}"
        if self.random() < 0.15:
            rest = f"for i in N - 1, j in N {{ {tensor}[i + 1, j] = {self.value(readable, ['i', 'j'])} }}"
            return f"for j in N {{ {tensor}[0, j] = {self.value(readable, ['j'])} }}\n{rest}"
        return self.block([tensor], readable)

    def update(self, readable, counters=()):
        targets = self.sample(readable[1:], min(self.choice([1, 1, 2]), len(readable) - 1))
        kind = self.random()
        if kind < 0.2:
            return f"if {self.condition(counters)} {{\n{self.update(readable, counters)}\n}}"
        if kind < 0.4 and len(counters) < 2:
            counter = self.name()
            body = "\n".join(self.update(readable, (*counters, counter)) for _ in range(self.randint(1, 2)))
            return f"repeat {counter} in N - 1 {{\n{body}\n}}"
        if kind < 0.55:
            row = self.choice(["0", "1", *counters, *(f"{counter} + 1" for counter in counters)])
            return f"for j in N {{ {targets[0]}[{row}, j] = {self.value(readable, ['j', *counters])} }}"
        return self.block(targets, readable, counters)

    def block(self, targets, readable, counters=()):
        indices = ["i", "j", "i", "j", *counters]
        stores = [
            f"{target}[{self.choice(['i, j', 'i, j', 'j, i'])}] = both + {self.value(readable, indices, 1)}"
            for target in targets
        ]
        return f"for i in N, j in N {{\nlet both = {self.value(readable, indices)}\n" + "\n".join(stores) + "\n}"

    def condition(self, counters=()):
        return self.choice(["flag == 1", "mode == 0", "mode != 1", "flag < mode", *(f"{c} % 2 == 0" for c in counters)])

    def name(self):
        self.names += 1
        return f"k{self.names}"

    def value(self, readable, indices, depth=2):
        kind = self.random() if depth else 1
        if kind < 0.25:
            a, b = (self.value(readable, indices, depth - 1) for _ in range(2))
            return f"({a} {self.choice('+-*')} {b})"
        if kind < 0.35:
            a, b, c = (self.value(readable, indices, depth - 1) for _ in range(3))
            return f"({a} if {self.choice([self.condition(), f'{c} > 0', f'{indices[0]} > 0'])} else {b})"
        if kind < 0.6:
            index = self.name()
            extent = self.choice(["N", "N", "N", "2", f"0..{indices[0]} + 1"])
            term = self.value(readable, [*indices, index, index], depth - 1)
            return f"{self.choice(['sum', 'sum', 'max'])}({term} for {index} in {extent})"
        tensor, row, column = self.choice(readable[-2:] * 2 + readable), self.choice(indices), self.choice(indices)
        plain = [f"{tensor}[{indices[0]}, {indices[1 % len(indices)]}]", f"{tensor}[{row}, {column}]"]
        others = [f"({tensor}[{row} - 1, {column}] ?? 3)", f"{tensor}[ids[{row}], {column}]"]
        return self.choice(plain * 3 + others)


def check(seed):
    spec = Optimized(Programs(seed).program())
    numbers = np.random.default_rng(seed)
    for flag, mode, last in [(0, 0, 1), (1, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 3)]:
        x = numbers.integers(-9, 9, (3, 3), np.int32)
        spec.agrees(x=x, ids=np.array([2, 0, last], np.int32), flag=flag, mode=mode)


@pytest.mark.parametrize("seed", range(30))
def test_a_program_keeps_its_meaning(seed):
    check(seed)
