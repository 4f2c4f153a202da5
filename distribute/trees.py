"""Makes, reads and writes whole trees of variables."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from distribute import context
from distribute.dtensor import arrays, dvariable
from distribute.dtensor.dvariable import DVariable
from distribute.strategy import Strategy
from distribute.variable import Variable, layout_for
from xla_py.tracing.compiled_function import Function


def variables(tree: Any, *, trainable: bool | None = None, name: str = "") -> Any:
    """Returns `tree` with a Variable in place of each array. Workers start from the chief's values.

    A Python float in a dict, list or tuple counts as an array. Other leaves stay as they are, so a
    Variable that stands in two places is a tied weight. One array in two places gives two
    variables, as it would in plain JAX.

    Args:
      tree: any pytree. Or a function that returns one: it is compiled so that each device makes
        only its own part, and the whole model never has to fit on one.
      trainable: whether an optimizer updates them. By default, those with inexact dtypes.
      name: comes before each variable's path in its name.
    """
    strategy = context.get_strategy()
    if callable(tree) and jax.tree.structure(tree).num_nodes == 1:
        dvariable.require_untraced(name or "the result of a function")
        tree = _made_in_place(strategy, tree, trainable, name)
    leaves, structure, names = _find_arrays(tree, name)
    existing = [leaf for leaf in leaves if isinstance(leaf, DVariable)]
    if existing and (not names or (trainable is False and any(v.trainable for v in existing))):
        raise ValueError(
            f"{existing[0].name!r} is a variable already, and would be shared and not copied. For "
            "new variables with the same values, call variables(distribute.read(tree))."
        )
    initial = [dvariable.as_initial(leaves[i]) for i in names]
    layouts = [
        layout_for(strategy, n, x, trainable) for n, x in zip(names.values(), initial, strict=True)
    ]
    initial = dvariable.chiefs_values(strategy.mesh, list(names.values()), initial)
    for (i, path), value, layout in zip(names.items(), initial, layouts, strict=True):
        wanted = None if trainable else trainable  # Integers in the tree are never trainable.
        variable = Variable.placed(strategy, value, layout, path, wanted)
        leaves[i], variable.narrowed = variable, dvariable.is_narrowed(leaves[i])
    return structure.unflatten(leaves)


def read(tree: Any, dtype: Any = None) -> Any:
    """Returns `tree` with each variable's whole value in its place. Inside `run`, the replica's.

    Args:
      dtype: floating-point variables are cast to it, for mixed precision, before they are gathered.
    """

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, DVariable):
            return leaf
        return leaf.value(dtype if jax.dtypes.issubdtype(leaf.dtype, np.floating) else None)

    return jax.tree.map(value, tree)


def assign(tree: Any, values: Any) -> None:
    """Writes each variable in `tree` from the same place in `values`, or raises and writes none."""
    leaves, structure = jax.tree.flatten(tree)
    given = matching(structure, values, "values")
    pairs = [pair for pair in zip(leaves, given, strict=True) if isinstance(pair[0], DVariable)]
    if not pairs and leaves:
        raise ValueError(
            "The first argument of assign holds no variables. Call assign(variables, values)."
        )
    dvariable.update_all([v for v, _ in pairs], [x for _, x in pairs], None)


def matching(structure: Any, tree: Any, what: str) -> list[Any]:
    """What `tree` has at each leaf of `structure`."""
    try:
        return structure.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The {what} must have the structure of the variables. {error}") from None


def path_name(path: Any, prefix: str = "") -> str:
    return "/".join(filter(None, [prefix, jax.tree_util.keystr(path, simple=True, separator="/")]))


def _find_arrays(tree: Any, prefix: str) -> tuple[list[Any], Any, dict[int, str]]:
    """The leaves, the structure, and the name of each leaf that becomes a variable."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    names = {}
    for i, (path, leaf) in enumerate(pairs):
        # A float that is an attribute is a setting of some module, such as a rate of dropout.
        setting = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        if isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_) or (
            type(leaf) is float and not setting
        ):
            names[i] = path_name(path, prefix) or "variable"
    return [leaf for _, leaf in pairs], structure, names


def _made_in_place(
    strategy: Strategy, init: Callable[[], Any], trainable: bool | None, prefix: str
) -> Any:
    found = []

    def _initial_values() -> dict[int, jax.Array]:
        found.append(_find_arrays(init(), prefix))
        leaves, _, names = found[-1]
        made = {i: jax.numpy.asarray(leaves[i]) for i in names}
        for i, value in made.items():
            if layout := layout_for(strategy, names[i], value, trainable):
                made[i] = arrays.relayout(value, layout)
        return made

    made = Function(_initial_values)()
    leaves, structure, _ = found[-1]
    return structure.unflatten([made.get(i, leaf) for i, leaf in enumerate(leaves)])
