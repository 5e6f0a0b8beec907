import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

import jaxcl
from jaxcl.main import main
from tests.support import MODULE, TINY_FLAGS, load, posix, wait_until


def test_run_and_report_print_the_same_table(capsys):
    assert main(["run", *TINY_FLAGS, "--workdir", "a b", "--config.evaluation.ema", "true"]) == 0
    out, err = capsys.readouterr()
    assert "100%  er  task 3/3  step 18/18  accuracy" in err and "\x1b" not in err
    assert main(["report", "a b", "--no-files"]) == 0
    table = out.splitlines()[:-1]
    assert capsys.readouterr().out.splitlines()[: len(table)] == table
    assert table[0].split() == ["method", "seeds", "ACC", "min-ACC", "WC-ACC", "AAA", "plasticity"]
    assert table[2].startswith("er (ema)")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config digitz", "Did you mean 'digits'"),
        ("--config digits --config.stream.epoch=3", "Did you mean 'stream.epochs'"),
        ("--config digits --config.memory.size", "needs a value"),
        ("--config digits --config.memory.size=-4", "memory.size cannot be '-4'"),
        ("--config digits --config.stream.tasks=11", "only 10 classes"),
        ("--config digits --config.data.classes=11", "only 10"),
        ("--config digits --methods er,ed", "Unknown method 'ed'"),
        ("--config digits --seeds a", "write a range"),
        ("--config digits --stop-after 0", "1 or more"),
        ("--config digits --redo er_clip", "not among the methods"),
        ("--config digits --workdir ftp://bucket/x", "neither a local path nor"),
        ("--config digits --workdir gs://bucket/[x]", "cannot have ["),
        ("--config digits --sweep memory.size", "write FIELD=A,B"),
        ("--config digits --sweep memory.size=", "has no values"),
        ("--config digits --sweep memory.sise=1,2", "Did you mean 'memory.size'"),
        ("--config digits --sweep memory.size=1,x", "memory.size cannot be 'x'"),
        ("--config digits --sweep optimizer.learning_rate=0.1,1e-1", "more than once"),
        ("--config digits --sweep memory.size=1 --sweep memory.size=2", "twice"),
        ("--config digits --sweep seeds=1,2", "Use --seeds"),
        ("--config digits --sweep memory=1,2", "Set one of its fields"),
        ("--config digits --sweep stream.tasks=2,11", "With stream.tasks=11: stream.tasks is 11"),
        ("--config digits --sweep recipes.er_clip.clipping.max_norm=1,2", "would do nothing"),
        ("--config digits --select val_acc", "nothing to choose from"),
        ("--config digits --sweep memory.size=1,2 --select acc", "measured on the test set"),
        ("--config digits --sweep memory.size=1,2 --select wcacc", "Did you mean 'wc_acc'"),
        ("--config digits --sweep evaluation.every=1,2 --select wf10", "evaluation.every=1"),
        ("--config digits --sweep stream.tasks=1,2 --select min_acc", "two tasks"),
        ("--config digits --shard 2/2", "I from 0 to N - 1"),
        ("--config digits --shard 0/2 --redo er", "each shard would"),
        ("--config digits --process 0/2", "need --distributed"),
        ("--config digits --distributed --coordinator 127.0.0.1", "HOST:PORT"),
        ("--config digits --device-memory nan", "positive number"),
        ("--config digits --device-memory 0.0001", "One run of finetune needs"),
        (f"--config digits --workdir {os.devnull}/x", "Cannot write"),
        ("--config cifar10 --data-dir nowhere", "cifar-10-python.tar.gz"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(capsys, flags, message):
    assert main(["run", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


def test_report_needs_a_work_directory(capsys):
    assert main(["report", "."]) == 2
    assert "not a work directory" in capsys.readouterr().err


@pytest.mark.slow
def test_divergence_exits_3_after_the_other_methods(capsys):
    wild = "--config.recipes.er_ed.distillation.weight=1e30"
    assert main(["run", *TINY_FLAGS, "--methods", "er_ed,er", "--workdir", "w", wild]) == 3
    assert [row["status"] for row in jaxcl.load("w").rows] == ["diverged"] * 2 + ["done"] * 2
    assert "Diverged at step" in capsys.readouterr().out


def test_a_dry_run_writes_nothing(capsys):
    assert main(["run", *TINY_FLAGS, "--methods", "er,er_ed", "--dry-run"]) == 0
    out = capsys.readouterr().out
    for text in '"size": 20', "Runs: 4", "Steps: 18", f"{65 * 16 + 17 * 16 + 17 * 6:,} parameters":
        assert text in out
    tested = load("digits", classes=6).test.y
    evaluation = 6 * (10 + 20 + 30) + sum((tested < n).sum() for n in (2, 4, 6))
    assert f"evaluation {evaluation / (evaluation + 18 * 32 * 3):.0%}" in out
    assert not os.listdir()


@pytest.mark.parametrize(
    ("arguments", "usage"),
    [
        *((f"{name} --help", name) for name in ("run", "reproduce", "report", "export", "data")),
        ("--config digits --help", "run"),
        ("--config.memory.size=5 --help", "run"),
        ("--help", "[-h] {run,"),
    ],
)
def test_the_module_takes_every_command(arguments, usage):
    result = subprocess.run([*MODULE, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith(f"usage: jaxcl {usage}")


@pytest.mark.slow
def test_the_module_without_a_command_is_jaxcl_run():
    experiment = Path(__file__).parents[2] / "experiments" / "mini_imagenet.py"
    result = subprocess.run([*MODULE, "--config", experiment], capture_output=True, text=True)
    assert result.returncode == 2
    assert "train.csv" in result.stderr and "Traceback" not in result.stderr


@posix
@pytest.mark.slow
def test_traces_are_live_and_sigterm_saves_and_exits_143_even_if_nobody_reads_the_log():
    endless = [*TINY_FLAGS, "--config.stream.epochs=100000", "--workdir", "w"]
    with subprocess.Popen([*MODULE, *endless], stderr=subprocess.PIPE, text=True) as process:
        assert any("compiling" in line for line in process.stderr)
        process.stderr.close()
        wait_until(lambda: Path("w/traces/er/seed-0.npz").exists(), [process])
        live = jaxcl.load("w").trace(seed=0).loss
        assert not Path("w/checkpoints").exists()
        process.send_signal(signal.SIGTERM)  # Twice, as `timeout` does.
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    saved = jaxcl.load("w")._records[0].at_checkpoint().loss
    assert 0 < len(live) <= len(saved) and (saved[: len(live)] == live).all()
    assert not os.listdir("w/locks")


@pytest.mark.slow
@posix
def test_a_terminal_gets_a_bar():
    ours, theirs = os.openpty()
    environment, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}, b""
    environment.pop("TTY_INTERACTIVE", None)
    command = [*MODULE, "run", *TINY_FLAGS]
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    assert all(text.encode() in shown for text in ("━", "accuracy", " left"))


@pytest.mark.slow
def test_the_compilation_cache_is_read_and_mended(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def log(**more):
        command = [*MODULE, *TINY_FLAGS, "--methods=finetune", "--dry-run"]
        return subprocess.run(command, env=environment | more, capture_output=True).stderr.decode()

    assert not log()
    (entry,) = tmp_path.rglob("jit_test-*")
    os.truncate(entry, 10)
    second = log(JAX_LOG_COMPILES="1")
    assert "cache hit for 'jit_chunk'" in second and "Error reading" not in second
    assert entry.stat().st_size > 10
