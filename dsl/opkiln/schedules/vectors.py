"""The host's view of vector accesses: how wide they can be, and whether they are evenly spaced and aligned."""

from __future__ import annotations

from functools import cached_property, reduce

from opkiln.host.intrinsics import item_size
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Const, Expr, Index, integer
from opkiln.kernel.lanes import Lanes
from opkiln.kernel.memory import is_strided, lane_factor, leading_access
from opkiln.lowering.nodes import Access
from opkiln.lowering.static import to_host
from opkiln.schedules.stage import Stage

CPU_WIDTHS = (4, 8, 16)
GPU_WIDTHS = (1, 2, 4, 8, 16)
RAGGED = {"RAGGED": (0, 1)}


def ragged_knob(stage: Stage, kernel: str, *lengths: str) -> dict[str, str]:
    """Whether a GPU's kernel has the code for partial vectors, which takes many registers even where it never runs."""
    stage.knob(kernel, "RAGGED", "0")
    needed = " or ".join(f"{length} % vec != 0" for length in lengths)
    return {"RAGGED": f"1 if gpu and ({needed}) else ragged"}


class Strides:
    """The accesses of a stage's fast lowering that are strided along some lanes."""

    def __init__(self, stage: Stage, lanes: Lanes) -> None:
        self._stage, self._lanes = stage, lanes
        self.reads = [access for access in stage.fast.reads if is_strided(access, lanes)]
        self.writes = [access for access in stage.fast.writes if is_strided(access, lanes)]

    @cached_property
    def leader(self) -> Access | None:
        return leading_access(self._stage.fast.lowered, self._lanes)

    def step(self, access: Access) -> Expr:
        """How far the address moves from one lane to the next."""
        factor = lane_factor(access, self._lanes)
        form = self._stage.form(self._stage.fast, access.form)
        return self._stage.host("step(axes, form, 0)", form=form) if factor is None else factor

    def every(self, accesses: list[Access], test: str) -> Expr:
        """Whether a formula of `step` holds for all of the accesses that the build has."""
        host = self._stage.host
        tests = (self._where_built(access, host(test, step=self.step(access))) for access in accesses)
        return build.all_of(dict.fromkeys(tests))

    def aligned(self, accesses: list[Access], width: str, unless: str = "False", like: Access | None = None) -> Expr:
        """Whether every vector of these accesses starts at a multiple of its width, `unless` a formula of `step`.

        With `like`, whether they all start as far past one as the vectors of that access do.
        """
        stage, tests = self._stage, []
        in_row = self._lanes.along == "shared"
        for access in accesses:
            others = [
                to_host(factor)
                for term, factor in zip(access.terms, access.factors, strict=True)
                if not (isinstance(term, Index) and self._lanes.vary(term))
            ]
            form = stage.form(stage.fast, access.form)
            test = stage.host(
                f"{unless} or aligned(axes, form, {int(not in_row)}, others, {width})",
                step=self.step(access),
                form=build.sub(form, stage.form(stage.fast, like.form)) if like else form,
                others=build.pack(*others),
            )
            tests.append(self._where_built(access, test))
        return build.all_of(dict.fromkeys(tests))

    def _where_built(self, access: Access, test: Expr) -> Expr:
        return build.apply("or", build.apply("not", self._stage.fast.needs[access]), test)

    def widest_item(self) -> Expr:
        sizes = dict.fromkeys(item_size(access.type) for access in (*self.reads, *self.writes))
        return reduce(lambda a, b: build.apply("max", a, b), sizes) if sizes else integer(4)

    def step_knob(self, kernel: str, largest: int = 1, aligned: Expr | None = None) -> Guard:
        """Names `step`: reads take every STEP-th element and writes every one, aligned on a GPU; 0 is any."""
        host = self._stage.host
        unit = self.every(self.writes, "step == 1")
        ones = build.all_of([unit, self.every(self.reads, "step == 1")])
        aligned = aligned or self.aligned([*self.reads, *self.writes], "vec")
        host.let("dense", "ones and (not gpu or aligned)", ones=ones, aligned=aligned)
        best = "1 if dense else 0"
        if largest == 2:
            host.let("halves", "not gpu and unit and twos", unit=unit, twos=self.every(self.reads, "step == 2"))
            best = "1 if dense else 2 if halves else 0"
        self._stage.knob(kernel, "STEP", best)
        legal = "step == 0 or (step == 1 and dense)" + (" or (step == 2 and halves)" if largest == 2 else "")
        return host.guard(legal, "the strides do not have the pinned STEP")

    def may_turn(self) -> bool:
        """Whether a read may move along two axes, as it must to jump along one and be dense along another."""
        known = [build.elements(access.form.steps) for access in self.reads]
        return any(steps is None or sum(step is not build.ZERO for step in steps) > 1 for steps in known)

    def may_be_steady(self) -> bool:
        """False if the lanes would disagree along every axis, in every build."""
        always = [build.elements(form.steps) for form in self._lanes.steady if self._stage.fast.has_form(form) is TRUE]
        axes = list(zip(*filter(None, always), strict=True))
        return not axes or not all(any(isinstance(step, Const) and step.value for step in axis) for axis in axes)

    def steady_forms(self) -> Expr:
        """The forms, joined, that the build's lanes must agree on."""
        stage, fast = self._stage, self._stage.fast
        parts = [build.select(fast.has_form(form), stage.form(fast, form), build.EMPTY) for form in self._lanes.steady]
        return stage.host.define("steady", build.join(*parts))

    def steady(self) -> Guard:
        """That the lanes agree on all subscripts and conditions, where they were compiled to."""
        holds = "is_steady(axes, extent, steady, 0)" if self._lanes.steady else "True"
        return self._stage.host.guard(
            holds, "its subscripts change along the innermost axis", steady=self.steady_forms()
        )
