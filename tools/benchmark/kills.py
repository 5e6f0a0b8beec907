"""Whether a sweep that is killed ends with the same traces.

Each SIGKILL comes at a random time after the restarted process has taken its lock, or just as it
writes a random one of its files. Checkpoints are written after every chunk, so that many kills
land within one. Exits 1 if any array differs from an undisturbed sweep's.
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas

import jaxcl
from tools.benchmark.processes import jaxcl_command

SWEEP = [
    *("--config=digits", "--methods=er,er_ed,er_mt_ed", "--seeds=0-3"),
    "--sweep=optimizer.learning_rate=0.02,0.05",
    "--config.stream.class_order=shuffled",
]


def start(flags: list[str], workdir: Path) -> subprocess.Popen[bytes]:
    command = jaxcl_command("run", *SWEEP, *flags, "--no-report", f"--workdir={workdir}")
    with workdir.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def finish(flags: list[str], workdir: Path) -> None:
    if start(flags, workdir).wait() not in (0, 3):
        sys.exit(workdir.with_suffix(".log").read_text())


def listing(workdir: Path, pattern: str) -> set[Path]:
    try:
        return set(workdir.glob(pattern))
    except FileNotFoundError:  # The process has just removed a folder.
        return set()


def wait_for_new(process: subprocess.Popen[bytes], workdir: Path, pattern: str) -> None:
    before = listing(workdir, pattern)
    while process.poll() is None and not listing(workdir, pattern) - before:
        time.sleep(0.001)


def kill_once(flags: list[str], workdir: Path, chance: random.Random, span: float) -> str | None:
    """Says when the kill came. None if the sweep ended first."""
    process = start([*flags, "--config.checkpoint.every_seconds=0.001"], workdir)
    wait_for_new(process, workdir, "locks/runs-*")
    event, pattern, longest = chance.choice(
        [
            ("taking the lock", "", span),
            ("starting a checkpoint", "checkpoints/*/*", 0.15),
            ("starting a checkpoint", "checkpoints/*/*", span),
            ("starting a trace", "traces/**/.seed-*", 0.02),
        ]
    )
    if pattern:
        wait_for_new(process, workdir, pattern)
    time.sleep(delay := chance.uniform(0, longest))
    process.kill()
    return f"{delay:.3f} s after {event}" if process.wait() == -signal.SIGKILL else None


def arrays(workdir: Path) -> dict[str, bytes]:
    table = pandas.read_csv(workdir / "results.csv", dtype=str).drop(columns="seconds")
    found = {"results.csv": table.to_csv().encode()}
    for file in workdir.glob("traces/**/seed-*.npz"):
        with np.load(file) as trace:
            names = [name for name in trace if "checkpoint" not in name and name != "seconds"]
            found |= {f"{file.relative_to(workdir)}:{n}": trace[n].tobytes() for n in names}
    return found


def run(kills: int, seed: int, flags: list[str]) -> int:
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        calm = Path(folder, "undisturbed")
        began = time.monotonic()
        finish(flags, calm)
        span = min(3.0, (time.monotonic() - began) / 10)
        killed = 0
        victims = [Path(folder, "killed-0")]
        while killed < kills:
            if when := kill_once(flags, victims[-1], chance, span):
                killed += 1
                opened = (victims[-1] / "config.json").exists()
                done = len(jaxcl.load(victims[-1]).rows) if opened else 0
                print(f"Kill {killed}: {when}, with {done} runs done.", flush=True)
            else:
                print("The sweep ended first. The other kills go to a new one.", flush=True)
                victims.append(Path(folder, f"killed-{len(victims)}"))
        expected = arrays(calm)
        for victim in victims:
            finish(flags, victim)
            found = arrays(victim)
            if differing := [k for k in expected | found if expected.get(k) != found.get(k)]:
                print("These differ:", *differing, sep="\n  ")
                return 1
        print(f"Identical after {killed} kills: {len(jaxcl.load(calm).rows)} runs.")
    return 0
