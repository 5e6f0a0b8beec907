"""Selected hyperparameters that lie at an end of their grid, where a better one may lie beyond."""

from typing import Any

from jaxcl.results.results import Results
from jaxcl.results.settings import plain


def warnings(results: Results) -> list[str]:
    found = []
    for method, choice in results._choices.items():
        tried = [plain(results._setting(r)) for r in results._records if r.method == method]
        for path, value in choice.setting.items():
            grid = {each[path] for each in tried if _is_number(each.get(path))}
            # No field goes below 0.
            if len(grid) > 1 and _is_number(value) and value and value in (min(grid), max(grid)):
                end = "lowest" if value == min(grid) else "highest"
                found.append(
                    f"Warning: {method}'s {path}={value} is at the edge of its grid, the {end} "
                    "value tried. Widen the grid."
                )
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
