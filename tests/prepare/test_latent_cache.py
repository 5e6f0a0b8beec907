"""A frozen lower part: run once, cached, and the same as running it each time."""

import concurrent.futures
import dataclasses
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxcl
from jaxcl.cli import dry_run
from jaxcl.data import cache
from jaxcl.data.inputs import Lazy
from jaxcl.errors import InputError
from jaxcl.prepare import latent_cache
from jaxcl.report.report import summary
from jaxcl.runner.job import Job
from tests.models import peers
from tests.support import assert_same, flip, prepare, run, start, tiny, traces

BACKBONE = {"model.name": "mobilenet_v1", "model.width": None, "model.weights": "w.safetensors"}
FROZEN = BACKBONE | {"model.latent_layer": 25}


@pytest.fixture
def tensors():
    return peers.write_random("pytorchcv_mobilenet", "w.safetensors")


@pytest.fixture
def encoded(monkeypatch):
    """The size of each block that the frozen layers are run on."""
    counts, real = [], latent_cache.encode
    monkeypatch.setattr(
        latent_cache, "encode", lambda n, w, x: counts.append(len(x)) or real(n, w, x)
    )
    return counts


@pytest.mark.slow
def test_latents_follow_the_dtype_and_each_dtype_has_its_own_cache(tensors):
    def latents(**compute):
        changes = {f"compute.{field}": value for field, value in compute.items()}
        return prepare(tiny(FROZEN | changes)).model.latents.dataset.train.x[np.arange(8)]

    exact, coarse = latents(), latents(dtype="bfloat16")
    assert 1e-4 < np.abs(coarse - exact).max() / np.abs(exact).max() < 0.2
    np.testing.assert_array_equal(latents(dtype="bfloat16", exact_encoder=True), exact)
    assert len(list(Path("cache/decoded").glob("latents-*/"))) == 2


@pytest.mark.slow
def test_each_image_is_encoded_once_for_all_runs_and_commands(tensors, encoded):
    config = tiny(FROZEN | {"sweep": {"optimizer.learning_rate": [0.001, 0.002]}})
    assert "latents of 1 × 1 × 1024" in dry_run.describe(Job(config)) and not encoded
    run(config, stop_after=8)
    assert encoded == [128] * 4  # 150 training and 215 test images.
    encoded.clear()
    expected = run(config, "undisturbed")
    assert not encoded
    assert {row["memory_bytes"] for row in expected.rows} == {20 * (4 * 1024 + 4)}
    assert "82.0 kB" in summary(expected)
    shutil.rmtree("cache/decoded")
    assert_same(traces(run(config)), traces(expected))

    save_file(tensors | {"features.init_block.bn.bias": np.ones(32, "f4")}, "w.safetensors")
    with pytest.raises(InputError, match=r"the hash of the weights w\.safetensors is"):
        run(config)


@pytest.mark.slow
def test_the_upper_part_on_latents_is_the_whole_network_on_images(tensors):
    cut, whole = prepare(tiny(FROZEN)), prepare(tiny(BACKBONE))
    upper = jax.tree.map(lambda a: a[0], start(cut).states().student)
    kernel = tensors["features.stage5.unit2.pw_conv.conv.weight"]
    np.testing.assert_array_equal(upper.params["layers"]["26"]["conv"]["kernel"].T, kernel)
    weights = whole.model.given.initial
    weights = weights.replace(params=weights.params | {"head": upper.params["head"]})
    ours = jax.jit(cut.network.predict)(upper, cut.stream.dataset.test.x[:5])
    grey = whole.stream.dataset.test.x[:5]
    coloured = dataclasses.replace(whole.network, shape=(8, 8, 3))
    np.testing.assert_allclose(
        ours, jax.jit(coloured.predict)(weights, grey.repeat(3, -1)), atol=1e-4
    )


@pytest.mark.slow
def test_whatever_changes_a_latent_changes_its_place_in_the_cache(tensors):
    save_file(tensors | {"features.init_block.bn.bias": np.ones(32, "f4")}, "other.safetensors")
    rotated = {"stream.scenario": "rotated"}
    changes = [
        *({}, {"model.latent_layer": 24}, {"model.weights": "other.safetensors"}),
        *({"data.image_size": 9}, {"data.classes": 5}, {"stream.scenario": "permuted"}),
        *({"model.mean": 0.1}, {"model.image_size": 16}, {"model.tuning": "head"}),
        *(rotated, rotated | {"stream.rotation": 5}, rotated | {"stream.tasks": 2}),
    ]
    keys = [
        str(prepare(tiny(FROZEN | own)).model.latents._key)
        for own in [*changes, {"stream.tasks": 2}]
    ]
    assert len(set(keys)) == len(changes) and keys[-1] == keys[0]


def test_the_cache_is_written_once_and_survives_damage_and_interruption():
    reads, expected = [], np.arange(12.0).reshape(6, 2)

    def cached(read=lambda rows: reads.append(rows) or expected[rows]):
        x = Lazy(read, np.arange(6), (2,), expected.dtype)
        return cache.store("latents", Path("cache/latents"), {"train": x}, 128)["train"]

    with pytest.raises(ZeroDivisionError):
        cached(lambda rows: 1 / 0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_same([f.result() for f in [pool.submit(cached) for _ in range(3)]], [expected] * 3)
    assert len(reads) == 1
    (file,) = Path("cache").rglob("*.npy")
    file.write_bytes(file.read_bytes()[:-1])
    assert_same(cached(), expected)
    shutil.rmtree("cache")
    Path("cache").touch()
    with pytest.warns(UserWarning, match="Cannot cache the latents"):
        assert_same(cached(), expected)


def test_only_unwritten_pieces_and_the_last_are_computed_after_an_interruption():
    reads, expected = [], np.arange(1200.0).reshape(600, 2)

    def cached(stop):
        def read(rows):
            if rows[0] == stop:
                raise KeyboardInterrupt
            return reads.append(int(rows[0])) or expected[rows]

        x = Lazy(read, np.arange(600), (2,), expected.dtype)
        return cache.store("latents", Path("cache/latents"), {"train": x}, 128)["train"]

    with pytest.raises(KeyboardInterrupt):
        cached(stop=384)
    flip(*Path("cache").rglob("*.npy"), place=128 + 300 * 16)
    assert_same(cached(stop=None), expected)
    assert reads == [0, 128, 256, 256, 384, 512]
    assert not list(Path("cache").rglob("unfinished"))


@pytest.mark.filterwarnings("ignore:.*(no test set|scaled alike)")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.latent_layer": 27}, "mobilenet_v1 has the layers 0 to 26"),
        ({"model.weights": None}, "needs model.weights"),
        ({"model.width": 8}, "Set model.width=None"),
        ({"model.name": "mlp"}, "are for mobilenet_v1, resnet18, resnet50, vit"),
        ({"augmentation.flip": True}, "each is encoded only once"),
        ({"model.latent_layer": None, "memory.dtype": "uint8"}, "The inputs are uint8"),
        ({"data.source": {"x": np.eye(90), "y": np.arange(90) % 6}}, "RGB images of bytes"),
        ({"stream.online": True, "methods": "ar1"}, "ar1 needs task boundaries"),
        ({"stream.online": True, "stream.first_task_epochs": 2}, "epochs needs task boundaries"),
        ({"stream.online": True, "optimizer.later_learning_rate": 1}, "rate needs task boundaries"),
        ({"evaluation.probe": "last_group"}, "needs data with groups"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_work_are_refused(tensors, changes, message):
    with pytest.raises(InputError, match=message):
        prepare(tiny(FROZEN | changes))


def test_crops_and_flips_are_switched_off_as_their_refusal_says(tensors):
    augmented = FROZEN | {"augmentation.crop_padding": 4, "augmentation.flip": True}
    with pytest.raises(InputError, match="encoded only once") as refusal:
        prepare(tiny(augmented))
    remedy = dict(re.findall(r"(augmentation\.\w+)=(\w+)", str(refusal.value)))
    assert prepare(tiny(augmented | remedy)).model.latents


@pytest.mark.slow
def test_ar1_learns_real_images_from_real_weights(real_data, real_weights):
    changes = {"data.classes": 4, "data.train_per_class": 60, "data.image_size": 64, "seeds": "0"}
    changes |= {"stream.tasks": 7, "stream.first_task_classes": 2, "memory.size": 40}
    config = jaxcl.load_config("cifar100_nic:small", changes | {"methods": "ar1"})
    assert run(config, data_dir=real_data).rows[0]["class_acc"] >= 0.65
