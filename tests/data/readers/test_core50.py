import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.data.readers.benchmarks import core50
from jaxcl.data.readers.benchmarks.core50_frames import object_of
from jaxcl.errors import InputError
from jaxcl.runner.job import Job
from tests.data.writers import core50_pixels, write_core50
from tests.models import peers
from tests.support import load, prepare, run

pytestmark = pytest.mark.filterwarnings("ignore:.*NICv2-391 has 391 tasks, 119,894")

ROOT = Path("data/core50")
RUN = ROOT / "NIC_v2_391" / "run0"
PLAIN = {"model.name": "mlp", "model.weights": None, "model.latent_layer": None}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core50")
    return folder, write_core50(folder, objects=11)


@pytest.fixture
def lists(written):
    folder, lists = written
    shutil.copytree(folder, ROOT)
    return lists


def zipped(name, content):
    shutil.make_archive(ROOT / name, "zip", ROOT, content)
    shutil.rmtree(ROOT / content)


def pickled(lists):
    paths = list(np.random.default_rng(0).permutation([p for own in lists[0] for p in own]))
    rows = [[[paths.index(path) for path in own] for own in run] for run in lists]
    labels = [[[int(path[-10:-8]) - 1 for path in own] for own in run] for run in lists]
    contents = list(map(str, paths)), {"nicv2_391": rows}, {"nicv2_391": labels}
    for name, content in zip(("paths", "LUP", "labels"), contents, strict=True):
        (ROOT / f"{name}.pkl").write_bytes(pickle.dumps(content, 2))
    np.savez_compressed(ROOT / "core50_imgs.npz", x=[core50_pixels(path) for path in paths])
    for folder in "NIC_v2_391", "core50_128x128":
        shutil.rmtree(ROOT / folder)


def stream(changes=None, name="core50"):
    return prepare(jaxcl.load_config(name, PLAIN | (changes or {}))).stream


def pixels(arrays):
    return sorted(array.tobytes() for array in arrays)


@pytest.mark.parametrize("number", [0, 1])
def test_each_task_has_the_frames_of_its_list_and_the_test_set_their_order(lists, number):
    own, (*tasks, test) = stream({"stream.run": number}), lists[number]
    data = own.dataset
    assert own.tasks == len(tasks) == 86 and data.class_names[4:6] == (
        "plug_adapter5",
        "mobile_phone1",
    )
    for task, paths in enumerate(tasks):
        assert pixels(data.train.x[own.rows(task)]) == pixels(map(core50_pixels, paths))
        assert set(data.train.y[own.rows(task)]) == {int(path[-10:-8]) - 1 for path in paths}
    np.testing.assert_array_equal(data.test.x[:], [core50_pixels(path) for path in test])
    assert data.test.y[:8].tolist() == [0, 0, 9, 9, 10, 10, 1, 1]


@pytest.mark.parametrize("form", ["zips", "pickles", "windows", "a path"])
def test_every_form_gives_the_same_data(lists, form):
    expected = load("core50").fingerprint
    if form == "zips":
        zipped("core50_128x128", "core50_128x128")
        zipped("batches_filelists_NICv2", "NIC_v2_391")
    if form == "pickles":
        pickled(lists)
    for path in RUN.iterdir() if form == "windows" else ():
        text = path.read_text().replace("/", "\\").replace(" ", "\t").replace("\n", " \r\n\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    source = ROOT.rename("elsewhere") / "core50_128x128" if form == "a path" else "core50"
    assert load(source).fingerprint == expected


def rewrite(path, change):
    path.write_text(change(path.read_text()))


FRAME = "s2/o3/C_02_03_299.png"
FAULTS = {
    "a frame is missing": (
        lambda: (ROOT / "core50_128x128" / FRAME).unlink(),
        f"lacks 1 of the 242 listed frames, such as {FRAME} of .*run0/train_batch_.*Unpack it",
    ),
    "a frame is damaged": (
        lambda: (ROOT / "core50_128x128" / FRAME).write_bytes(b"\x89PNG"),
        f"{FRAME} is damaged.*fresh copy",
    ),
    "a frame is in no list": (
        lambda: shutil.copy(
            *(ROOT / "core50_128x128" / FRAME.replace("299", n) for n in ("299", "007"))
        ),
        "run0 leaves out 1 frames .* such as s2/o3/C_02_03_007.png",
    ),
    "a list is missing": (
        lambda: (RUN / "train_batch_07_filelist.txt").unlink(),
        "run0 lacks train_batch_07_filelist.txt",
    ),
    "the last list is missing": (
        lambda: (RUN / "train_batch_85_filelist.txt").unlink(),
        "run1/train_batch_.* which .*run0 lacks",
    ),
    "a list is cut in a line": (
        lambda: rewrite(RUN / "test_filelist.txt", lambda text: text[:30]),
        "test_filelist.txt is damaged: line 2 is 's3/o1/'",
    ),
    "a label is wrong": (
        lambda: rewrite(RUN / "test_filelist.txt", lambda text: text.replace("png 9", "png 1")),
        "test_filelist.txt is damaged: line 3 labels .* 1, and that object is class 9",
    ),
    "a training frame is tested on": (
        lambda: rewrite(RUN / "test_filelist.txt", lambda text: f"{text}{FRAME} 2"),
        f"{FRAME} is listed more than once, in .*train_batch.* and .*test_filelist.txt",
    ),
    "no lists": (lambda: shutil.rmtree(RUN.parent), "only CORe50's frames.*NICv2.zip"),
    "no frames": (lambda: shutil.rmtree(ROOT / "core50_128x128"), "only CORe50's file lists"),
    "nothing": (lambda: shutil.rmtree(ROOT), r"(?s)core50 is missing.*core50_128x128.zip"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_even_after_the_data_was_cached(lists, fault):
    load("core50")
    damage, message = FAULTS[fault]
    damage()
    with pytest.raises(InputError, match=message):
        load("core50")


def test_pickles_that_do_not_fit_are_named(lists):
    pickled(lists)
    paths = pickle.loads((ROOT / "paths.pkl").read_bytes())
    for content, message in [
        (sorted(paths), "labels.pkl has other classes than the names in .*paths.pkl"),
        (paths[:-1], "LUP.pkl is damaged: batch .* does not fit .*paths.pkl"),
        ([*paths, "s1/o1/C_01_01_000.png"], "core50_imgs.npz has 242 frames, and .* names 243"),
        (print, "paths.pkl is damaged: it asks to run builtins.print"),
    ]:
        (ROOT / "paths.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=message):
            load("core50")


def test_the_probe_is_every_20th_test_frame_and_cannot_be_selected_on():
    test = write_core50(ROOT, objects=2, frames=140, runs=1)[0][-1]
    own = stream()
    assert pixels(own.dataset.test.x[own.probe]) == pixels(map(core50_pixels, test[::20]))
    assert own.task_size.sum() == 2 * 8 * 140
    with pytest.raises(InputError, match="would choose on the test set"):
        Job(jaxcl.load_config("core50", PLAIN), select="val_acc")
    with pytest.raises(InputError, match=r"stream\.run is 1, .* only for run 0"):
        stream({"stream.run": 1})


def test_for_tuning_the_last_session_is_the_probe_and_is_not_trained_on(lists):
    own = stream(name="core50:tuning")
    x, last = own.dataset.train.x, [task for task in lists[0] if task[0].startswith("s11/")]
    assert pixels(x[own.probe]) == pixels(core50_pixels(path) for task in last for path in task)
    for task, paths in enumerate(task for task in lists[0][:-1] if task not in last):
        assert pixels(x[own.rows(task)]) == pixels(map(core50_pixels, paths))
    assert own.tasks == task + 1 == 86 - 11


def test_the_experiment_is_the_papers_table(lists):
    sweep = Job(jaxcl.load_config("core50", PLAIN)).sweep
    configs = [sweep.experiment(run).config for run in sweep.runs]
    assert len(configs) == 45 and len({c.methods for c in configs}) == 3
    pairs = {(c.memory.size, c.stream.batch_size) for c in configs}
    assert pairs == {(500, 32), (1000, 64), (1500, 128)}


@pytest.mark.filterwarnings("ignore:.*stores nothing after task 40")
@pytest.mark.slow
def test_all_391_tasks_need_no_compilation_that_the_first_two_did_not(compilations):
    write_core50(ROOT, runs=1)
    peers.write_random("pytorchcv_mobilenet", "w.safetensors")
    changes = {"model.weights": "w.safetensors", "model.latent_layer": 26, "memory.size": 40}
    changes |= {"stream.batch_size": 32, "evaluation.every": 0, "evaluation.probe_per_class": 1}
    config = jaxcl.load_config("core50", changes | {"seeds": "0", "methods": "ar1_undersample"})
    run(config, "start", stop_after=7)
    assert compilations
    compilations.clear()
    trace = run(config).trace()
    assert not compilations
    assert trace.accuracy.shape == (391, 391) and np.isfinite(trace.accuracy[-1]).all()
    assert np.isnan(trace.test_accuracy[:-1]).all() and np.isfinite(trace.test_accuracy[-1]).all()


@pytest.mark.slow
def test_the_real_lists(real_data):
    runs = core50.locate_lists(real_data / "core50").read()
    assert core50.task_table(runs).shape == (119_894, 10)
    for own in runs.values():
        train = np.concatenate([task.frames for task in own.tasks])
        assert (len(own.tasks), len(set(train)), len(set(own.test.frames))) == (
            391,
            119_894,
            44_972,
        )
        assert not set(train) & set(own.test.frames)
    np.testing.assert_array_equal(
        core50.in_official_order(np.sort(own.test.frames)), own.test.frames
    )
    classes = [set(object_of(task.frames) - 1) for task in runs[0].tasks]
    assert classes[0] == set(range(0, 50, 5))
    new = [(i, *own) for i, own in enumerate(classes[:40]) if i and own - set().union(*classes[:i])]
    assert new == [(17, 8), (28, 21), (39, 24)]
