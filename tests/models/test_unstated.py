"""Nothing is assumed of weights: each thing is in their files, is set, or is refused.

`unstated.tar.xz` has a directory of format 6 for each of `unstated.experiment`, stopped at step 3,
and in `finished.json` what each gave when it went on. It is never regenerated.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.config import Config, Model
from jaxcl.errors import InputError
from jaxcl.main import main
from tests.models import peers, unstated
from tests.models.test_transformers import features
from tests.support import TINY_FLAGS, load, prepare, run

pytestmark = pytest.mark.filterwarnings("ignore:.*(no test set|repeat a training)")


def edit(path, change):
    config = json.loads(Path(path).read_text())
    change(config)
    Path(path).write_text(json.dumps(config))


@pytest.mark.slow
@pytest.mark.parametrize("name", peers.TIMM_PLAIN)
def test_a_vit_that_timm_saved_gives_timms_features(name):
    ours = features(name="vit", weights=peers.write_as_timm_saved(name, "w"))
    expected = np.load(peers.SAVED_BY_TIMM)[name]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
    assert abs(expected[0] - expected[1]).max() > 0.05  # The image has reached the output.


@pytest.mark.parametrize("name", peers.TIMM_OTHER)
def test_one_that_computes_something_else_is_refused(name):
    with pytest.raises(InputError, match=name):
        features(name="vit", weights=peers.write_as_timm_saved(name, "w"))


def test_a_bare_file_needs_the_settings_that_its_refusal_names():
    Path(peers.write_as_timm_saved("own_heads", "w"), "config.json").unlink()
    settings = {"attention_heads": 12, "mean": (0.5,), "std": (0.5,), "crop": 0.9}
    named = "model.attention_heads, model.mean, model.std and model.crop"
    with pytest.raises(InputError, match=f"Set {named} to"):
        features(name="vit", weights="w")
    for missing in settings:
        with pytest.raises(InputError, match=f"Set model.{missing} to"):
            features(name="vit", weights="w", **settings | {missing: None})
    expected = np.load(peers.SAVED_BY_TIMM)["own_heads"]
    np.testing.assert_allclose(features(name="vit", weights="w", **settings), expected, atol=1e-4)
    with pytest.raises(InputError, match="does not divide the width of 24"):
        features(name="vit", weights="w", **settings | {"attention_heads": 5})


def test_an_architecture_gives_no_heads_to_a_network_of_another_width():
    peers.write_as_timm_saved("own_heads", "w")
    edit("w/config.json", lambda config: config.pop("model_args"))
    with pytest.raises(InputError, match=r"Set model\.attention_heads to"):
        features(name="vit", weights="w")


def test_heads_that_contradict_the_config_are_refused():
    peers.write_as_timm_saved("tiny", "w")
    with pytest.raises(InputError, match=r"w has 3\. Set it to None, or correct that file"):
        features(name="vit", weights="w", attention_heads=6)
    edit("w/config.json", lambda config: config["model_args"].update(num_heads=6))
    six = features(name="vit", weights="w", attention_heads=6)
    assert abs(six - np.load(peers.SAVED_BY_TIMM)["tiny"]).max() > 0.01


def test_a_crop_that_is_not_central_must_be_chosen():
    peers.write_as_timm_saved("tiny", "w")
    edit("w/config.json", lambda config: config["pretrained_cfg"].update(crop_mode="squash"))
    with pytest.raises(InputError, match=r"Set model\.crop to"):
        features(name="vit", weights="w")


def test_a_model_of_transformers_needs_its_files():
    settings = {"name": "vit", "weights": peers.write_miniature("vit", "w")}
    Path("w/preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"Set model\.mean, model\.std and model\.crop to"):
        features(**settings)
    Path("w/config.json").unlink()
    with pytest.raises(InputError, match="activation and epsilon only its config"):
        features(**settings, attention_heads=4, mean=(0.5,), std=(0.5,), crop=1)


def test_a_convnet_needs_its_normalisation_and_plain_arguments():
    def learner(**fields):
        model = Model(name="resnet18", weights="w", **fields)
        return jaxcl.Algorithm(peers.images(), 2, "ncm", Config(model=model))

    Path("w").mkdir()
    peers.write_random("timm_resnet18", "w/model.safetensors")
    with pytest.raises(InputError, match=r"Set model\.mean and model\.std to"):
        learner()
    assert learner(mean=(0.2,), std=(0.4,))._setup.blueprint.std == (102,)
    config = {"model_args": {"in_chans": 3, "num_classes": 5, "global_pool": "avg"}}
    config["pretrained_cfg"] = {"mean": [0.2] * 3, "std": [0.4] * 3}
    Path("w/config.json").write_text(json.dumps(config))
    assert learner()._setup.blueprint.std == (102,) * 3
    edit("w/config.json", lambda config: config["model_args"].update(output_stride=16))
    with pytest.raises(InputError, match="has output_stride=16"):
        learner()


@pytest.mark.slow
def test_the_users_weights_are_not_given_the_datas_normalisation():
    with pytest.raises(InputError, match=r"Set model\.mean and model\.std to"):
        run(unstated.experiment("users"))
    config = unstated.experiment("users", {"model.mean": 2, "model.std": 3})
    assert run(config, stop_after=1).trace().loss.shape == (1,)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_command_exits_2_and_writes_nothing(flags, capsys):
    vit = {"name": "vit", "weights": unstated.write_bare_vit("w.safetensors"), "width": None}
    fields = [f"--config.model.{field}={value}" for field, value in vit.items()]
    assert main(["run", *TINY_FLAGS, *fields, "--workdir=work", *flags]) == 2
    assert "Set model.attention_heads" in capsys.readouterr().err
    assert not Path("work").exists()


def test_each_number_of_heads_has_its_own_cached_features():
    def cached(heads):
        stated = {"model.mean": 0, "model.std": 0.03, "model.crop": 1}
        config = unstated.experiment("vit", stated | {"model.attention_heads": heads})
        return prepare(config).stream.dataset.test.x[:2]

    assert abs(cached(3) - cached(12)).max() > 0.01


@pytest.mark.filterwarnings("error:The checkpoint")
@pytest.mark.filterwarnings("ignore:.*(jaxcl or JAX has changed|source code of)")
@pytest.mark.parametrize("kind", ["vit", "users", "counts"])
@pytest.mark.slow
def test_runs_that_were_made_on_an_assumption_go_on_and_no_other_starts(kind):
    with tarfile.open(Path(__file__).with_name("unstated.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("finished.json").read_text())[kind]
    config = unstated.experiment(kind)
    assert len(jaxcl.load(kind).trace().loss) == 3
    np.testing.assert_allclose(run(config, kind).trace().loss, expected["loss"], 1e-3, 1e-4)
    x = load("digits").train.x if kind == "vit" else config.data.source.arrays["x"]
    logits = jaxcl.Learner.from_run(kind, config=config).logits(x[:3])
    np.testing.assert_allclose(logits, expected["logits"], 1e-3, 1e-3)
    with pytest.raises(InputError, match="Set model"):
        run(config, kind, redo=["er"])
    with pytest.raises(InputError, match="Set model"):
        run(unstated.experiment(kind, {"methods": "er,finetune"}), kind)


@pytest.mark.filterwarnings("ignore:.*(jaxcl or JAX has changed|source code of|go on so)")
@pytest.mark.slow
def test_runs_on_counts_go_on_with_the_setting_that_new_ones_need():
    with tarfile.open(Path(__file__).with_name("unstated.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("finished.json").read_text())["counts"]
    with pytest.raises(InputError, match='input_dtype is null there and "int32" here'):
        run(unstated.experiment("counts", {"model.input_dtype": "int32"}), "counts")
    config = unstated.experiment("counts", {"model.input_dtype": "float"})
    np.testing.assert_allclose(run(config, "counts").trace().loss, expected["loss"], 1e-3, 1e-4)
