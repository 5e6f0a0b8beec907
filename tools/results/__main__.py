"""Keep the tables of the README and the manual equal to experiments/results.csv.

python -m tools.results                    # rewrite the tables
python -m tools.results commands survey    # print the commands that a table needs
python -m tools.results add WORKDIR --data PNG --hardware "one core of ..."
"""

import argparse
from pathlib import Path

import jaxcl
from jaxcl.results import ledger
from tools.results import markdown, recording
from tools.results.tables import TABLES


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = parser.add_subparsers(dest="action")
    commands = actions.add_parser("commands", help="print the command of each row of a table")
    commands.add_argument("table", choices=TABLES)
    add = actions.add_parser("add", help="record the runs that have ended, and rewrite the tables")
    add.add_argument("workdir", type=Path)
    add.add_argument("--data", required=True, help="which copy: original, PNG or JPEG")
    add.add_argument("--hardware", required=True)
    args = parser.parse_args(arguments)
    if args.action == "commands":
        return print(*(row.command for row in TABLES[args.table].rows), sep="\n")
    try:
        lines = ledger.read()
        if args.action == "add":
            lines = recording.merged(lines, recording.lines(args.workdir, args.data, args.hardware))
        pages = {page: markdown.filled(page.read_text("utf-8"), lines) for page in markdown.PAGES}
    except jaxcl.InputError as error:
        parser.exit(2, f"{error}\n")
    recording.write(lines)
    for page, text in pages.items():
        page.write_text(text, "utf-8", newline="")


if __name__ == "__main__":
    main()
