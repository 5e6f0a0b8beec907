"""A monitored directory under jaxcl's commands, alone and beside jaxcl's own runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.errors import InputError
from jaxcl.main import main
from tests.monitor.support import PROBE, TASKS, logits, loop, record
from tests.support import TINY_FLAGS, files

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def own():
    """Finished runs of er_ed on six digits, in three tasks."""
    return shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "mlp", "own")


def text(*folders):
    return " ".join(str(jaxcl.Report(*folders)).split())


@pytest.mark.slow
def test_the_report_beside_jaxcls_runs_says_what_it_cannot_know(own, capsys):
    record()
    with jaxcl.Monitor("work", PROBE, "sparse", every=4) as monitor:
        for task in TASKS:
            monitor.start_task(task)
            for step in range(8):
                monitor.record(logits(PROBE, step) if monitor.due else None)
    assert main(["report", "work", own, "--classes", "1,2"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "cannot know whether the runs had the same data" in printed
    assert "No ACC without test predictions at the end: sparse." in printed
    assert "evaluated at only some steps of sparse" in printed
    assert not any(word in printed for word in ("nan", "held-out", "memory", "differ"))
    page = Path("report/report.html").read_text("utf-8")
    assert "Only their own training loop" in page and "er_ed" in page


def test_one_name_in_two_directories_is_not_taken_for_one_method(own):
    record(method="er_ed")
    table = jaxcl.Report("work", own).table()
    assert table[table.method == "er_ed"].directory.nunique() == 2


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        (TASKS[:2], "number of tasks is 2 in the first and 3"),
        (TASKS[::-1], "task 0 has the classes 4, 5 in the first and 0, 1"),
    ],
)
def test_other_tasks_are_not_compared(own, tasks, cause):
    record(tasks=tasks)
    with pytest.raises(InputError, match=cause):
        jaxcl.Report("work", own)


def test_classes_may_be_shuffled_by_seed_or_be_numbers_for_jaxcls_names(own):
    file = Path(own, "provenance.json")
    file.write_text(file.read_text().replace('"0"', '"zero"'))
    record()
    assert "differ" not in text("work", own)
    record(seed=1, tasks=TASKS[::-1])
    assert "Runs of one seed differ in their tasks' classes or domains." in text("work", own)


def test_other_domains_are_refused_and_another_order_is_noted():
    def record_domains(folder, method, order):
        domains = np.resize(sorted(order), len(PROBE))
        with jaxcl.Monitor(folder, PROBE, method, probe_domains=domains) as monitor:
            for domain in order:
                monitor.start_task(domains=domain)
                monitor.record(PROBE)

    record_domains("work", "a", ["day", "night"])
    record_domains("other", "b", ["night", "day"])
    with pytest.raises(InputError, match="task 0 has the domains day in the first and night"):
        jaxcl.Report("work", "other")
    record_domains("work", "b", ["night", "day"])
    assert "differ in their tasks' classes or domains" in text("work")
    record_domains("third", "c", ["real", "sim"])
    with pytest.raises(InputError, match="only one has the domain 'day'"):
        jaxcl.Report("work", "third")


def test_tasks_of_other_sizes_are_noted_within_a_directory():
    record()
    record(seed=1, tasks=TASKS[::-1])
    assert "differ" not in text("work")
    record(seed=2, tasks=([0], [1, 2], [3, 4, 5]))
    assert "differ in their numbers of classes" in text("work")


def test_scores_of_other_numbers_of_tasks_are_not_paired_across_directories():
    for method, tasks in {"one": "b", "two": "ab"}.items():
        with jaxcl.Monitor(method, method=method, metric="loss", lower_is_better=True) as monitor:
            monitor.baseline({"a": 1, "b": 1})
            for domain in tasks:
                monitor.start_task(domains=domain)
                monitor.record(scores={"a": 2, "b": 2})
    assert jaxcl.Report("one", "two").table("differences").empty


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        (None, "seeds. ACC is on the test set; the others are on a probe"),
        ("val_acc,forgetting,class_acc", "seeds. forgetting and class ACC are on the test set;"),
        ("val_acc", "seeds. They are on a probe"),
    ],
)
def test_the_note_says_which_of_the_columns_are_on_the_test_set(columns, note):
    record()
    assert note in " ".join(str(jaxcl.Report("work", columns=columns)).split())


def test_classes_are_not_followed_where_their_columns_differ(own):
    with jaxcl.Monitor("work", np.append(PROBE, -1)) as monitor:
        for task in TASKS:
            monitor.start_task(task)
            monitor.record(np.append(PROBE, -1))
    with pytest.raises(InputError, match="same classes in the same order"):
        jaxcl.Report("work", own, classes=[1])


def test_uneven_and_unfinished_runs_are_reported(own):
    monitor = jaxcl.Monitor("work", PROBE, "early")
    assert "No run has reached its end" in text("work") and text("work", own)
    loop(monitor, until=17)
    monitor.close(finished=False)
    assert "Unfinished at step 17: early, seed 0." in text("work", own)
    record()
    record(seed=1, tasks=TASKS[:2])
    with jaxcl.Monitor("work", PROBE, seed=2) as monitor:
        loop(monitor, until=30)
        monitor.record(None)
        with pytest.warns(UserWarning, match="not evaluated"):
            monitor.close()
    report = jaxcl.Report("work")
    table = report.table("dips")
    assert dict(zip(table["stream.tasks"], table.seeds, strict=True)) == {3: 2, 2: 1}
    assert all(map(report.figure, ["accuracy", "worst_case", "switches", "heat_map"]))


def test_a_run_without_tasks_is_reported():
    with jaxcl.Monitor("work", ["cat", "dog"]) as monitor:
        for _ in range(3):
            monitor.record(["cat", "cat"])
    report = jaxcl.Report("work", classes=["dog"])
    assert report.table().aaa.tolist() == [0.5] and report.figure() and str(report)


def test_what_needs_a_config_or_weights_is_refused(own, capsys):
    record()
    before = files()
    assert main(["run", *TINY_FLAGS, "--workdir", "work"]) == 2
    assert "holds runs that jaxcl.Monitor recorded" in capsys.readouterr().err
    assert main(["export", "work", "--out", "model"]) == 2
    assert "no weights" in capsys.readouterr().err
    with pytest.raises(InputError, match="no weights"):
        jaxcl.Learner.from_run("work")
    with pytest.raises(InputError, match="holds jaxcl's own runs"):
        jaxcl.Monitor(own, PROBE)
    assert files() == before
