"""Makes `lax.psum(len(rows))` a true sum where the replicas have unequal rows.

JAX takes a constant to be equal on all replicas, and multiplies it by their number as it traces.
That leaves no equation to replace, so its function is wrapped. All other calls pass through.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax._src.lax import parallel

from xla_py.collectives import ops
from xla_py.tracing import frames


@functools.cache
def install() -> None:
    original = parallel._psum

    def psum(x: Any, axes: Any, **options: Any) -> Any:
        replica = frames.replica()
        if (
            replica
            and axes in (replica.axis, (replica.axis,))
            and not isinstance(x, jax.core.Tracer)
            and len(set(replica.survey(np.asarray(x).tobytes()))) > 1
        ):
            return ops.all_reduce(x)
        return original(x, axes, **options)

    parallel._psum = psum  # type: ignore[assignment]
