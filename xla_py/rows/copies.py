"""Keeps a value that was repeated for each row from being added up as if it came once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from xla_py.tracing import jaxprs

_REPEATED, _ONCE = "repeated for each row", "must come once: "
_PICKS = ("slice", "dynamic_slice", "gather", "unstack", "reduce_max", "reduce_min")


@dataclasses.dataclass(frozen=True)
class _Copies:
    """It holds or adds up all of `rows` copies, or else has picked one."""

    rows: int
    picked: bool = False


def repeated(x: jax.Array) -> jax.Array:
    """Returns `x`, which has a copy for each row."""
    return checkpoint_name(x, _REPEATED) if len(x) > 1 else x


def require_once(x: Any, complaint: str) -> None:
    """`check` raises `complaint` if `x` comes from copies, other than as their mean or as one."""
    checkpoint_name(jnp.asarray(x), _ONCE + complaint)


def check(jaxpr: jaxprs.Jaxpr) -> None:
    if any(eqn.params.get("name") == _REPEATED for eqn in jaxprs.walk(jaxprs.bare(jaxpr).eqns)):
        _follow(jaxpr, [None] * len(jaxprs.bare(jaxpr).invars))


def _follow(jaxpr: jaxprs.Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Each value is known as copies, as a number, or not at all."""
    env = jaxprs.Env(jaxpr, args, _number)
    for eqn in jaxprs.bare(jaxpr).eqns:
        operands = env.read(eqn.invars)
        if (body := jaxprs.called(eqn)) is not None:
            env.write(eqn.outvars, _follow(body, operands))
            continue
        for body in jaxprs.bodies(eqn):
            check(body)
        env.write(eqn.outvars, [_result(eqn, operands)] * len(eqn.outvars))
    return env.read(jaxprs.bare(jaxpr).outvars)


def _number(value: Any) -> float | None:
    plain = isinstance(value, int | float | np.ndarray | np.generic)
    return float(value) if plain and np.ndim(value) == 0 and np.isrealobj(value) else None


def _result(eqn: jaxprs.Eqn, operands: list[Any]) -> Any:
    name = eqn.primitive.name
    label = eqn.params["name"] if name == "name" else ""
    if label == _REPEATED:
        return _Copies(eqn.outvars[0].aval.size)
    found = sorted((x for x in operands if isinstance(x, _Copies)), key=lambda x: x.picked)
    if not found:
        return operands[0] if name == "convert_element_type" else None
    rows, picked = found[0].rows, found[0].picked
    if label.startswith(_ONCE) and not picked:
        raise ValueError(f"At {jaxprs.place(eqn)}, {label.removeprefix(_ONCE)}")
    factor = {"div": rows, "mul": 1 / rows}.get(name, math.nan)
    if any(isinstance(x, float) and math.isclose(x, factor, rel_tol=1e-6) for x in operands):
        return None
    if name in _PICKS and eqn.invars[0].aval.size > 1 == eqn.outvars[0].aval.size:
        return _Copies(rows, picked=True)
    return _Copies(rows, picked and len(found) == 1)
