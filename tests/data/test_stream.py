import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.data.dataset import Dataset, Split
from jaxcl.data.stream import Stream


def dataset(per_class):
    y = np.random.default_rng(0).permutation(np.repeat(range(len(per_class)), per_class))
    split = Split(np.zeros((len(y), 1, 1, 1), np.uint8), y)
    return Dataset(split, split, tuple(map(str, range(len(per_class)))))


def test_the_probe_takes_5_percent_or_20_rows_but_no_more_than_a_fifth():
    stream = Stream(dataset([5000, 400, 150, 50, 5]), 2, 1, 8, False)
    labels = stream.dataset.train.y[stream.probe(0)]
    assert labels.tolist() == [0] * 250 + [1] * 20 + [2] * 20 + [3] * 10 + [4]
    assert np.array_equal(stream.probe(0), stream.probe(0))
    assert set(stream.probe(0)) != set(stream.probe(1))
    assert stream.task_classes.tolist() == [[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]


@hypothesis.given(
    st.lists(st.integers(5, 40), min_size=3, max_size=7),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 50),
    st.booleans(),
)
def test_each_row_is_probed_or_trained_on_once_an_epoch(sizes, tasks, epochs, batch, online):
    stream = Stream(dataset(sizes), tasks, epochs, batch, online)
    probe, steps = stream.probe(3), 0
    visits = np.zeros(sum(sizes), int)
    for task in range(tasks):
        index, valid = stream.index(3, task, stream.rows(task, probe)), stream.valid(task)
        steps += len(index)
        assert steps == stream.task_end[task] and valid.any(1).all()
        assert stream.task_classes[task][stream.dataset.train.y[index]].all()
        assert not np.isin(index, probe).any()
        visits += np.bincount(index[valid], minlength=len(visits))
        last = stream.last_pass(task)
        if online:  # A mini-batch stays for its passes, and never returns.
            assert np.array_equal(index, np.repeat(index[last], epochs, axis=0))
            assert last.tolist() == ([False] * (epochs - 1) + [True]) * (len(index) // epochs)
        else:
            assert last.all()
    assert np.array_equal(visits, np.where(np.isin(range(len(visits)), probe), 0, epochs))


def test_epochs_and_seeds_have_their_own_order():
    stream, rows = Stream(dataset([50]), 1, 2, 40, False), np.arange(40)
    orders = {tuple(epoch) for seed in (0, 1) for epoch in stream.index(seed, 0, rows)}
    assert len(orders) == 4


@pytest.mark.parametrize(
    ("sizes", "message"), [([9, 9], "tasks is 3, but .* only 2 classes"), ([9, 4, 9], "'1' has 4")]
)
def test_impossible_streams(sizes, message):
    with pytest.raises(InputError, match=message):
        Stream(dataset(sizes), 3, 1, 8, False)
