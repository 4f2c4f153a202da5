"""How a value scales with the number of replicas.

This is dimensional analysis. A term has degree d if one device's value is about R**d times that of
one of R replicas. So a sum over the rows has degree 1, as does `len(rows)`, and a local mean has
degree 0. A sum over the replicas takes 1 off.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from xla_py.tracing import jaxprs

CONSTANT, SHARED, OWN = range(
    3
)  # What a term depends on: nothing, what all replicas hold, or more.
_MOST_TERMS = 64


class Term(NamedTuple):
    """
    Attributes:
      slack: how often it was divided by a number that equals R, and so may stand for it.
      counted: its sum over the rows was seen. Other terms of a replica's own are taken to have one.
      vouched: it was divided by one of `ops.divisor`'s.
      origin: it is an input, or a sum over the replicas, and has only been rescaled since.
    """

    degree: float = 0
    level: int = CONSTANT
    slack: int = 0
    counted: bool = False
    vouched: bool = False
    origin: Literal["input", "sum"] | None = None

    @property
    def as_share(self) -> float:
        return self.degree + (self.level == OWN and not self.counted)


@dataclasses.dataclass(frozen=True)
class Value:
    """
    Attributes:
      terms: each with the equation that lowered its degree. Zero has none.
      number: what it is, if it is a literal.
      addends: how many things other than rows were just added up to make it.
    """

    terms: dict[Term, jaxprs.Eqn | None]
    number: float | None = None
    addends: int | None = None

    @functools.cached_property
    def level(self) -> int:
        return max((term.level for term in self.terms), default=CONSTANT)

    def changed(self, change: Callable[[Term], Term], blame: jaxprs.Eqn = None) -> "Value":
        return Value({change(term): blame or old for term, old in self.terms.items()})


ZERO = Value({})


def given(own: bool, *, unknown: bool) -> Term:
    """An input of a program. One that is `unknown` may be a gradient, and is taken on trust."""
    return Term(level=OWN if own else SHARED, origin="input" if unknown else None)


def constant(value: Any) -> Value:
    if np.ndim(value) or isinstance(value, jax.Array) or np.iscomplexobj(value):
        return Value({Term(origin="input"): None})
    return Value({Term(): None}, float(value)) if value else ZERO


def summed(x: Value, rows: int, addends: int | None = None) -> Value:
    """`x` added up, over the rows to the degree `rows`, or else over a number of other things."""
    if not rows:
        return Value(x.terms, addends=addends) if addends else x
    return x.changed(lambda term: term._replace(degree=term.degree + rows, counted=rows > 0))


def power(x: Value, exponent: float, eqn: jaxprs.Eqn) -> Value:
    terms = {}
    for term, blame in x.terms.items():
        degree = (term.degree + term.slack * (term.degree < 0)) * exponent
        lowered = eqn if degree < 0 <= term.degree else blame
        terms[term._replace(degree=degree, slack=0, origin=None)] = lowered if degree < 0 else None
    return Value(terms)


def product(x: Value, y: Value, rescaled: Sequence[bool] = (False, False)) -> Value:
    """`rescaled` marks each factor that the other one, a scalar, only rescales."""
    terms = {}
    for (a, first), (b, second) in itertools.product(x.terms.items(), y.terms.items()):
        origins = [term.origin for term, kept in zip((a, b), rescaled, strict=True) if kept]
        term = Term(
            a.degree + b.degree,
            max(a.level, b.level),
            min(a.slack + b.slack, 2),
            a.counted or b.counted,
            a.vouched or b.vouched,
            next(filter(None, origins), None),
        )
        terms[term] = first or second
    return Value(dict(sorted(terms.items(), key=lambda item: item[0].degree)[:_MOST_TERMS]))


def joined(parts: Sequence[Value], others: Iterable[Value], *, guarded: bool) -> Value:
    kept = [part for part in parts if not guarded or not _is_guard(part)]
    terms = {t: blame for part in kept or parts for t, blame in part.terms.items()}
    level = max((other.level for other in others), default=CONSTANT)
    if not level:
        return Value(terms)
    return Value(terms).changed(lambda term: term._replace(level=max(term.level, level)))


def _is_guard(x: Value) -> bool:
    return all(term == Term() for term in x.terms)
