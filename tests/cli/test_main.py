import pytest

from opkiln.cli import COMMANDS, devices, main
from opkiln_runtime import DeviceError, device
from opkiln_runtime.choosing import discovery


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(command, name):
    outcome = command(name, "--help")
    assert outcome.status == 0
    assert outcome.out.startswith(f"usage: opkiln {name}")


def test_version(command):
    assert command("--version").out.startswith("opkiln 0.")


@pytest.mark.parametrize("words", [[], ["nothing"], ["gen"], ["gen", "softmax"], ["devices", "--what"]])
def test_wrong_usage_is_status_2(command, words):
    outcome = command(*words)
    assert outcome.status == 2
    assert "usage:" in outcome.err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (KeyError("k"), 1, "internal error"), (MemoryError(), 1, "memory")],
)
def test_nothing_ends_in_a_traceback(monkeypatch, capsys, error, status, message):
    def fail(arguments):
        raise error

    monkeypatch.delenv("OPKILN_TRACEBACK", raising=False)
    monkeypatch.setattr(devices, "run", fail)
    assert main(["devices"]) == status
    assert message in capsys.readouterr().err


def test_devices_names_the_default(command):
    outcome = command("devices")
    assert outcome.status == 0
    assert "  works" in outcome.out
    assert f"default: {device().name}" in outcome.out


def test_devices_fails_if_none_can_be_opened(command, monkeypatch):
    monkeypatch.setenv("OPKILN_DEVICE", "no such device")
    outcome = command("devices")
    assert outcome.status == 1
    assert "no such device" in outcome.err


def test_devices_lists_the_gles_device(command, gles):
    assert f"gles: {gles.name}" in command("devices").out


def test_devices_says_why_there_is_no_gles_device(command, monkeypatch):
    def refuse():
        raise DeviceError("no EGL here")

    monkeypatch.setattr(discovery, "_chosen", {})
    monkeypatch.setattr(discovery, "_open_gles", refuse)
    outcome = command("devices")
    assert outcome.status == 0
    assert "gles: none\n  no EGL here" in outcome.out
