"""The primitives with their derivatives. Reverse mode and higher orders follow from these."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xla_py.linalg import primitives, stock

Arrays = tuple[jax.Array, ...]
_dot = functools.partial(jnp.matmul, precision="highest")


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def _eye_like(x: jax.Array) -> jax.Array:
    return jnp.equal(*stock.indices(x))


def _diagonal(x: jax.Array) -> jax.Array:
    return jnp.where(_eye_like(x), x, 0).sum(-1)


def _inverse_gaps(values: jax.Array) -> jax.Array:
    """1 / (values[j] - values[i]) off the diagonal, and 0 on it."""
    gaps = values[..., None, :] - values[..., :, None]
    return jnp.where(_eye_like(gaps), 0, 1 / jnp.where(_eye_like(gaps), 1, gaps))


def _drift(v: jax.Array, dv: jax.Array) -> jax.Array:
    """The change of each column's phase that `dv` makes at the entry which must stay real."""
    fixed = stock.leading(lax.stop_gradient(v).mT).mT
    entry, change = (jnp.where(fixed, x, 0).sum(-2, keepdims=True) for x in (v.real, dv.imag))
    return lax.complex(jnp.zeros_like(entry), change / entry)


@jax.custom_jvp
def lu(a: jax.Array) -> Arrays:
    return tuple(primitives.lu_p.bind(a))


@lu.defjvp
def _lu_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, tuple[Any, ...]]:
    # With P A = L U, the matrix F = L^-1 P dA U^-1 is L^-1 dL below its diagonal and dU U^-1 above.
    packed, pivots, permutation = results = lu(*primals)
    m, n = packed.shape[-2:]
    k = min(m, n)
    moved = jnp.take_along_axis(tangents[0], permutation[..., None], axis=-2)
    square = packed[..., :k, :k]
    lower, upper = jnp.where(_eye_like(square), 1, jnp.tril(square)), jnp.triu(square)
    divide_left = functools.partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    divide_right = functools.partial(lax.linalg.triangular_solve, upper)

    f = divide_right(divide_left(moved[..., :k, :k]))
    d_lower, d_upper = _dot(lower, jnp.tril(f, -1)), _dot(jnp.triu(f), upper)
    d_packed = d_lower + d_upper
    if m > k:
        rest = divide_right(moved[..., k:, :] - _dot(packed[..., k:, :], d_upper))
        d_packed = jnp.concatenate([d_packed, rest], axis=-2)
    if n > k:
        rest = divide_left(moved[..., k:] - _dot(d_lower, packed[..., k:]))
        d_packed = jnp.concatenate([d_packed, rest], axis=-1)
    zero = jax.custom_derivatives.zero_from_primal
    return results, (d_packed, zero(pivots), zero(permutation))


@jax.custom_jvp
def plu(a: jax.Array) -> Arrays:
    return tuple(primitives.plu_p.bind(a)[:3])


@plu.defjvp
def _plu_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    return jax.jvp(lambda a: stock.unpack(*lu(a)[::2]), primals, tangents)


@jax.custom_jvp
def eigh(a: jax.Array) -> Arrays:
    return tuple(primitives.eigh_p.bind(a))


@eigh.defjvp
def _eigh_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    w, v = eigh(*primals)
    (da,) = tangents
    change = _dot(adjoint(v), _dot((da + adjoint(da)) / 2, v))
    dv = _dot(v, _inverse_gaps(w).astype(v.dtype) * change)
    if jnp.iscomplexobj(v):
        dv -= v * _drift(v, dv)
    return (w, v), (_diagonal(change.real), dv)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def svd(a: jax.Array, full_matrices: bool, compute_uv: bool) -> Arrays:
    return tuple(primitives.svd_p.bind(a, full_matrices=full_matrices, compute_uv=compute_uv))


@svd.defjvp
def _svd_jvp(
    full_matrices: bool, compute_uv: bool, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    (a,), (da,) = primals, tangents
    if full_matrices:
        raise NotImplementedError(
            f"The full SVD of a {a.shape[-2]} x {a.shape[-1]} matrix has no derivative, because "
            "its extra vectors are not unique. Pass full_matrices=False."
        )
    s, u, vh = svd(a, False, True)
    v = adjoint(vh)
    da_v = _dot(da, v)
    change = _dot(adjoint(u), da_v)
    ds = _diagonal(change.real)
    if not compute_uv:
        return (s,), (ds,)

    # The Hermitian part of the change turns u and v together, and the rest turns them apart.
    # Nothing is squared, so the derivative has the range of the values themselves.
    sums = s[..., None, :] + s[..., :, None]
    sums = jnp.where(_eye_like(sums) & (sums == 0), 1, sums).astype(a.dtype)
    together = (change + adjoint(change)) / 2 * _inverse_gaps(s).astype(a.dtype)
    apart = (change - adjoint(change)) / 2 / sums
    du, dv = _dot(u, together + apart), _dot(v, together - apart)
    values = s[..., None, :].astype(a.dtype)
    if a.shape[-2] > a.shape[-1]:
        du += (da_v - _dot(u, change)) / values
    if a.shape[-2] < a.shape[-1]:
        dv += (_dot(adjoint(da), u) - _dot(v, adjoint(change))) / values
    if jnp.iscomplexobj(a):
        drift = _drift(u, du) if a.shape[-2] < a.shape[-1] else _drift(v, dv)
        du, dv = du - u * drift, dv - v * drift
    return (s, u, vh), (ds, du, adjoint(dv))
