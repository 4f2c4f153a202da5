"""The decompositions by XLA's own solvers, with the same guarantees as the CPU kernels.

They serve GPUs, TPUs and XLA_PY_RUNTIME=stock.
"""

import jax
import jax.numpy as jnp
from jax import lax


def indices(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Row and column numbers that broadcast against the matrices `x`."""
    i, j = jnp.indices((1,) * (x.ndim - 2) + x.shape[-2:], jnp.int32, sparse=True)[-2:]
    return i, j


def guard(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns matrices that are safe for a solver, and for each the factor that restores its scale.

    A matrix that is not finite, which can make a solver loop for ever, becomes zero. Its factor is
    NaN. The factors have shape [..., 1, 1].
    """
    limits = jnp.finfo(a.dtype)
    size = jnp.maximum(abs(a.real), abs(a.imag)) if jnp.iscomplexobj(a) else abs(a)
    # A maximum across devices can lose a NaN, but not an infinity.
    largest = jnp.where(jnp.isnan(size), jnp.inf, size).max((-2, -1), keepdims=True)
    small = 2.0 ** (-limits.maxexp // 2)
    factor = jnp.ones_like(largest)
    factor = jnp.where(largest < small, small, factor)
    factor = jnp.where(largest > limits.max / 256, 256, factor)
    finite = jnp.isfinite(largest)
    safe = jnp.where(finite, a * (1 / factor).astype(a.dtype), 0)
    return safe, jnp.where(finite, factor, jnp.nan)


def leading(rows: jax.Array) -> jax.Array:
    """True at the first of the largest entries of each row."""
    size = abs(rows) ** 2
    large = size >= size.max(-1, keepdims=True) * (63 / 64)
    return indices(rows)[1] == lax.argmax(large, rows.ndim - 1, jnp.int32)[..., None]


def phases(rows: jax.Array) -> jax.Array:
    """The unit number for each row that makes its leading entry positive."""
    return jnp.sign(jnp.where(leading(rows), rows, 0).sum(-1, keepdims=True)).conj()


def lu(a: jax.Array) -> tuple[jax.Array, ...]:
    a, factor = guard(a)
    packed, pivots, permutation = lax.linalg.lu(a)
    i, j = indices(packed)
    packed = jnp.where((i <= j) | jnp.isnan(factor), packed * factor.astype(a.dtype), packed)
    return packed, pivots, permutation


def unpack(packed: jax.Array, permutation: jax.Array) -> tuple[jax.Array, ...]:
    """Returns p, l and u."""
    m, n = packed.shape[-2:]
    # The corner is an entry of the input, so it is NaN only if the whole matrix was refused.
    zero = jnp.where(jnp.isnan(packed[..., :1, :1]).any((-2, -1), keepdims=True), jnp.nan, 0)
    zero = zero.astype(packed.real.dtype)
    i, j = indices(packed)
    lower = jnp.where(i > j, packed, jnp.where(i == j, zero + 1, zero).astype(packed.dtype))
    upper = jnp.where(i > j, zero.astype(packed.dtype), packed)
    p = jnp.where(permutation[..., None, :] == i, zero + 1, zero)
    return p, lower[..., : min(m, n)], upper[..., : min(m, n), :]


def plu(a: jax.Array) -> tuple[jax.Array, ...]:
    packed, pivots, permutation = lu(a)
    return *unpack(packed, permutation), pivots, permutation


def eigh(a: jax.Array) -> tuple[jax.Array, ...]:
    a, factor = guard(a)
    v, w = lax.linalg.eigh(a)
    return w * factor[..., 0], v * _nan_unless_finite(phases(v.mT).mT, factor)


def svd(a: jax.Array, *, full_matrices: bool, compute_uv: bool) -> tuple[jax.Array, ...]:
    a, factor = guard(a)
    if not compute_uv:
        return (lax.linalg.svd(a, full_matrices=False, compute_uv=False) * factor[..., 0],)
    wide = a.shape[-2] < a.shape[-1]
    u, s, vh = lax.linalg.svd(a.mT if wide else a, full_matrices=full_matrices)
    phase = phases(vh)
    spare = [(0, 0)] * (a.ndim - 1) + [(0, u.shape[-1] - s.shape[-1])]
    u *= _nan_unless_finite(jnp.pad(phase.mT.conj(), spare, constant_values=1), factor)
    vh *= _nan_unless_finite(phase, factor)
    return s * factor[..., 0], *((vh.mT, u.mT) if wide else (u, vh))


def _nan_unless_finite(x: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(factor), jnp.nan, x)
