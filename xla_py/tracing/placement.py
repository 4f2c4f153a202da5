"""Moving arrays between the host and a mesh's devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dtypes
from jax._src.interpreters import pxla
from jax.sharding import NamedSharding, PartitionSpec


def is_key(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def without_keys(value: Any) -> Any:
    """The integers behind an array of random keys, or else `value` itself."""
    return jax.random.key_data(value) if is_key(value) else value


def is_tracer(value: Any) -> bool:
    return isinstance(value, core.Tracer)


def unwrapped(value: Any) -> Any:
    """The array that an object such as a variable stands for, or else `value` itself."""
    if isinstance(value, jax.Array) or not hasattr(type(value), "__jax_array__"):
        return value
    return value.__jax_array__()


def as_numpy(value: Any) -> np.ndarray:
    """A host array with the dtype that JAX would give `value`. It may share memory with it."""
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise TypeError(
            "JAX has no masked arrays. Fill the masked entries, and pass the mask apart."
        )
    array = np.asarray(value)
    if not dtypes.issubdtype(array.dtype, np.number) and array.dtype != bool:
        raise TypeError(f"Expected numbers, got {type(value).__name__} of dtype {array.dtype}.")
    dtype = dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    narrowed = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(narrowed, array):
        raise OverflowError(
            f"Got {array.dtype} values from {array.min()} to {array.max()}, which do not fit "
            f"{dtype}. Set JAX_ENABLE_X64=1 to keep 64-bit integers."
        )
    return narrowed


def as_array(value: Any, hint: Any = None) -> Any:
    """A JAX or NumPy array. A Python integer takes the dtype `hint`, if that is an integer type."""
    value = unwrapped(value)
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    if type(value) is int and hint is not None and jax.dtypes.issubdtype(hint, np.integer):
        value = np.asarray(value, hint)
    return as_numpy(value)


def from_blocks(blocks: list[Any], shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    """Joins one block for each local device. The result may share memory with the blocks."""
    # Several times as fast as jax.device_put, which matters for every batch.
    aval = _aval(shape, blocks[0].dtype, sharding)
    return pxla.batched_device_put(aval, sharding, blocks, sharding.mesh.local_devices)


@functools.lru_cache(maxsize=256)
def _aval(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> Any:
    return core.update_aval_with_sharding(core.ShapedArray(shape, dtype), sharding)


def from_host(value: Any, sharding: NamedSharding) -> jax.Array:
    """Copies to each local device its block of a value that this process has in full."""
    if is_key(value):
        data = from_host(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    array = np.asarray(value)
    indices = sharding.addressable_devices_indices_map(array.shape)
    blocks = [np.array(as_numpy(array[indices[d]]), order="C") for d in sharding.mesh.local_devices]
    return from_blocks(blocks, array.shape, sharding)


def is_local(value: Any) -> bool:
    """Whether this process can read all of `value` with no help from another."""
    if not isinstance(value, jax.Array):
        return True
    return value.is_fully_addressable or value.is_fully_replicated


def usable_on(mesh: jax.sharding.Mesh, value: Any) -> Any:
    """`value`, or a copy on each device of `mesh` if it is committed to another place."""
    if not isinstance(value, jax.Array) or is_tracer(value) or not value.committed:
        return value
    if getattr(value.sharding, "mesh", None) == mesh or not is_local(value):
        return value
    if value.is_fully_addressable and not mesh.is_multi_process:
        return jax.device_put(value, replicated(mesh))
    return from_host(value, replicated(mesh))


def replicated(mesh: jax.sharding.Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())
