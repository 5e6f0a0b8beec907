"""Text in columns, for a terminal."""

from rich.cells import cell_len


def aligned(lines: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, text: str) -> str:
        padding = " " * (widths[column] - cell_len(text))
        return padding + text if column else text + padding

    return ["  ".join(padded(*cell) for cell in enumerate(line)) for line in lines]
