"""How long `jaxcl --help` takes, and a run until its first step is done, by default of `digits`.

python -m tools.start_cost [ARGUMENTS OF `jaxcl run`]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from jaxcl.utils import paths

_COMMAND = "from jaxcl.main import command; command()"

# The settings that `command` makes must come before JAX's import, and so before the patch.
_UNTIL_A_STEP = """
import os
import jaxcl.main

def main(arguments, real=jaxcl.main.main):
    from jaxcl.wave import Wave
    Wave.advance = lambda wave, _, real=Wave.advance: (real(wave, 1), os._exit(0))
    return real(arguments)

jaxcl.main.main = main
"""


def seconds(code: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-c", code, *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    run = _UNTIL_A_STEP + _COMMAND, "run", *(sys.argv[1:] or ["--config=digits"])
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXCL_DATA_DIR"] = str(paths.data())  # By default it lies within the cache.
        os.environ["JAXCL_CACHE_DIR"] = cache
        print(f"A first run's first step: {seconds(*run):.2f} s")
        for name, command in ("--help", (_COMMAND, "--help")), ("A later run's first step", run):
            times = [seconds(*command) for _ in range(5)]
            print(f"{name}: {statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
