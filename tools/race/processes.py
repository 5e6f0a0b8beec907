"""Running a contender in a process of its own."""

import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tools.benchmark.processes import cache_in, measure


def child(python: str, module: str, *arguments: object, cache: str = "") -> dict[str, Any]:
    """Run a child, and return its answer with the time and the peak memory of its process.

    It has jaxcl's caches in the folder `cache`, or else empty ones.
    """
    command = [python, "-m", f"tools.race.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as empty:
        variables = {
            "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for PyTorch, as jaxcl's kernels ask for.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        }
        spent = measure(command, env=os.environ | cache_in(cache or empty) | variables)
    *_, answer = (line for line in spent.output.splitlines() if line.startswith("{"))
    return json.loads(answer) | {"process": spent.seconds, "host_bytes": spent.peak_bytes}


def side_by_side(copies: int, *command: Any, cache: str = "") -> dict[str, Any]:
    """Run many processes at once, as a peer sweeps. The seconds are for one seed."""
    with ThreadPoolExecutor(copies) as pool:
        answers = list(pool.map(lambda _: child(*command, cache=cache), range(copies)))
    return answers[0] | {"seconds": statistics.mean(each["seconds"] for each in answers) / copies}
