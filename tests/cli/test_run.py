from pathlib import Path

import numpy as np
import pytest

SPEC = """
op same<T: any>(x: T[*S]) -> (y: T[*S]) {
    y = x
}

op mixed(x: i32[N], shift: int[2], flip: bool, mode: "a" | "b", device: int = 0) -> (file: i32[N], y: i32[N]) {
    file = x + shift[0] * shift[1] + device
    y = -x if flip and mode == "b" else x
}

op pick(x: f32[N], at: i32[K]) -> (y: f32[K]) {
    for k in K {
        y[k] = x[at[k]]
    }
}
"""


@pytest.fixture
def run(command):
    Path("a.op").write_text(SPEC)
    return lambda *words: command("run", "a.op", *words)


def test_literals_of_every_kind_and_several_outputs(run):
    assert run("mixed", "x=[1,2]", "shift=-2,5", "-o", "out.npz", "flip=true", "mode=b", "device=1").status == 0
    saved = np.load("out.npz")
    assert {name: saved[name].tolist() for name in saved} == {"file": [-8, -7], "y": [-1, -2]}


def test_without_a_file_the_result_is_printed(run):
    assert run("same", "x=[-inf, nan, 1]").out == "y: f32[3]\n[-inf  nan   1.]\n"


def test_a_file_in_any_order_of_bytes_and_axes(run):
    x = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.save("my x.npy", x)
    assert run("same", "x=my x.npy", "-o", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), x)


def test_quantization_goes_in_and_comes_out(run):
    assert run("same", "x.scale=0.5", "x=u8([1,200])", "x.zero_point=3", "-o", "out.npz").status == 0
    saved = np.load("out.npz")
    assert {name: saved[name].tolist() for name in saved} == {"y": [1, 200], "y.scale": 0.5, "y.zero_point": 3}


def test_bf16_is_saved_as_f32(run):
    assert run("same", "x=bf16([1.5,-2])", "-o", "out.npz").status == 0
    assert np.load("out.npz")["y"].tolist() == [1.5, -2]


def test_a_bare_list_reaches_a_wide_result_whole(command):
    outcome = command("run", "conversion", "cast", "x=[1700000001.5]", "dtype=f64")
    assert outcome.out == "y: f64[1]\n[1.7000000015e+09]\n"


@pytest.mark.parametrize("name", ["a.op", "link.npz", "notes.txt"])
def test_only_results_are_overwritten(run, name):
    Path("link.npz").symlink_to("a.op")
    Path("notes.txt").write_text(SPEC)
    outcome = run("same", "x=[1]", "-o", name)
    assert (outcome.status, name in outcome.err, Path(name).read_text()) == (1, True, SPEC)


def test_an_older_result_is_replaced_and_keeps_its_mode(run):
    Path("result").touch(0o600)
    for number in 1, 2:
        assert run("same", f"x=[{number}]", "-o", "result").status == 0
        assert (np.load("result")["y"], Path("result").stat().st_mode & 0o777) == ([number], 0o600)


def test_a_scale_is_not_dropped(run):
    outcome = run("same", "x=u8([1])", "x.scale=0.5", "-o", "q.npy")
    assert (outcome.status, ".npz" in outcome.err, Path("q.npy").exists()) == (2, True, False)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["sane", "x=[1]"], 1, "did you mean 'same'"),
        (["same"], 1, "x is missing"),
        (["same", "x=[1]", "z=1"], 1, "no parameter 'z'"),
        (["same", "x=lost.npy"], 1, "lost.npy"),
        (["same", "x=pickled.npy"], 1, "pickled.npy: not a .npy file of numbers"),
        (["same", "x=short.npy"], 1, "short.npy"),
        (["same", "x=complex.npy"], 1, "complex64"),
        (["same", "x=u8([300])"], 1, "does not fit u8"),
        (["same", "x=u8([1.5])"], 1, "whole numbers"),
        (["same", "x=[1.0]", "x.scale=2"], 1, "quantized codes"),
        (["pick", "x=[1.0]", "at=[5]"], 1, "a.op:13"),
        (["same", "x"], 2, "NAME=VALUE"),
        (["same", "x=[1]", "x=[2]"], 2, "twice"),
        (["same", "x=[[1],[2,3]]"], 2, "equally long"),
        (["same", "x=open('exploded','w')"], 2, "x="),
        (["same", "x=f33([1])"], 2, "f33 is no type"),
        (["same", "x=f32[4]"], 2, "needs values"),
        (["same", "x=[1]", "x.size=2"], 2, "x.size"),
    ],
)
def test_a_bad_call_is_named_and_an_older_result_stays(run, words, status, message):
    np.save("pickled.npy", np.array([Bomb()]), allow_pickle=True)
    np.save("complex.npy", np.zeros(8, np.complex64))
    Path("short.npy").write_bytes(Path("complex.npy").read_bytes()[:-9])
    Path("out.npz").write_text("older")
    outcome = run(*words, "-o", "out.npz")
    assert (outcome.status, message in outcome.err) == (status, True), outcome.err
    assert Path("out.npz").read_text() == "older"
    assert not Path("exploded").exists()
