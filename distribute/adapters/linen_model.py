"""The adapter for Flax Linen."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn

from distribute.adapters import rows
from distribute.adapters.model import Arguments, Model


class LinenModel(Model):
    """Pass the module's own switch, such as `train=True`, to `apply` and to `predict`.

    What the module sows is not state. `apply(..., mutable=["losses"])` returns it after the
    outputs, as Linen does.

    Args:
      variables: what `module.init` returned. `unwrap` returns the same form.
      rngs: the names of the random streams that the module draws from.
    """

    def __init__(
        self,
        module: nn.Module,
        variables: Mapping[str, Any],
        *,
        seed: int = 0,
        rngs: Sequence[str] = ("dropout",),
    ) -> None:
        if "params" not in variables:
            raise ValueError(
                f"Expected a 'params' collection, got {list(variables)}. Pass all that "
                "module.init returned."
            )
        self._module, self._rngs = module, [rngs] if isinstance(rngs, str) else list(rngs)
        state = dict(variables)
        super().__init__(state.pop("params"), state, seed)

    def _train(self, params: Any, state: Any, key: jax.Array, row: Arguments) -> tuple[Any, Any]:
        rngs = dict(zip(self._rngs, jax.random.split(key, len(self._rngs)), strict=True))
        args, kwargs = row[0], dict(row[1])
        wanted = kwargs.pop("mutable", [])
        wanted = [wanted] if isinstance(wanted, str) else wanted
        if not isinstance(wanted, list | tuple):
            raise ValueError(f"mutable must name the collections to return, got {wanted!r}.")
        with nn.intercept_methods(_intercept):
            outputs, new = self._module.apply(
                self._assemble(params, state), *args, rngs=rngs, mutable=[*state, *wanted], **kwargs
            )
        kept, sown = _without_sown(state, new)
        if wanted:
            outputs = outputs, {name: sown.get(name, {}) for name in wanted}
        return outputs, jax.tree.structure(state).unflatten(jax.tree.leaves(kept))

    def _infer(self, params: Any, state: Any, batch: Arguments) -> Any:
        return self._module.apply(self._assemble(params, state), *batch[0], **batch[1])

    def _assemble(self, params: Any, state: Any) -> dict[str, Any]:
        return {"params": params, **state}


def _without_sown(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[Any, Any]:
    """Splits `new` into the variables of `old`, and what this pass has added to them."""
    kept, sown = {}, {}
    for name, value in new.items():
        before = old.get(name)
        if name not in old:
            sown[name] = value
        elif isinstance(before, Mapping):
            kept[name], added = _without_sown(before, value)
            sown |= {name: added} if added else {}
        elif isinstance(before, tuple | list) and len(value) > len(before):
            kept[name], sown[name] = before, value[len(before) :]
        else:
            kept[name] = value
    return kept, sown


def _intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    # Going by the function leaves a subclass its own __call__, and catches its call of super().
    if inspect.unwrap(context.orig_method.func) is not inspect.unwrap(nn.BatchNorm.__call__):
        return proceed(*args, **kwargs)
    return _batch_norm(context.module, proceed, *args, **kwargs)


def _batch_norm(
    layer: nn.BatchNorm,
    proceed: Callable[..., Any],
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: Any = None,
) -> Any:
    if nn.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return proceed(x, use_running_average, mask=mask)
    moments = rows.moments(x, rows.other_axes(x, layer.axis), mask)
    statistics = dict(zip(("mean", "var"), moments, strict=True))
    for name, value in statistics.items():
        old: Any = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, layer.momentum * old + (1 - layer.momentum) * value)
    # Flax does the rest, given the batch's statistics as if they were running averages.
    settings: Any = {
        field.name: getattr(layer, field.name) for field in dataclasses.fields(nn.BatchNorm)
    }
    frozen = nn.BatchNorm(**settings | {"use_running_average": True, "parent": None})
    return frozen.apply({**layer.variables, "batch_stats": statistics}, x)
