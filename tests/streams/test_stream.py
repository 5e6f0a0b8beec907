"""What each scenario feeds a run. An input is its own row number, so batches can be read."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from PIL import Image

import jaxcl
from jaxcl import InputError
from jaxcl.data.dataset import rank_in_class
from jaxcl.parallel.feeding import BatchIndices
from jaxcl.streams.cells import ProbeChoice
from tests.data.writers import noise
from tests.support import prepare

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*The stream has", "ignore:.*(repeat a training|Were both|same classes)"
)


def labels(per_class):
    return np.random.default_rng(0).permutation(np.repeat(range(len(per_class)), per_class))


def experiment(y, settings=None, name="digits", **arrays):
    x = np.arange(len(y), dtype=float)[:, None]
    source = {"x_train": x, "y_train": y, "x_test": -1 - x, "y_test": y} | arrays
    usual = {"stream.epochs": 1, "stream.batch_size": 7} if name == "digits" else {}
    changes = {f"stream.{key}": value for key, value in (settings or {}).items()}
    return prepare(jaxcl.load_config(name, {"data.source": source} | usual | changes))


def batches(experiment, seed=0):
    """For each task, the inputs of each step, as the cursor hands them to the program."""
    cursor, x = BatchIndices(experiment, seed), experiment.stream.dataset.train.x
    steps = np.split(np.arange(cursor.steps), cursor.stream.task_end[:-1])
    tables = [cursor.batches(own) for own in steps]
    return [[x[i[v]] for i, v in zip(t.index, t.valid, strict=True)] for t in tables]


def rows(experiment, seed=0):
    return [np.concatenate(task)[:, 0].astype(int) for task in batches(experiment, seed)]


def classes(y, settings, seed=0, **arrays):
    return [sorted(set(y[own])) for own in rows(experiment(y, settings, **arrays), seed)]


def test_the_probe_takes_5_percent_or_20_rows_but_no_more_than_a_fifth():
    y = labels([5000, 400, 150, 50, 5])
    stream = experiment(y).stream
    assert y[stream.probe].tolist() == [0] * 250 + [1] * 20 + [2] * 20 + [3] * 10 + [4]
    assert set(stream.probe) != set(stream.for_seed(1).probe)
    fewer = stream.build(stream.dataset, stream.settings, ProbeChoice(per_class=15))
    assert fewer.probe_size.tolist() == [15, 15, 15, 10, 1]


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(st.integers(5, 40), min_size=3, max_size=7),
    st.fixed_dictionaries(
        {
            "tasks": st.integers(2, 3),
            "epochs": st.integers(1, 3),
            "batch_size": st.integers(1, 50),
            "online": st.booleans(),
            "visits": st.integers(1, 3),
            "blur": st.sampled_from([0, 0.1, 0.5, 0.99]),
            "class_order": st.sampled_from(["natural", "shuffled"]),
        }
    ),
    st.integers(0, 9),
)
def test_each_row_is_probed_or_trained_on_once_an_epoch(sizes, settings, seed):
    hypothesis.assume(settings["blur"] == 0 or settings["visits"] == 1 or min(sizes) > 7)
    first = experiment(y := labels(sizes), settings).stream
    stream, epochs, steps, visits = (
        first.for_seed(seed),
        settings["epochs"],
        0,
        np.zeros(len(y), int),
    )
    for task in range(stream.tasks):
        index, valid = stream.batches(task).index, stream.batches(task).valid
        last = np.arange(steps, steps := steps + len(index)) % epochs == epochs - 1
        assert steps == stream.task_end[task] and valid.any(1).all()
        assert len(stream.rows(task)) <= stream.largest_task == first.largest_task
        assert not np.isin(index, stream.probe).any()
        visits += np.bincount(index[valid], minlength=len(visits))
        if settings["online"]:  # A mini-batch stays for its passes, and never returns.
            assert np.array_equal(index, np.repeat(index[last], epochs, axis=0))
        for table, size in (stream.probe, stream.probe_size), (stream.test(), stream.test_size):
            so_far = y[table[: stream.started[task] @ size]]
            assert np.array_equal(
                np.bincount(so_far, minlength=len(sizes)), stream.started[task] * size
            )
    assert np.array_equal(visits, np.where(np.isin(range(len(y)), stream.probe), 0, epochs))


def test_epochs_and_seeds_have_their_own_order():
    stream = experiment(labels([25, 25]), {"tasks": 1, "epochs": 2, "batch_size": 40}).stream
    ranks = [np.argsort(stream.for_seed(seed).batches(0).index) for seed in (0, 1)]
    assert len({tuple(epoch) for epoch in np.concatenate(ranks)}) == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tasks": 3}, [[0, 1, 2], [3, 4], [5, 6]]),
        ({"tasks": 4, "first_task_classes": 4}, [[0, 1, 2, 3], [4], [5], [6]]),
        ({"first_task_classes": 4, "classes_per_task": 2}, [[0, 1, 2, 3], [4, 5], [6]]),
        ({"first_task_classes": 4, "classes_per_task": "1,2"}, [[0, 1, 2, 3], [4], [5, 6]]),
        ({"classes_per_task": "3"}, [[0, 1, 2], [3, 4, 5], [6]]),
        ({"task_classes": "[[2, 0], [1]]"}, [[0, 2], [1]]),
        ({"classes_per_task": "1,4,2"}, [[0], [1, 2, 3, 4], [5, 6]]),
        ({"tasks": 3, "class_order": "6,0,3,2,5,1,4"}, [[0, 3, 6], [2, 5], [1, 4]]),
        ({"classes_per_task": [2, 1], "class_order": np.array([5, 0, 2])}, [[0, 5], [2]]),
        ({"task_classes": "3,1/0/1,6"}, [[1, 3], [0], [1, 6]]),
    ],
    ids=str,
)
def test_class_incremental(settings, expected):
    assert classes(labels([20, 9, 30, 12, 6, 25, 11]), settings) == expected


def test_classes_go_by_name_or_by_place_unless_their_names_are_numbers():
    y = labels([9] * 3)
    named, sparse = np.array(["ant", "bee", "cat"])[y], np.array([1, 2, 30])[y]
    assert classes(named, {"task_classes": [["cat", 0], ["bee"]]}) == [["ant", "cat"], ["bee"]]
    assert classes(sparse, {"task_classes": [[30], [1, 2]]}) == [[30], [1, 2]]
    with pytest.raises(InputError, match="Unknown class '0'"):
        classes(sparse, {"task_classes": [[0], [1, 2]]})
    with pytest.warns(UserWarning, match="has 2 of the data's 3 classes"):
        classes(y, {"task_classes": "0/2"})


def test_a_shuffled_order_is_each_seeds_own():
    y, settings = labels([9] * 8), {"class_order": "shuffled", "classes_per_task": (5, 2, 1)}
    orders = [classes(y, settings, seed) for seed in (0, 1, 0)]
    assert orders[0] == orders[2] != orders[1]
    for order in orders:
        assert list(map(len, order)) == [5, 2, 1] and sorted(np.concatenate(order)) == [*range(8)]


def test_blurry_tasks_give_a_share_of_their_rows_to_the_others():
    y = labels([120] * 6)  # 100 each, besides the probe.
    blurry = experiment(y, {"tasks": 3, "blur": 0.1})
    assert [np.bincount(y[own]).tolist() for own in rows(blurry)] == [
        [90, 90, 5, 5, 5, 5],
        [5, 5, 90, 90, 5, 5],
        [5, 5, 5, 5, 90, 90],
    ]
    assert blurry.stream.task_cells.sum(1).tolist() == [2, 2, 2]


def test_a_blur_of_less_than_a_row_a_class_still_moves_its_share():
    y = labels([10] * 20)
    tasks = rows(experiment(y, {"tasks": 2, "blur": 0.1}))
    assert [np.bincount(y[own] // 10).tolist() for own in tasks] == [[72, 8], [8, 72]]


def test_one_small_group_does_not_become_the_whole_probe():
    group = np.repeat(range(6), [200] * 5 + [2])
    stream = experiment(np.arange(1002) % 2, {"tasks": 2}, group_train=group).stream
    assert stream.probe_size.min() >= 100


def test_classes_return_with_new_instances():
    y = labels([50] * 10)
    tasks = rows(experiment(y, {"visits": 2, "first_task_classes": 4, "tasks": 17}))
    assert np.bincount(y[tasks[0]]).tolist() == [20] * 4
    assert all(len(own) == 20 and len(set(y[own])) == 1 for own in tasks[1:])
    later = [y[own[0]] for own in tasks[1:]]
    assert np.bincount(later).tolist() == [1] * 4 + [2] * 6
    assert [label for label in dict.fromkeys(later) if label > 3] == [*range(4, 10)]
    assert min(later[: later.index(9)]) < 4  # A return comes before the last new class.
    assert len(set(np.concatenate(tasks))) == 400


def test_a_probe_and_a_visit_take_whole_groups():
    y = labels([50] * 2)
    group = y * 5 + rank_in_class(y) % 5
    built = experiment(y, {"task_classes": "0,1/0,1"}, group_train=group)
    for seed in 0, 1:
        sides = [set(group[own]) for own in (*rows(built, seed), built.stream.for_seed(seed).probe)]
        assert list(map(len, sides)) == [4, 4, 2] and len(set.union(*sides)) == 10


@pytest.mark.parametrize(("order", "expected"), [("natural", [0, 2, 1]), ("day10,day1", [1, 0])])
def test_domains_from_the_data(order, expected):
    y, domain = labels([45] * 2), np.arange(90) % 3
    names = np.array(["day1", "day10", "day2"])[domain]
    settings = {"scenario": "domains", "domain_order": order}
    built = experiment(y, settings, domain_train=names, domain_test=names)
    assert [set(domain[own]) for own in rows(built)] == [{d} for d in expected]
    assert all(set(y[own]) == {0, 1} for own in rows(built))
    assert list(dict.fromkeys(domain[built.stream.test()])) == expected


def copies(settings, *shape):
    """Each task's images, and its probe's."""
    x = noise(20, *shape)
    built = experiment(labels([10] * 2), settings | {"tasks": 3}, x_train=x, x_test=x[::-1] ^ 1)
    probe = built.stream.dataset.train.x[built.stream.probe]
    return [np.concatenate(task) for task in batches(built)], np.split(probe, 3)


def as_set(images):
    return {np.asarray(image).tobytes() for image in images}


@pytest.mark.parametrize(("degrees", "shape"), [(90, (6, 6, 3)), (23, (28, 28)), (-41, (9, 14))])
def test_rotated_tasks_are_pillows_rotations_of_the_same_images(degrees, shape):
    for tasks in copies({"scenario": "rotated", "rotation": degrees}, *shape):
        upright = [Image.fromarray(image.reshape(shape)) for image in tasks[0]]
        for task in 1, 2:
            turned = np.array([np.ravel(image.rotate(task * degrees)) for image in upright])
            agreement = (turned[:, None] == tasks[task].reshape(len(turned), -1)).mean(2)
            # Pillow's coordinates are fixed-point, and so round a few near ties the other way.
            assert (agreement.max(0) > 0.99).all() and (agreement.max(1) > 0.99).all()


def test_permuted_tasks_move_the_pixels_of_all_images_alike():
    tasks, probes = copies({"scenario": "permuted"}, 5, 6, 3)
    pixels = [
        probe.reshape(4, 30, 3).transpose(1, 0, 2).reshape(30, -1).tolist() for probe in probes
    ]
    maps = [[pixels[0].index(place) for place in own] for own in pixels]
    assert len({tuple(own) for own in maps}) == 3
    for own, task in zip(maps, tasks, strict=True):
        assert sorted(own) == [*range(30)]
        assert as_set(task) == as_set(tasks[0].reshape(-1, 30, 3)[:, own])
    assert as_set(tasks[0]) | as_set(probes[0]) == as_set(noise(20, 5, 6, 3))


def test_permuted_features_take_their_normalisation_along():
    x = np.random.default_rng(0).normal(size=(200, 4)) * [1, 100, 0.01, 10] + [0, 5, -3, 1000]
    built = experiment(labels([100] * 2), {"scenario": "permuted"}, x_train=x, x_test=x + 1e-3)
    for task in batches(built):
        given = (np.concatenate(task) - built.network.mean) / built.network.std
        np.testing.assert_allclose([given.mean(0), given.std(0) - 1], 0, atol=0.2)


def test_a_task_is_not_scored_on_a_class_whose_only_row_went_to_the_probe():
    y, task = labels([30] * 2), np.zeros(60, int)
    task[y == 1] = 1
    probe = experiment(y, {"scenario": "task_ids"}, task_train=task).stream.probe
    task[probe[y[probe] == 1][0]] = 0
    stream = experiment(y, {"scenario": "task_ids"}, task_train=task).stream
    assert stream.task_cells.tolist() == [[1, 0], [0, 1]]


def test_tasks_from_the_data():
    y, task = labels([30] * 3), np.random.default_rng(1).choice([7, 100, 20], 90)
    task[y == 2] = 20
    built = experiment(y, {"scenario": "task_ids"}, task_train=task)
    assert [set(task[own]) for own in rows(built)] == [{7}, {20}, {100}]
    assert built.stream.task_cells.tolist() == [[1, 1, 0], [1, 1, 1], [1, 1, 0]]
    assert not np.array_equal(rows(built)[0], np.sort(rows(built)[0]))
    with pytest.warns(UserWarning, match="same accuracies.*scenario=domains"):
        experiment(y, {"scenario": "task_ids"}, task_train=task)
    with pytest.warns(UserWarning, match="task ids"):
        experiment(y, {"tasks": 3}, task_train=task)


@pytest.mark.parametrize(
    ("arrays", "cuts"), [({}, [30, 60]), ({"task_train": np.repeat([5, 1], [70, 20])}, [70])]
)
def test_the_order_of_arrival_is_kept(arrays, cuts):
    built = experiment(labels([30] * 3), {"scenario": "arrival", "tasks": 3}, **arrays)
    expected = [np.setdiff1d(own, built.stream.probe).tolist() for own in np.split(range(90), cuts)]
    for seed in 0, 1:
        assert [own.tolist() for own in rows(built, seed)] == expected


def test_the_single_pass_variant_is_ten_new_rows_and_ten_replayed_once():
    built = experiment(labels([25] * 10), name="split_mnist:single_pass")
    assert {len(batch) for task in batches(built) for batch in task} == {10}
    assert len(np.concatenate(rows(built))) == len(set(np.concatenate(rows(built)))) == 200
    assert built.spec.replay_rows == 10 and built.spec.online
    assert "er_mt_ed" in jaxcl.load_config("split_mnist:single_pass").methods


def test_five_tasks_shrink_to_a_users_three_classes_and_say_so():
    with pytest.warns(UserWarning, match="3 classes, so the stream has 3 tasks, not 5"):
        assert classes(labels([9] * 3), {}) == [[0], [1], [2]]


Y, HALVES = labels([10] * 3), np.arange(30) // 15


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        ({"tasks": 4}, {}, "tasks is 4, but .* only 3 classes"),
        ({}, {"y_train": labels([13, 4, 13])}, "'1' has 4"),
        ({"first_task_classes": 4, "classes_per_task": 1}, {}, "is 4, and the data has only 3"),
        ({"first_task_classes": 2, "classes_per_task": "2,1"}, {}, "3 after a first task of 2"),
        ({"classes_per_task": "1,1"}, {}, "adds up to 2"),
        ({"first_task_classes": 2, "tasks": 3}, {}, "first task of 2"),
        ({"class_order": "0,1,0"}, {}, "'0' is more than once"),
        ({"task_classes": "0/1", "visits": 2}, {}, "nothing for stream.visits"),
        ({"visits": 9}, {}, "8 rows to train on, too few for 9 visits"),
        ({"rotation": 30}, {}, "is for stream.scenario=rotated"),
        ({"tasks": 3, "blur": 0.01}, {}, "moves none of the 24 rows"),
        ({"tasks": 1, "blur": 0.1}, {}, "only one task"),
        ({"scenario": "domains"}, {"domain_train": HALVES}, "each training and test row"),
        (
            {"scenario": "domains"},
            {"domain_train": HALVES, "domain_test": 0 * Y},
            "'1' has no test",
        ),
        ({"scenario": "rotated"}, {}, "needs images"),
        ({"scenario": "task_ids"}, {}, "needs a task for each"),
        ({"scenario": "task_ids"}, {"task_train": np.arange(30)}, "no rows left"),
        ({"scenario": "arrival"}, {"task_train": Y}, "must lie together"),
        ({}, {"group_train": Y}, "no group that can be held out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_streams(settings, arrays, message):
    with pytest.raises(InputError, match=message):
        experiment(Y, settings, **arrays)


def test_few_shot_classes_train_on_all_their_rows_with_the_probe_that_the_message_names():
    y, y_test = labels([30, 30, 3, 1]), labels([5] * 4)
    arrays = {"x": np.arange(64.0), "y": y, "x_test": np.arange(20) * 3 + 0.5, "y_test": y_test}
    changes = {"data.source": arrays, "stream.first_task_classes": 2, "stream.classes_per_task": 1}
    with pytest.raises(InputError, match=r"'2' has 3 training examples.*evaluation\.probe=test"):
        prepare(jaxcl.load_config("digits", changes))
    stream = prepare(jaxcl.load_config("digits", changes | {"evaluation.probe": "test"})).stream
    assert stream.task_size.tolist() == [60, 3, 1] and stream.probe_size.all()


def test_a_probe_from_a_test_set_in_any_order_has_enough_of_each_class():
    stream = prepare(
        jaxcl.load_config("digits", {"evaluation.probe": "test", "evaluation.probe_per_class": 5})
    ).stream
    counts = np.bincount(stream.dataset.test.y[stream.probe])
    assert counts.tolist() == stream.probe_size.tolist() and set(counts) <= {5, 6, 7}
    assert stream.task_size.sum() == len(stream.dataset.train.y)


@pytest.mark.filterwarnings("ignore:The stream has 4 of")
def test_a_class_that_only_the_last_group_has_is_left_out_of_all_scoring():
    y = np.append(np.repeat(range(4), 10), np.repeat(range(5), 2))
    ids = np.minimum(np.arange(50) // 20, 2)
    arrays = {"x_train": np.eye(50), "y_train": y, "x_test": np.eye(50) / 2, "y_test": y}
    changes = {"data.source": arrays | {"task_train": ids, "group_train": ids}}
    changes |= {"stream.scenario": "task_ids", "evaluation.probe": "last_group"}
    stream = prepare(jaxcl.load_config("digits", changes)).stream
    assert stream.tasks == 2 and y[stream.probe].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert y[stream.test()].tolist() == sorted(y[y < 4])


@pytest.mark.parametrize("online", [False, True])
def test_drop_last_leaves_out_a_short_last_batch_unless_it_is_the_only_one(online):
    y = labels([20, 35, 5])  # Less the probe, 16, 28 and 4 rows, in batches of 7.
    settings = {"tasks": 3, "epochs": 2, "online": online}
    whole = batches(experiment(y, settings))
    cut = batches(experiment(y, settings | {"drop_last": True}))
    assert [[len(batch) for batch in task] for task in cut] == [[7] * 4, [7] * 8, [4] * 2]
    np.testing.assert_array_equal(cut[0], [batch for batch in whole[0] if len(batch) == 7])


def test_the_survey_makes_as_many_steps_as_its_authors_code():
    settings = vars(jaxcl.load_config("cifar100_survey").stream)
    survey = experiment(labels([500] * 100), settings)
    assert survey.batch_plan(0).task_end.tolist() == list(range(711, 14_221, 711))


def test_a_learner_drops_no_row_that_it_is_given():
    changes = {"stream.drop_last": True, "stream.epochs": 1, "stream.batch_size": 4}
    config = jaxcl.load_config("digits:online", changes)
    x, y = np.eye(config.stream.batch_size + 1), np.arange(config.stream.batch_size + 1) % 2
    learner = jaxcl.Learner(x, 2, "finetune", config=config)
    assert len(learner.observe(x, y).loss) == 2
