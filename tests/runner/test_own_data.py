"""Whole commands on data of one's own."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxcl
from jaxcl import InputError
from jaxcl.main import main
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.workdir import Workdir
from tests.data.writers import noise, write_images, write_mnist
from tests.support import TINY_FLAGS, assert_same, load, prepare, run, tiny, traces

pytestmark = pytest.mark.filterwarnings("ignore:.*has no test set")


def blobs(classes, per_class, features):
    """Vectors far from the origin, which a network can tell apart."""
    random, y = np.random.default_rng(0), np.repeat(np.arange(classes), per_class)
    x = random.normal(size=(classes, features))[y] + random.normal(0, 0.1, (len(y), features))
    return {"x_train": 1000 + 50 * x, "y_train": y}


def digits_as(path):
    digits = load("digits")
    np.savez(
        path,
        x_train=digits.train.x,
        y_train=digits.train.y,
        x_test=digits.test.x,
        y_test=digits.test.y,
    )


def test_the_digits_as_an_npz_are_the_same_runs_wherever_the_file_moves():
    digits_as("my digits.npz")
    config = tiny({"data.source": "my digits.npz", "data.sample": "first"})
    workdir = run(config, None, stop_after=4).workdir
    assert workdir.name.startswith("my_digits-")
    moved = Path(shutil.move("my digits.npz", "cache"))
    resumed = run(tiny({"data.source": moved, "data.sample": "first"}), None)
    assert resumed.workdir == workdir
    assert_same(traces(resumed), traces(run(tiny())))


@pytest.mark.slow
def test_split_mnist_on_an_npz_of_features_with_no_other_change(capsys):
    arrays = blobs(10, 30, 12)
    np.savez(
        "mine.npz",
        x_train=arrays["x_train"],
        y_train=np.char.add("kind ", arrays["y_train"].astype(str)),
    )
    with pytest.warns(UserWarning, match="no test set"):
        assert (
            main(["run", "--config", "split_mnist", "--config.data.source=mine.npz", "--no-report"])
            == 0
        )
    (workdir,) = Path("runs").iterdir()
    assert min(row["acc"] for row in jaxcl.load(workdir).rows if row["method"] == "er") > 0.9
    assert "split off" in json.loads((workdir / "provenance.json").read_text())["data"]["notes"][0]
    assert "240 training and 60 test rows" in capsys.readouterr().err


def test_cifar10_small_takes_an_image_folder_with_no_other_change():
    write_images(Path("pets"), noise(36, 12, 12, 3), np.repeat(["cat", "dog", "newt"], 12))
    with pytest.warns(UserWarning, match="3 tasks"):
        experiment = prepare(jaxcl.load_config("cifar10:small", {"data.source": "pets"}))
    assert (experiment.network.shape, experiment.network.classes) == ((12, 12, 3), 3)
    assert experiment.network.spatial and experiment.stream.task_end.tolist() == [5, 10, 15]


def test_a_batch_of_one():
    results = run(tiny({"stream.batch_size": 1, "optimizer.learning_rate": 0.003, "seeds": "0"}))
    assert len(results.trace().loss) == 240 and results.rows[0]["acc"] > 0.5


@pytest.mark.slow
def test_a_thousand_classes():
    settings = {"data.source": blobs(1000, 6, 32), "stream.tasks": 10, "stream.epochs": 8}
    settings |= {"memory.size": 4000, "stream.batch_size": 200, "optimizer.learning_rate": 0.3}
    results = run(jaxcl.load_config("digits", settings | {"methods": "er", "seeds": "0"}))
    assert results.trace().class_accuracy.shape == (160, 1000)
    assert results.rows[0]["acc"] > 0.5 and results.config["data"]["source"] == "arrays"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "resnet32"}, "needs images, .* 4 features a row. Set model.name=mlp"),
        ({"augmentation.flip": True}, "augmentation needs images"),
        ({"data.image_size": 8}, "resizes grey or RGB images"),
        ({"evaluation.task_incremental": True, "stream.visits": 2}, "classes return"),
    ],
)
def test_what_does_not_suit_the_data(changes, message):
    with pytest.raises(InputError, match=message):
        Sweep(tiny({"data.source": blobs(6, 10, 4)} | changes))


def opened(changes):
    Workdir("work").open(Sweep(tiny(changes)).description)


def test_a_sweep_over_data_fields_does_not_let_other_data_in():
    def swept(arrays, *values):
        return {"data.source": arrays, "sweep": {"data.train_per_class": values}}

    ours, other = blobs(6, 30, 4), blobs(6, 30, 5)
    opened(swept(ours, 10))
    with pytest.raises(InputError, match="nothing shows that it is the same data"):
        opened(swept(other, 15))
    with pytest.raises(InputError, match="data_fingerprint with"):
        opened(swept(other, 10, 15))
    opened(swept(ours, 10, 15))


def test_renamed_classes_are_other_data():
    arrays = blobs(6, 30, 4)
    opened({"data.source": arrays})
    with pytest.raises(InputError, match="class and domain names"):
        opened({"data.source": arrays | {"y_train": arrays["y_train"] + 1}})


def test_lists_can_be_swept_but_not_a_number_of_tasks_that_is_overruled():
    orders = {"stream.class_order": [range(6), [5, 3, 1, 0, 2, 4]]}
    results = run(tiny({"sweep": orders}))
    trace = results.trace(seed=0, where={"stream.class_order": "5,3,1,0,2,4"})
    assert np.flatnonzero(~np.isnan(trace.class_accuracy[0])).tolist() == [3, 5]
    with pytest.raises(InputError, match="tasks=3: the stream has 2 tasks"):
        Sweep(tiny({"stream.classes_per_task": 3, "sweep": {"stream.tasks": [2, 3]}}))


@pytest.mark.slow
def test_a_swept_path_stays_text_in_the_csv():
    digits_as("=1+1.npz")
    assert main(["run", *TINY_FLAGS, "--sweep", "data.source=digits,=1+1.npz", "--workdir=w"]) == 0
    rows = csv.DictReader(Path("w/results.csv").read_text().splitlines())
    assert {row["data.source"] for row in rows} == {"digits", "'=1+1.npz"}


def test_inspect_counts_and_draws(capsys):
    x = noise(30, 8, 8, 3) // 8
    x[:10, ..., 0] += 220
    x[10:, ..., 2] += 220
    write_images(Path("photos"), x, np.repeat(["red", "青\x1b"], [10, 20]))
    assert main(["data", "inspect", "photos", "--sheet", "sheet.png"]) == 0
    out = capsys.readouterr().out
    assert "'), 24 training and 6 test images of 8 × 8 × 3 uint8" in out
    lines = [line.split() for line in out.splitlines()]
    assert ["red", "0", "8", "2"] in lines and ["'\\u9752\\x1b'", "1", "16", "4"] in lines
    sheet = np.asarray(Image.open("sheet.png"))
    assert (sheet[30, 170].argmax(), sheet[100, 170].argmax()) == (0, 2)


def test_list_says_what_is_here(capsys):
    write_mnist(Path("torch/MNIST/raw"))
    assert main(["data", "list", "--data-dir", "torch"]) == 0
    status = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[:6])
    assert status["mnist"] == str(Path("torch/MNIST/raw").absolute())
    assert status["cifar10"] == "missing: a download of 170 MB"


@pytest.mark.parametrize("arguments", ["inspect gone.npz", "inspect digits --sheet no/such.png"])
def test_bad_data_commands_exit_2(arguments, capsys):
    assert main(["data", *arguments.split()]) == 2
    assert arguments.split()[-1] in capsys.readouterr().err
