"""Time of `jaxcl --help`, and of a run until its first step.

The options are those of `jaxcl run`, by default --config=digits.
"""

import os
import statistics
import sys
import tempfile

from tools.benchmark.processes import cache_in, jaxcl_command, measure

# The settings that `command` makes must come before JAX's import, and so before the patch.
_UNTIL_A_STEP = """
import os
import jaxcl.main

def main(arguments, real=jaxcl.main.main):
    from jaxcl.parallel.wave import Wave
    Wave.advance = lambda wave, _, real=Wave.advance: (real(wave, 1), os._exit(0))
    return real(arguments)

jaxcl.main.main = main
"""


def seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return measure(command, cwd=folder).seconds


def run(flags: list[str]) -> None:
    step = jaxcl_command("run", *(flags or ["--config=digits"]), preamble=_UNTIL_A_STEP)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= cache_in(cache)
        print(f"A first run's first step: {seconds(step):.2f} s")
        repeated = {
            "--help": jaxcl_command("--help"),
            "Importing JAX and Flax": [sys.executable, "-c", "import jax, flax.nnx"],
            "A later run's first step": step,
        }
        for name, command in repeated.items():
            times = [seconds(command) for _ in range(5)]
            print(f"{name}: {statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}")
