"""Whatever jaxcl imports, it declares: another package may stop bringing it along."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported():
    for file in (ROOT / "jaxcl").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("find_spec"):
                yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_each_import_is_a_dependency_or_in_an_extra_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    optional = [each for name in extras.keys() - {"test", "lint"} for each in extras[name]]
    declared = set(map(canonical, project["dependencies"] + optional))
    packages = {name.partition(".")[0] for name in imported()} - {"jaxcl", *sys.stdlib_module_names}
    packages -= {
        "avalanche",
        "torch",
    }  # Whoever calls the plugin or the callback has them.
    providers = importlib.metadata.packages_distributions()
    assert "tensorflow" in packages
    assert not [p for p in packages if declared.isdisjoint(map(canonical, providers.get(p, [p])))]
