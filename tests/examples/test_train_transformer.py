import pytest

from examples import train_transformer
from examples.train_transformer import EAGER, OURS, Settings, report, train

TEXT = b"the quick brown fox jumps over the lazy dog; " * 20


def test_the_loss_falls_and_follows_plain_torch_step_for_step(capsys):
    settings = Settings(steps=12, batch=2, length=16, layers=2, heads=2, head_size=16)
    runs = {kind: train(kind, TEXT, settings) for kind in (OURS, EAGER)}
    losses = runs[OURS].losses
    assert losses == pytest.approx(runs[EAGER].losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.3
    assert runs[OURS].saved_bytes < runs[EAGER].saved_bytes
    assert report(runs)
    assert "ms per step" in capsys.readouterr().out
    assert not report(runs | {OURS: runs[OURS]._replace(losses=[*losses[:-1], float("nan")])})


def test_a_text_that_is_missing_or_too_short_is_named(tmp_path, capsys):
    assert train_transformer.main([str(tmp_path / "absent")]) == 1
    assert "absent" in capsys.readouterr().err
    (tmp_path / "short").write_text("short")
    with pytest.raises(SystemExit):
        train_transformer.main([str(tmp_path / "short")])
    assert "the text has 5 bytes" in capsys.readouterr().err
