import pytest

from scripts import set_up_driver


@pytest.fixture
def installed(monkeypatch):
    """The extras that set-up asks for. Nothing is really installed."""
    extras = []
    monkeypatch.setattr(set_up_driver.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(set_up_driver, "install", lambda extra: extras.append(extra) or True)
    return extras


def test_a_working_device_needs_no_other_driver(installed):
    assert set_up_driver.main() == 0
    assert installed == []


def test_a_failed_probe_installs_the_next_driver_and_probes_again(installed, monkeypatch, capfd):
    def install(extra):
        installed.append(extra)
        monkeypatch.delenv("OPKILN_DEVICE")
        return True

    monkeypatch.setenv("OPKILN_DEVICE", "no such device")
    monkeypatch.setattr(set_up_driver, "install", install)
    assert set_up_driver.main() == 0
    assert installed == ["intel"]
    assert "no such device" in capfd.readouterr().err


def test_it_says_what_to_install_when_no_driver_works(installed, monkeypatch, capsys):
    monkeypatch.setattr(set_up_driver, "probe", lambda: False)
    assert set_up_driver.main() == 1
    assert installed == ["intel"]
    assert "pocl-opencl-icd" in capsys.readouterr().err
