import opkiln
from benchmarks import layers


def test_intermediates_that_do_not_meet_share_bytes():
    _, *lines = layers.workspace(opkiln.device(), rounds=1)
    rows = {line.split(":")[0].strip("| "): line.replace(",", "").split("|")[2:4] for line in lines}
    shares = {name: int(packed) / int(plain) for name, (packed, plain) in rows.items()}
    assert shares["fft_conv2d"] < 1
    assert shares["generate_proposals"] < 1
