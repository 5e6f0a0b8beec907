import itertools

import jax

from jaxcl.methods.recipes import BUILT_IN
from jaxcl.utils.pytree import Node, static


class Scaled(Node):
    weight: float
    rows: int = static(default=1)


def test_fields_are_leaves_by_name_unless_static():
    [(path, leaf)], structure = jax.tree.flatten_with_path(Scaled(0.5, rows=3))
    assert (jax.tree_util.keystr(path), leaf) == (".weight", 0.5)
    assert structure.unflatten([2.0]) == Scaled(2.0, rows=3)
    assert structure != jax.tree.structure(Scaled(0.5, rows=4))


def test_no_two_methods_look_alike_to_the_cache_of_programs():
    structures = {name: jax.tree.structure(recipe()) for name, recipe in BUILT_IN.items()}
    pairs = itertools.combinations(structures, 2)
    assert not [(a, b) for a, b in pairs if structures[a] == structures[b]]


def test_classes_with_the_same_fields_never_share_a_program():
    # So many that some of their hashes are sure to meet in JAX's tables.
    classes = [type(f"Times{i}", (Scaled,), {"factor": i}) for i in range(300)]
    traced = jax.jit(lambda node: jax.numpy.zeros(node.factor) * node.weight)
    assert [traced.eval_shape(cls(1.0)).size for cls in classes] == list(range(300))
