"""Each strategy is recorded as Avalanche scores it and trains as ever, or is refused at once.

These are skipped without avalanche-lib.
"""

import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import jaxcl

torch = pytest.importorskip("torch")
avalanche = pytest.importorskip("avalanche")

from tests.monitor import strategies  # noqa: E402
from tests.monitor.strategies import benchmark, build, make  # noqa: E402

NO_CLASSIFIERS = "AETraining", "VAETraining", "ObjectDetectionTemplate"
CLASSIFIERS = [name for name in strategies.ALL if name not in NO_CLASSIFIERS]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strategies.without_downloads(monkeypatch)
    strategies.mend_bic(monkeypatch)


def plugin(data, folder="work", **options):
    return jaxcl.AvalanchePlugin(folder, data.test_stream, test=data.test_stream, **options)


def own_accuracies(strategy, experiences):
    found = strategy.eval(experiences)
    keys = [key for key in sorted(found) if key.startswith("Top1_Acc_Exp/eval_phase/test_stream")]
    return [found[key] for key in keys[: len(experiences)]]


def state(strategy):
    model = strategy.model
    tensors = {**vars(strategy), **model.state_dict()}.items()
    return (
        {name: x.detach().numpy().tobytes() for name, x in tensors if torch.is_tensor(x)},
        [layer.training for layer in model.modules()],
        [weights.requires_grad for weights in model.parameters()],
        sorted(vars(strategy)),
        vars(strategy.clock),
        dict(strategy.evaluator.get_all_metrics()),
        (random.random(), np.random.rand(), torch.rand(()).item()),
    )


def test_the_strategies_were_found():
    assert {*strategies.ARGUMENTS, "OnlineNaive", "JointTraining"} - {"LaMAML"} < {*strategies.ALL}


@pytest.mark.parametrize("name", [name for name in CLASSIFIERS if name != "JointTraining"])
def test_a_tasks_end_has_avalanches_own_accuracies(name):
    data = benchmark(name)
    strategy = make(name, [plugin(data)])
    expected = np.full((2, 2), np.nan)
    for task, experience in enumerate(data.train_stream):
        strategy.train(experience)
        expected[task, : task + 1] = own_accuracies(strategy, data.test_stream[: task + 1])
    results = jaxcl.load("work")
    trace = results.trace()
    assert results.rows[0]["status"] == "done"
    np.testing.assert_allclose(trace.test_accuracy, expected, atol=1e-12)
    np.testing.assert_allclose(
        trace.accuracy[np.isin(trace.step, trace.task_end)], expected, atol=1e-12
    )


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_training_is_the_same_bit_for_bit(name):
    def outcome(monitored):
        data = benchmark(name)
        strategy = make(name, [plugin(data)] if monitored else [])
        strategy.train(data.train_stream)
        return state(strategy)

    assert outcome(True) == outcome(False)
    assert jaxcl.load("work").rows[0]["status"] == "done"


@pytest.mark.parametrize("name", NO_CLASSIFIERS)
@pytest.mark.parametrize("every", [0, 1])
def test_what_is_no_classifier_is_refused_before_it_trains(name, every):
    data = benchmark(name)
    probe = data.test_stream
    if name == "ObjectDetectionTemplate":
        probe = avalanche.benchmarks.utils.AvalancheDataset([[(torch.ones(6), {"labels": 1})]])
    strategy = make(name, [jaxcl.AvalanchePlugin("work", probe, every=every)])
    with pytest.raises(jaxcl.InputError, match="be monitored"):
        strategy.train(data.train_stream)
    assert strategy.clock.train_iterations == 0 and not Path("work").exists()


@pytest.mark.parametrize("name", ["ICaRL", "SCR", "StreamingLDA", "BiC", "averaged"])
def test_each_step_has_the_accuracies_of_avalanches_periodic_evaluation(name):
    data = benchmark(name)
    strategy = make(name, [plugin(data)])
    strategy.train(data.train_stream[0])
    periodic = avalanche.training.templates.base_sgd.PeriodicEval(1, "iteration", do_initial=False)
    strategy.plugins[-2] = periodic
    strategy.train(data.train_stream[1], eval_streams=[data.test_stream])
    found = strategy.evaluator.get_all_metrics()
    expected = np.transpose([found[key][1] for key in sorted(found) if "Acc_Exp" in key])
    trace = jaxcl.load("work").trace()
    within = trace.accuracy[trace.task_end[0] : -1]
    assert len(within) >= 3
    np.testing.assert_allclose(within, expected[: len(within)], atol=1e-12)


@pytest.mark.parametrize("name", ["shrinking", "GDumbPlugin", "FromScratchTraining", "SCR"])
def test_a_whole_stream_is_recorded_as_its_experiences_are_one_by_one(name):
    data = benchmark(name)
    strategy = make(name)
    strategy.plugins.append(plugin(data, "whole"))
    strategy.train(data.train_stream)
    strategy = make(name, [plugin(data)])
    for experience in data.train_stream:
        strategy.train(experience)
    np.testing.assert_equal(vars(jaxcl.load("whole").trace()), vars(jaxcl.load("work").trace()))


@pytest.mark.parametrize("name", ["OnlineNaive", "Replay", "ER_ACE", "MIR", "MER", "StreamingLDA"])
@pytest.mark.parametrize("boundaries", [False, True])
def test_an_online_stream_has_avalanches_own_accuracies(name, boundaries):
    data = benchmark(name)
    strategy = make(name, [plugin(data)])
    expected = np.full((2, 2), np.nan)
    for task, experience in enumerate(data.train_stream):
        pieces = avalanche.benchmarks.split_online_stream(
            [experience], 8, access_task_boundaries=boundaries
        )
        for piece in pieces:
            strategy.train(piece, eval_streams=[])
        expected[task, : task + 1] = own_accuracies(strategy, data.test_stream[: task + 1])
    np.testing.assert_allclose(jaxcl.load("work").trace().test_accuracy, expected, atol=1e-12)


@pytest.mark.parametrize("problem", ["classes", "many heads"])
def test_joint_training_is_one_task_of_all_its_experiences(problem):
    data = benchmark(problem)
    arguments = {} if problem == "classes" else strategies.ALL[problem][1]()
    strategy = build(avalanche.training.JointTraining, arguments, [plugin(data)])
    strategy.train(data.train_stream)
    (row,) = jaxcl.load("work").rows
    expected = np.mean(own_accuracies(strategy, data.test_stream))  # They are equally large.
    assert row["acc"] == pytest.approx(expected) == row["val_acc"]


def test_a_new_class_that_a_strategy_adds_to_its_experience_is_the_tasks():
    data = benchmark("classes")

    class Everything(avalanche.training.Naive):
        def train_dataset_adaptation(self, **_):
            self.adapted_dataset = data.train_stream[0].dataset + data.train_stream[1].dataset

    recorder = plugin(data)
    strategy = build(Everything, {}, [recorder])
    strategy.train(data.train_stream[0])
    recorder.close()
    expected = np.mean(own_accuracies(strategy, data.test_stream))
    assert jaxcl.load("work").rows[0]["acc"] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ICaRL", "SCR", "LearningToPrompt", "growing head"])
def test_one_plain_dataset_is_scored_as_its_stream_is(name):
    data = benchmark(name)
    rows = [row for experience in data.test_stream for row in experience.dataset]
    x, y, _ = torch.utils.data.default_collate(rows)
    dataset = torch.utils.data.TensorDataset(x, y)
    both = [plugin(data), jaxcl.AvalanchePlugin("plain", dataset, test=dataset)]
    make(name, both).train(data.train_stream)
    ours, streams = (jaxcl.load(folder).trace() for folder in ("plain", "work"))
    np.testing.assert_equal(ours.test_accuracy, streams.test_accuracy)


def test_a_model_with_many_heads_needs_a_stream_where_tasks_share_labels():
    data = benchmark("many heads")
    dataset = data.test_stream[0].dataset + data.test_stream[1].dataset
    with pytest.raises(jaxcl.InputError, match="as streams"):
        make("many heads", [jaxcl.AvalanchePlugin("work", dataset)]).train(data.train_stream)


def test_a_strategy_that_predicts_only_after_a_task_needs_every_0():
    class Late(avalanche.training.Naive):
        def forward(self):
            assert self.is_training or self.clock.train_exp_counter, "no head yet"
            return super().forward()

    data = benchmark("classes")
    strategy = build(Late, {}, [plugin(data)])
    with pytest.raises(jaxcl.InputError, match=r"no head yet.*every=0"):
        strategy.train(data.train_stream)
    assert strategy.clock.train_iterations == 0
    strategy = build(Late, {}, [plugin(data, every=0)])
    strategy.train(data.train_stream)
    expected = own_accuracies(strategy, data.test_stream)
    assert jaxcl.load("work").trace().test_accuracy[-1] == pytest.approx(expected)


def test_updates_at_which_a_strategy_cannot_predict_have_no_evaluation():
    data = benchmark("PackNet")
    with pytest.warns(UserWarning, match="Some updates have no evaluation.*POST_PRUNE"):
        make("PackNet", [plugin(data)]).train(data.train_stream)
    # In the last epoch, after pruning, it refuses to switch to an earlier task.
    assert jaxcl.load("work").trace().step.tolist() == [*range(1, 10), 12]


def test_a_plugins_writer_is_left_alone():
    tensorboard = pytest.importorskip("torch.utils.tensorboard")

    class Logging:
        def __init__(self):
            self.writer = tensorboard.SummaryWriter("logs")

        def before_eval(self, strategy, **_):
            self.writer.add_text("note", "probed")
            self.writer.flush()

    data = benchmark("classes")
    logging = Logging()
    make("Naive", [plugin(data), logging]).train(data.train_stream)
    logging.writer.close()
    (file,) = Path("logs").iterdir()
    assert file.read_bytes().count(b"probed") == 1 + 12 + 2 * 2  # At first, each update, each end.


def test_an_evaluation_that_cannot_be_undone_or_followed_is_refused():
    class Drawing(avalanche.training.Naive):
        def forward(self):
            return super().forward() + next(self.offsets)

    class Silent(avalanche.training.Naive):
        def eval_epoch(self, **_):
            pass

    data = benchmark("classes")
    for kind, cause in (Drawing, "the iterator 'offsets'"), (Silent, "each row once"):
        strategy = build(kind, {}, [plugin(data)])
        strategy.offsets = iter(range(9))
        with pytest.raises(jaxcl.InputError, match=cause):
            strategy.train(data.train_stream)
        assert next(strategy.offsets) == 0


@pytest.mark.parametrize("name", ["ICaRL", "PNNStrategy"])
def test_a_pickled_plugin_needs_no_benchmark_and_scores_alike(name):
    data = benchmark(name)
    pickled = pickle.loads(pickle.dumps(plugin(data, "pickled")))
    make(name, [plugin(data), pickled]).train(data.train_stream)
    np.testing.assert_equal(vars(jaxcl.load("pickled").trace()), vars(jaxcl.load("work").trace()))


def test_a_plugin_from_an_older_checkpoint_holds_datasets_and_scores_alike():
    data = benchmark("classes")
    older = plugin(data, "older")
    datasets = [experience.dataset for experience in data.test_stream]
    vars(older._held_out).update(_probe_sets=datasets, _test_sets=datasets, _probe=[])
    make("Naive", [plugin(data), older]).train(data.train_stream)
    np.testing.assert_equal(vars(jaxcl.load("older").trace()), vars(jaxcl.load("work").trace()))
