"""States on disk, as Orbax checkpoints of named arrays. Nothing is pickled.

Orbax is imported late, since that takes seconds and reading results does not need it.
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxcl.errors import InputError
from jaxcl.pytree import Tree


def save(path: Path, states: Tree) -> None:
    """Write the stacked states of a group."""
    import orbax.checkpoint as ocp

    def write(folder: Path) -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.absolute(), _named(jax.device_get(states)))

    if "[" not in str(path.absolute()):
        return write(path)
    # Orbax reads [brackets] in a path as a pattern, and silently leaves the checkpoint incomplete.
    with tempfile.TemporaryDirectory() as staging:
        write(Path(staging, "state"))
        shutil.copytree(Path(staging, "state"), path)


def restore(path: Path, like: Tree, rows: Sequence[int]) -> Tree:
    """These rows of the stored states, in the structure, shapes and types of `like`."""
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored = checkpointer.restore(path.absolute())
        leaves = []
        for name, wanted in _named(like).items():
            leaf = np.asarray(stored[name])[list(rows)]
            if (leaf.shape, leaf.dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(f"{name} is {leaf.dtype}{list(leaf.shape)}")
            leaves.append(leaf)
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(
            f"Cannot resume from {path} ({type(error).__name__}: {reason}). "
            f"Use --redo {path.parent.name} to set these runs aside and start them again."
        ) from error
    return jax.tree.unflatten(jax.tree.structure(like), jax.device_put(leaves))


def _named(tree: Tree) -> dict[str, Tree]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}
