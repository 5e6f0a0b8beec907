"""How long `jaxcl --help` takes, and a second `digits` run until its first step is done.

python -m tools.start_cost
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_COMMAND = "from jaxcl.main import command; command()"

# The settings that `command` makes must come before JAX's import, and so before the patch.
_UNTIL_A_STEP = """
import os
from jaxcl import compilation_cache, cores
compilation_cache.enable(), cores.as_devices()
from jaxcl.wave import Wave
Wave.advance = lambda wave, _, real=Wave.advance: (real(wave, 1), os._exit(0))
"""


def seconds(code: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-c", code, *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    run = _UNTIL_A_STEP + _COMMAND, "run", "--config=digits"
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXCL_CACHE_DIR"] = cache
        print(f"A first run's first step: {seconds(*run):.2f} s")
        for name, command in ("--help", (_COMMAND, "--help")), ("A later run's first step", run):
            times = [seconds(*command) for _ in range(5)]
            print(f"{name}: {statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
