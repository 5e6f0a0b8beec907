"""The result files as a few lines."""

import statistics
from collections.abc import Iterator, Mapping

from tools.accelerator.pieces import Result


def text(device: str, results: Mapping[str, Result]) -> str:
    lines = [f"\nOn {device}:"]
    for name, result in results.items():
        cells = [result.get("status", "not run"), *result.get("cause", ())]
        for error, most in zip(result.get("errors", ()), result.get("tolerances", ()), strict=True):
            cells.append(f"differs by {error:.1e} of {most:g} allowed")
        if "ms_a_step" in result:
            cells += _timing(result, results)
        lines += [f"{name}: {', '.join(cells)}", *_runs(result)]
    return "\n".join(lines)


def _timing(result: Result, results: Mapping[str, Result]) -> Iterator[str]:
    yield f"{result['ms_a_step']:.4g} ms a step of one run"
    peers = [r for name, r in results.items() if "-pytorch-" in name]
    if times := [peer["ms_a_step"] for peer in peers if peer.get("work") == result["work"]]:
        yield f"{min(times) / result['ms_a_step']:.2f} × the best loop's speed"
    if result["of_float32_peak"] is not None:
        yield f"{result['of_float32_peak']:.0%} of the float32 peak"
    if result["host_share"] is not None:
        yield f"{result['host_share']:.0%} lost on the host"


def _runs(result: Result) -> Iterator[str]:
    done = [run for run in result.get("runs", ()) if run["status"] == "done"]
    for method in dict.fromkeys(run["method"] for run in done):
        runs = [run for run in done if run["method"] == method]
        acc, worst = (100 * statistics.mean(run[key] for run in runs) for key in ("acc", "wc_acc"))
        published = " and ".join(map(str, result["published"].get(method, ())))
        paper = f" (the paper: {published})" if published else ""
        yield f"  {method}, n = {len(runs)}: ACC {acc:.1f}, WC-ACC {worst:.1f}{paper}"
