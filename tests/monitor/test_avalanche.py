"""PyTorch's tensors and the Avalanche plugin. These are skipped where either is missing.

In an environment without jaxcl's other dependencies, add --noconftest.
"""

import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from tests.monitor.support import assert_same, example

torch = pytest.importorskip("torch")
avalanche = pytest.importorskip("avalanche")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("error:.*incompatible callbacks")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Restless(nn.Module):
    """Draws from every generator and changes a buffer, in evaluation too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand(()) + self.calls / 100
        return x + noise / 10 if self.training else x


class LateChange:
    """Changes the model at a task's end, after the plugin's turn, as CWR* and iCaRL do."""

    def after_training_exp(self, strategy, **_):
        with torch.no_grad():
            strategy.model[-1].bias[0] += 1


def benchmark(tasks=([0, 1], [2, 3], [4, 5])):
    utils = avalanche.benchmarks.utils.classification_dataset
    generator = torch.Generator().manual_seed(0)

    def dataset(task, rows):
        y = torch.tensor(tasks[task]).repeat(rows)
        x = 2 * torch.eye(8)[y + task] + torch.randn(len(y), 8, generator=generator)
        return utils._make_taskaware_tensor_classification_dataset(
            x, y, targets=y.tolist(), task_labels=0
        )

    sizes = {"train": 16, "valid": 10, "test": 15}
    streams = {name: [dataset(i, rows) for i in range(len(tasks))] for name, rows in sizes.items()}
    made = avalanche.benchmarks.benchmark_from_datasets(**streams)
    made = avalanche.benchmarks.with_classes_timeline(made)
    return avalanche.benchmarks.with_task_labels(made)


def strategy(plugins, model=None, kind="Replay"):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    if model is None:
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), Restless(), nn.Linear(16, 9)
        model = nn.Sequential(*layers)
    metric = avalanche.evaluation.metrics.accuracy_metrics(experience=True)
    return getattr(avalanche.training, kind)(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=8,
        evaluator=avalanche.training.plugins.EvaluationPlugin(metric, loggers=[]),
        plugins=plugins,
    )


def plugin(data, folder="work", **options):
    return jaxcl.AvalanchePlugin(folder, data.valid_stream, test=data.test_stream, **options)


def train_and_test(learner, data):
    accuracy = np.full((3, 3), np.nan)
    for task, experience in enumerate(data.train_stream):
        learner.train(experience)
        found = learner.eval(data.test_stream[: task + 1])
        accuracy[task, : task + 1] = [found[key] for key in sorted(found) if "test_stream" in key]
    return accuracy


def test_the_run_is_the_same_bit_for_bit():
    class FrozenNorm:
        def before_training_exp(self, strategy, **_):
            strategy.model[1].train(strategy.clock.train_exp_counter < 2)

    def outcome(plugins):
        learner = strategy([FrozenNorm(), *plugins])
        learner.train(data.train_stream)
        weights = [each.numpy().tobytes() for each in learner.model.state_dict().values()]
        modes = [layer.training for layer in learner.model.modules()]
        return weights, modes, random.random(), np.random.rand(), torch.rand(()).item()

    data = benchmark()
    assert outcome([plugin(data)]) == outcome([])
    results = jaxcl.load("work")
    assert results.rows[0]["status"] == "done" and len(results.trace().test_accuracy) == 3


@pytest.mark.parametrize(
    "tasks", [[[0, 1], [2, 3], [4, 5]], [[0, 1]] * 3], ids=["classes", "domains"]
)
def test_the_accuracies_are_avalanches_own(tasks):
    data = benchmark(tasks)
    accuracy = train_and_test(strategy([plugin(data, every=3), LateChange()]), data)
    trace = jaxcl.load("work").trace()
    np.testing.assert_array_equal(trace.test_accuracy, accuracy)
    assert set(trace.task_end) <= set(trace.step)


@pytest.mark.parametrize("heads", [False, True])
def test_a_classic_benchmark_with_a_growing_head_or_one_for_each_task(heads):
    y = torch.arange(96) % 6
    dataset = torch.utils.data.TensorDataset(torch.eye(8)[y] + torch.randn(96, 8), y)
    dataset.targets = y.tolist()
    data = avalanche.benchmarks.nc_benchmark(
        dataset, dataset, 3, heads, seed=0, class_ids_from_zero_in_each_exp=heads
    )
    if heads:
        model = avalanche.models.MTSimpleMLP(input_size=8, hidden_size=16)
    else:
        model = avalanche.models.IncrementalClassifier(8)
    recorder = jaxcl.AvalanchePlugin("work", data.test_stream, test=data.test_stream)
    accuracy = train_and_test(strategy([recorder], model, "Naive"), data)
    results = jaxcl.load("work")
    trace = results.trace()
    np.testing.assert_array_equal(trace.test_accuracy, accuracy)
    np.testing.assert_array_equal(trace.accuracy[trace.task_end - 1], accuracy)
    assert results.rows


def test_an_online_streams_pieces_make_up_their_experience():
    data = benchmark()
    pieces = avalanche.benchmarks.split_online_stream(data.train_stream, 8)
    learner = strategy([plugin(data)], kind="Naive")
    for piece in pieces:
        learner.train(piece, eval_streams=[])
    results = jaxcl.load("work")
    assert results.trace().task_end.tolist() == [4, 8, 12] and results.rows


def test_a_plain_dataset_is_a_probe_and_an_early_end_is_closed():
    probe = torch.utils.data.TensorDataset(torch.eye(8)[:6], torch.arange(6))
    recorder = jaxcl.AvalanchePlugin("work", probe)
    strategy([recorder]).train(benchmark().train_stream[0])
    assert not jaxcl.load("work").rows
    recorder.close()
    assert jaxcl.load("work").rows
    with pytest.raises(jaxcl.InputError, match="stream of experiences or a dataset"):
        jaxcl.AvalanchePlugin("work", probe.tensors)


def test_a_checkpoint_takes_the_record_back_to_its_step():
    data = benchmark()
    learner = strategy([plugin(data)], kind="Naive")
    learner.train(data.train_stream[0])
    checkpoint = pickle.dumps((learner, random.getstate(), np.random.get_state()))
    generator = torch.get_rng_state()
    learner.train(data.train_stream[1:])
    expected = jaxcl.load("work").trace()
    fresh = strategy([plugin(data)], kind="Naive")
    with pytest.raises(jaxcl.InputError, match="recorded already"):
        fresh.train(data.train_stream[0])
    learner, python, numpy = pickle.loads(checkpoint)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(generator)
    learner.train(data.train_stream[1:])
    assert_same(jaxcl.load("work").trace(), expected)


class Saving:
    def after_training_exp(self, strategy, **_):
        if strategy.experience.current_experience == 0:
            Path("checkpoint").write_bytes(pickle.dumps((strategy, torch.get_rng_state())))

    def after_eval(self, strategy, **_):
        raise AssertionError("A plugin must not save a strategy that is being probed.")


def test_a_checkpoint_that_another_plugin_writes_still_gets_its_tasks_test():
    data = benchmark()
    strategy([plugin(data), Saving()], nn.Linear(8, 6), "Naive").train(data.train_stream)
    expected = jaxcl.load("work").trace()
    learner, generator = pickle.loads(Path("checkpoint").read_bytes())
    torch.set_rng_state(generator)
    learner.train(data.train_stream[1:])
    assert_same(jaxcl.load("work").trace(), expected)


def test_tensors_with_gradients_and_in_bfloat16_are_taken():
    logits = torch.eye(3, dtype=torch.bfloat16, requires_grad=True)
    with jaxcl.Monitor("work", torch.arange(3)) as monitor:
        monitor.start_task(list(torch.arange(3)))
        monitor.record(logits, logits.sum())
    trace = jaxcl.load("work").trace()
    assert (trace.accuracy.tolist(), trace.loss.tolist()) == ([[1]], [3])


def test_the_pytorch_example():
    exec(example("PyTorch"), {})
    trace = jaxcl.load("runs/torch").trace()
    assert trace.task_end.tolist() == [30, 60] and trace.accuracy[-1, 1] > 0.7
