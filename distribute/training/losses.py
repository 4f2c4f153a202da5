"""Losses whose sum over the replicas is what one device would compute."""

from typing import Any

import jax
import jax.numpy as jnp

from distribute import combining, weighting
from xla_py.collectives import ops
from xla_py.rows import copies


def compute_average_loss(
    per_example_loss: Any,
    sample_weight: Any = None,
    global_batch_size: Any = None,
    *,
    count: Any = None,
) -> jax.Array:
    """Returns this replica's share of the global mean loss. The shares add up to that mean.

    It sums `per_example_loss` over every axis, and divides by the rows of all replicas.

    Args:
      sample_weight: multiplies the losses, and leaves the divisor alone.
      global_batch_size: a fixed divisor, in place of the real number of rows.
      count: this replica's number of whatever the mean is over, such as tokens. The divisor is then
        its sum over the replicas. If that is zero, so is the loss.
    """
    losses = combining.widened(per_example_loss)
    if global_batch_size is not None:
        if count is not None:
            raise ValueError("Pass either global_batch_size or count: each one sets the divisor.")
        divisor = _scalar("global_batch_size", global_batch_size)
    elif count is not None:
        divisor = global_count(count)
    elif losses.ndim == 0:
        raise ValueError(
            "per_example_loss is a scalar, but must have a loss for each row. Leave out the mean "
            "that made it, or pass a sum together with count=."
        )
    else:
        divisor = combining.total_size(len(losses))
    if sample_weight is not None:
        weights = weighting.aligned(sample_weight, losses, "sample_weight")
        losses = weighting.weighted(losses, weights)
    is_positive = type(divisor) is int and divisor > 0
    safe = divisor if is_positive else jnp.where(divisor > 0, divisor, 1)
    if global_batch_size is None:  # That one may be any number, such as this replica's rows.
        safe = ops.divisor(safe, ops.TOTAL if count is None else ops.COUNT)
    return losses.sum() / safe if is_positive else jnp.where(divisor > 0, losses.sum() / safe, 0)


def scale_regularization_loss(regularization_loss: Any) -> jax.Array:
    """This replica's share of a loss that every replica computes, so that it counts once."""
    copies.require_once(
        regularization_loss,
        "scale_regularization_loss got a Keras model's losses, which come once for each row. Add "
        "them to each row's loss, or pass them to compute_average_loss.",
    )
    replicas = ops.divisor(combining.num_active(), ops.REPLICAS)
    return jnp.sum(jnp.asarray(regularization_loss)) / replicas


def global_count(count: Any) -> jax.Array:
    """The sum over the replicas of a count that the user passed."""
    own = jax.lax.stop_gradient(combining.widened(_scalar("count", count)))
    return combining.total(own)


def _scalar(name: str, value: Any) -> Any:
    if jnp.ndim(value):
        raise ValueError(f"{name} must be a scalar, got shape {jnp.shape(value)}. Pass its sum.")
    if not isinstance(value, jax.Array) and value < 0:
        raise ValueError(f"{name} cannot be negative, got {value}.")
    return value
