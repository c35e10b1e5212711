import itertools
import math

import numpy as np

from opkiln import ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import FLOATS, LAYOUTS, both_ways, matrix
from tests.ops.expecting import assert_holds, laid_out, real


def suppressed(boxes, scores, threshold, limit, floor=-np.inf, candidates=None):
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, kept = (high - low).prod(axis=1), []
    for n in np.argsort(-scores, kind="stable")[:candidates]:
        common = (np.minimum(high[n], high[kept]) - np.maximum(low[n], low[kept])).clip(0).prod(axis=1)
        if len(kept) < limit and scores[n] > floor and not any(common > threshold * (areas[n] + areas[kept] - common)):
            kept.append(n)
    return kept


def assert_keeps(actual, kept, limit):
    assert actual.count == len(kept)
    assert_holds(actual.indices, kept + [-1] * (limit - len(kept)), "i64")


# No ratio of small whole areas comes within a rounding error of this.
THRESHOLD = 1 / math.pi


@matrix(["f32"], examples=3, type_=FLOATS)
def test_nms(run, draw, type_):
    count, limit = draw.choice(130, 64, 5, 0), draw.choice(140, 9, 0)
    scores = draw.tensor(type_, (count,), special=True)
    boxes = draw.random.integers(0, 24, (count, 4)).astype(scores.dtype)
    options = draw.choice((), (-1.0, 70))
    actual = run("nms", boxes, scores, THRESHOLD, limit, *options)
    assert_keeps(actual, suppressed(real(boxes), real(scores), THRESHOLD, limit, *options), limit)


def test_a_suppressed_box_suppresses_nothing_even_in_a_long_chain():
    left = np.arange(200, dtype="f4")
    boxes = np.stack([left, 0 * left, left + 2, 0 * left + 1], axis=1)
    assert_keeps(ops.nms(boxes, -left, 0.3, 140), list(range(0, 200, 2)), 140)


@both_ways
def test_an_overlap_equal_to_the_threshold_is_kept(run):
    boxes, scores = np.array([[0, 0, 2, 2], [0, 0, 2, 1]], "f4"), np.array([2, 1], "f4")
    assert [run("nms", boxes, scores, threshold, 2).count for threshold in (0.5, 0.49)] == [2, 1]


def test_nms_of_the_best_of_many():
    random = np.random.default_rng(0)
    corners, scores = random.integers(0, 300, (200_000, 2)), random.random(200_000, "f4")
    boxes = np.hstack([corners, corners + random.integers(1, 30, corners.shape)]).astype("f4")
    actual = ops.nms(boxes, scores, THRESHOLD, 2000, candidates=6000)
    assert_keeps(actual, suppressed(real(boxes), scores, THRESHOLD, 2000, candidates=6000), 2000)


def proposed(scores, deltas, anchors, image, stride, pre_nms, post_nms, min_size, correct_coords):
    found = []
    for i, j, a in itertools.product(*map(range, (*scores.shape[1:], len(anchors)))):
        low, high = anchors[a].reshape(2, 2) + stride * np.array([j, i])
        shift, growth = deltas[4 * a : 4 * a + 4, i, j].reshape(2, 2)
        centre, size = (low + high + 1) / 2 + shift * (high - low + 1), (high - low + 1) * np.exp(growth).clip(0, 62.5)
        box = np.clip([centre - size / 2, centre + size / 2 - correct_coords], 0, np.array(image[::-1]) - 1)
        found.append([*box.ravel(), scores[a, i, j]])
    best = np.array(sorted(found, key=lambda row: -row[4])[:pre_nms])
    large = best[(best[:, 2:4] - best[:, :2] + 1 >= min_size).all(axis=1)]
    return large[suppressed(large[:, :4] + [0, 0, 1, 1], large[:, 4], THRESHOLD, post_nms)]


@matrix([("f32", "NCHW")], examples=2, type_=FLOATS, layout=LAYOUTS)
def test_generate_proposals(run, draw, type_, layout):
    scores, deltas = draw.tensor(type_, (1, 3, 5, 7)), draw.tensor(type_, (1, 12, 5, 7), low=-0.7, high=0.7)
    deltas[0, 2, 1, 1] = 9
    anchors = np.array([[-4, -4, 11, 11], [-12, 0, 19, 7], [0, -8, 7, 15]], scores.dtype)
    pre_nms, post_nms, correct_coords = draw.choice(80, 500), draw.choice(60, 7), draw.choice(False, True)
    images = laid_out(scores, layout), laid_out(deltas, layout)
    options = (pre_nms, post_nms, THRESHOLD, 6.5, layout, correct_coords)
    proposals, confidences, count = run("generate_proposals", *images, anchors, (37, 50), 1 / 8, *options)
    rows = proposed(
        real(scores)[0], real(deltas)[0], real(anchors), (37, 50), 8, pre_nms, post_nms, 6.5, correct_coords
    )
    assert count == len(rows) > 1
    rows = np.pad(rows, ((0, post_nms - len(rows)), (0, 0)))
    assert_holds(proposals, rows[:, :4], type_, size=50 * (rows[:, 4:] != 0))
    assert_holds(confidences, rows[:, 4], type_)


@matrix(["qu8"], examples=2, type_=("qu8", "qi8"))
def test_generate_proposals_takes_codes(run, draw, type_):
    scores, deltas = draw.tensor(type_, (1, 3, 5, 7)), draw.tensor(type_, (1, 12, 5, 7), low=-0.4, high=0.4)
    anchors = HostTensor(np.int16([[-33, -31, 89, 90], [-96, 1, 150, 57], [3, -64, 55, 121]]), "qi16", 0.125, 0)
    proposals, confidences, count = run(
        "generate_proposals", scores, deltas, anchors, (37, 50), 1 / 8, 80, 60, THRESHOLD, 6.5
    )
    rows = proposed(real(scores)[0], real(deltas)[0], real(anchors), (37, 50), 8, 80, 60, 6.5, False)
    assert count == len(rows) > 1
    rows = np.pad(rows, ((0, 60 - len(rows)), (0, 0)))
    assert_holds(proposals, rows[:, :4], "qi16", (0.125, 0), size=50)
    assert_holds(confidences, rows[:, 4], type_, (scores.scale, scores.zero_point))
