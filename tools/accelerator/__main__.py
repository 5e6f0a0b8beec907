"""Check jaxcl on this machine's device, time it beside PyTorch, and run the paper's table.

    python -m tools.accelerator OUT --platform gpu --data-dir DIR
    python -m tools.accelerator OUT --platform cpu --small      # to try the tool itself

It needs no network, and only the table needs data. The work comes in pieces of under 8 minutes,
each of which leaves a file in OUT/results. Repeat the command to go on. It exits 1 if one failed.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from jaxcl.cli import commands
from jaxcl.utils import paths
from tools.accelerator import checks, summary, table, timings
from tools.accelerator.pieces import Piece, Result, Site

_PIECE_SECONDS = 440
_SECONDS_TO_SAVE = 30


def pieces(site: Site) -> dict[str, Piece]:
    return checks.pieces() | timings.pieces() | table.pieces(site)


def attempt(name: str, site: Site, seconds: float) -> Result:
    """Run a piece in its own processes, so that it has the device alone and can be stopped."""
    file = site.result(name)
    began = time.monotonic()
    file.unlink(missing_ok=True)
    command = [sys.executable, "-m", "tools.accelerator", *sys.argv[1:], f"--piece={name}"]
    with site.log(name).open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_SECONDS_TO_SAVE)
    if not (result := site.read(name)):
        last = site.log(name).read_text(errors="replace").strip().splitlines()[-1:]
        result = {"status": "failed", "cause": ["it took too long"] if status is None else last}
        if status is None and seconds < _PIECE_SECONDS:
            result = {"status": "out of time"}
    result["piece_seconds"] = round(time.monotonic() - began)
    file.write_text(json.dumps(result, indent=1))
    return result


def carry_out(name: str, site: Site) -> None:
    signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # Its children get that too, and need time to save.
    commands.keep_to_the_cpu()  # The device is theirs.
    os.environ |= {"JAXCL_OFFLINE": "1", "JAXCL_CACHE_DIR": str(site.work("cache"))}
    site.result(name).write_text(json.dumps(pieces(site)[name](site)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("out", type=Path, metavar="OUT")
    flag("--platform", required=True, choices=("cpu", "gpu", "tpu"))
    flag("--data-dir", metavar="DIR", help="with cifar10, cifar100 or mini_imagenet")
    flag("--peers", default=sys.executable, metavar="PYTHON", help="with torch; default: this one")
    flag("--small", action="store_true", help="a reduced size, with random images for the table")
    flag("--only", nargs="+", default=[""], metavar="START", help="of names: check, time, table")
    flag("--minutes", type=float, default=math.inf, help="stop after so long in all")
    flag("--piece", help=argparse.SUPPRESS)
    args = parser.parse_args()
    data_dir = args.data_dir or str(paths.data(None))
    site = Site(args.out.absolute(), args.platform, data_dir, args.peers, args.small)
    if args.piece:
        return carry_out(args.piece, site)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    names = [name for name in pieces(site) if name.startswith(tuple(args.only))]
    if not names:
        parser.error(f"--only leaves none of {' '.join(pieces(site))}")
    device = site.claim()
    end = time.monotonic() + 60 * args.minutes
    for name in names:
        result = site.read(name)
        while result.get("status") != "done" and (left := end - time.monotonic()) > 0:
            result = attempt(name, site, min(left, _PIECE_SECONDS))
            print(f"{name}: {result['status']}, {result['piece_seconds']} s", flush=True)
            if result["status"] != "saved":
                break
    results = {name: site.read(name) for name in pieces(site)}
    print(summary.text(device, results))
    sys.exit(any(results[name].get("status") == "failed" for name in names))


if __name__ == "__main__":
    main()
