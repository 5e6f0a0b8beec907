"""The callback in a real `Trainer`. These are skipped without transformers, accelerate and PEFT.

In an environment without jaxcl's other dependencies, add --noconftest.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxcl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count, low, length=12):
    ids = np.random.default_rng(low).integers(low, low + 10, (count, length)).tolist()
    return [{"input_ids": row, "labels": row, "note": "unused"} for row in ids]


PROBES = {"old": rows(11, 0), "new": rows(8, 20)}


def trainer(*callbacks, lora=False, **changes):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)  # It has dropout.
    model.loss_type = "ForCausalLM"  # Or the trainer counts each row's first token too.
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = {"max_steps": 12, "learning_rate": 0.01, "save_steps": 5, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments("out", use_cpu=True, **settings | changes)
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=rows(40, 20),
        eval_dataset=rows(4, 0),
        callbacks=[*callbacks],
    )


def callback(workdir="work", probes=PROBES, **options):
    return jaxcl.TransformersCallback(workdir, probes, **{"dense_steps": 2} | options)


def evaluated(own):
    return [own.evaluate(probe)["eval_loss"] for probe in PROBES.values()]


class At(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, model, **_):
        self.action(state.global_step, model, control)


@pytest.mark.parametrize("options", [{}, {"lora": True, "gradient_accumulation_steps": 2}])
def test_it_changes_nothing_and_has_the_trainers_losses_and_a_true_average(options):
    before = evaluated(trainer(**options))
    plain = trainer(**options)
    mean = {name: p.detach().clone() for name, p in plain.model.named_parameters()}

    def average(step, model, control):
        mean.update({n: 0.8 * mean[n] + 0.2 * p.detach() for n, p in model.named_parameters()})

    plain.add_callback(At(average))
    plain.train()
    watched = trainer(own := callback(ema=0.8, trains_on="new"), **options)
    watched.train()
    for ours, theirs in zip(watched.model.parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    results = jaxcl.load("work")
    trace = results.trace()
    assert trace.domain_names == ("old", "new") and trace.step.tolist() == [1, 2, 4, 8, 12]
    np.testing.assert_allclose([trace.baseline, trace.score[-1]], [before, evaluated(plain)], 1e-5)
    assert results.rows[0]["dip_lasting"] == trace.score[-1, 0] - trace.baseline[0]

    plain.model.load_state_dict(mean, strict=False)
    np.testing.assert_allclose(results.trace(model="ema").score[-1], evaluated(plain), 1e-5)
    own.save_ema("ours")
    plain.model.save_pretrained("theirs")
    load = pytest.importorskip("safetensors.torch").load_file
    torch.testing.assert_close(*(load(*Path(n).glob("*.safetensors")) for n in ("ours", "theirs")))


def test_rows_of_unequal_lengths_count_by_their_tokens():
    short = [row | {"labels": row["labels"][:3] + [-100] * 9} for row in rows(4, 0)]
    probes = {"short": short, "long": rows(4, 10), "both": short + rows(4, 10)}
    trainer(callback(probes=probes)).train()
    short, long, both = jaxcl.load("work").trace().score.T
    np.testing.assert_allclose(both, (2 * short + 11 * long) / 13)


def killed():
    def kill(step, model, control):
        if step == 8:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer(callback(ema=0.8), At(kill)).train()


def test_a_run_that_is_killed_and_resumed_has_the_same_trace():
    trainer(callback("whole", ema=0.8), save_strategy="no").train()
    command = sys.executable, "-c", "from tests.monitor.test_trainer import killed; killed()"
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run(command, env=os.environ | root).returncode == -signal.SIGKILL
    with pytest.raises(jaxcl.InputError, match="replace=True"):
        trainer(callback(ema=0.8)).train()
    trainer(callback(ema=0.8)).train(resume_from_checkpoint=True)
    for model in "student", "ema":
        ours, whole = (vars(jaxcl.load(name).trace(model=model)) for name in ("work", "whole"))
        np.testing.assert_equal(ours, whole)


def test_the_default_schedule_keeps_to_its_share():
    trainer(jaxcl.TransformersCallback("work", PROBES), max_steps=400, save_strategy="no").train()
    steps = jaxcl.load("work").trace().step
    assert 0.04 < (1 + len(steps)) * 19 / (2.5 * 4 * 400) <= 0.08
    assert steps[0] == 1 and steps[-1] == 400
    with pytest.warns(UserWarning, match="times smaller"):
        trainer(jaxcl.TransformersCallback("short", PROBES)).train()


def test_a_run_that_stops_early_is_evaluated_at_its_end_and_goes_on_as_one_task():
    def stop(step, model, control):
        control.should_training_stop = step == 7

    trainer(callback(trains_on="new"), At(stop), save_steps=7).train()
    assert jaxcl.load("work").trace().step.tolist() == [1, 2, 4, 7]
    trainer(callback(trains_on="new")).train(resume_from_checkpoint=True)
    trace = jaxcl.load("work").trace()
    assert trace.task_end.tolist() == [12] and trace.step.tolist() == [1, 2, 4, 7, 8, 12]


def test_a_run_that_stops_after_an_epochs_evaluation_is_evaluated_at_its_end():
    stopping = transformers.EarlyStoppingCallback(1, early_stopping_threshold=100)
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 50}
    own = trainer(callback(), stopping, metric_for_best_model="loss", **by_epoch)
    own.train()
    trace = jaxcl.load("work").trace()
    assert trace.step[-1] == own.state.global_step == 20
    np.testing.assert_allclose(trace.score[-1], evaluated(own), rtol=1e-5)


def test_a_run_that_resumes_on_other_data_starts_a_task():
    trainer(callback(trains_on="old"), max_steps=5).train()
    trainer(callback(trains_on="new")).train(resume_from_checkpoint=True)
    results = jaxcl.load("work")
    trace = results.trace()
    old = trace.score[trace.step >= 5, trace.domain_names.index("old")]
    assert trace.task_end.tolist() == [5, 12]
    assert results.rows[0]["dip_lasting"] == pytest.approx(old[-1] - old[0])


def test_a_loss_that_is_not_finite_ends_the_record_and_not_the_run():
    def wreck(step, model, control):
        model.lm_head.weight.data *= np.nan if step == 3 else 1

    with pytest.warns(UserWarning, match="'old' is nan"):
        assert trainer(callback(), At(wreck)).train().global_step == 12
    with pytest.warns(UserWarning, match="'old' is nan"):
        trainer(callback(), max_steps=14).train(resume_from_checkpoint=True)
    results = jaxcl.load("work")
    assert results.rows[0]["status"] == "diverged" and results.trace().step.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ([{"input_ids": [1, 2, 3]}], "'odd' has no labels"),
        (rows(1, 0) + rows(1, 0, length=5), "fails on the probe 'odd'"),
        ({"input_ids": [[1, 2]]}, "'odd' must be a data set"),
    ],
)
def test_a_probe_that_cannot_be_scored_is_named(probe, message):
    with pytest.raises(jaxcl.InputError, match=message):
        trainer(callback(probes=PROBES | {"odd": probe})).train()


if __name__ == "__main__":  # Under torchrun.
    trainer(callback(ema=0.8), ddp_backend="gloo").train()


def test_one_process_of_two_records():
    launch = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launch, *local, __file__], check=True, env=environment, timeout=200)
    assert [row["status"] for row in jaxcl.load("work").rows] == ["done", "done"]
