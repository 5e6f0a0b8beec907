from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxcl
from jaxcl.config.schema import Compute
from jaxcl.main import main
from jaxcl.runner import progress
from tests.support import TINY_FLAGS

on_a_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs a machine with no other"
)


@on_a_cpu
@pytest.mark.parametrize(("platform", "extra"), [("gpu", "jaxcl[cuda13]"), ("tpu", "jaxcl[tpu]")])
def test_a_missing_device_is_refused_before_anything_is_written(capsys, platform, extra):
    assert main(["run", *TINY_FLAGS, "--platform", platform]) == 2
    assert extra in capsys.readouterr().err and not Path("runs").exists()


@on_a_cpu
def test_a_run_names_its_devices_and_precision(capsys):
    assert main(["run", *TINY_FLAGS, "--platform=cpu", "--stop-after=1"]) == 0
    assert "\nDevices: 1 × cpu, in float32\n" in capsys.readouterr().err


def test_an_accelerator_has_its_own_precision_and_is_told_so(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(device_kind="TPU v4")] * 4)
    usual = progress.describe_devices([Compute(), jaxcl.load_config("cifar10:native").compute])
    assert usual == "Devices: 4 × TPU v4, in float32 at precision default"


def test_an_experiments_own_variant_of_that_name_is_left_as_it_is():
    Path("mine.py").write_text(
        "from jaxcl.config import Config as get_config\nVARIANTS = {'native': {'seeds': '7'}}"
    )
    config = jaxcl.load_config("mine.py:native")
    assert config.seeds == (7,) and config.compute == Compute()
