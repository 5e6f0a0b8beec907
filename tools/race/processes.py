"""Running a contender in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxcl.utils import paths


def child(python: str, module: str, *arguments: object) -> dict[str, Any]:
    """Its answer, with the time and the peak memory of its process."""
    command = [python, "-m", f"tools.race.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        own = {"JAXCL_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        own["JAXCL_DATA_DIR"] = str(paths.data(None))  # By default it lies within the cache.
        own["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for PyTorch, as jaxcl's kernels ask for.
        own["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | own)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds, _ = time.perf_counter() - began, log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{output}\n{' '.join(command)} failed.")
    *_, answer = (line for line in output.splitlines() if line.startswith("{"))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(answer) | {"process": seconds, "host_bytes": peak}


def side_by_side(copies: int, *command: Any) -> dict[str, Any]:
    """So many processes at once, which is a peer's way to sweep. Its seconds are for one seed."""
    with ThreadPoolExecutor(copies) as pool:
        answers = list(pool.map(lambda _: child(*command), range(copies)))
    return answers[0] | {"seconds": statistics.mean(each["seconds"] for each in answers) / copies}
