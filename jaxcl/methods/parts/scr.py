"""Supervised contrastive replay (Mai et al., 2021): a loss on two views of each example."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.methods import Context, Forward, SecondView, Setup, Terms, bounds, masked, static, unit


class Contrast(SecondView):
    """Pull the views of one class together, and push all others apart:

        mean_i  −mean_p [u_i·u_p / τ − log Σ_{a ≠ i} exp(u_i·u_a / τ)]

    u is a view's projected feature at unit length, and p are the other views with i's label.

    Attributes:
        temperature: τ.
        one_pass: Put both views through the network as one batch. They then share its batch
            statistics, and both move the running ones. Otherwise only the first view moves them.
            The second is then `augmented`'s, and `view` is not called.
    """

    name = "contrast"
    temperature: bounds.Positive = 0.07
    one_pass: bool = static(default=False, kw_only=True)

    def params(self, setup: Setup) -> dict[str, Array]:
        """Draw the projection: a hidden layer as wide as the features, and 128 outputs."""
        size = setup.feature_count("scr")
        keys = jax.random.split(setup.key, 4)
        shapes = {"w1": (size, size), "b1": (size,), "w2": (size, 128), "b2": (128,)}
        return {
            name: jax.random.uniform(key, shape, minval=-1) / size**0.5
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }

    def one_pass_view(self, context: Context, x: Array, own: None) -> Array | None:
        """Add the second view to the step's own pass, if `one_pass` is set."""
        return self.augmented(context.key, x) if self.one_pass else None

    def loss(self, forward: Forward, own: None) -> Terms:
        """Return the loss, as plasticity. It is 0 until there is something to replay."""
        if self.one_pass:
            second = forward.exposed[self.name]
        else:
            second = forward.apply(self.view(forward), first_order=True).features
        features = jnp.vstack([forward.features, second])  # type: ignore[list-item]
        p = forward.own_params
        u = unit(jax.nn.relu(features @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"])
        y = jnp.tile(forward.y, 2)
        others = jnp.tile(forward.valid, 2) & ~jnp.eye(len(y), dtype=bool)
        log_p = jax.nn.log_softmax(masked(u @ u.T / self.temperature, others))
        positive = others & (y == y[:, None])
        losses = -jnp.where(positive, log_p, 0).sum(1) / jnp.maximum(positive.sum(1), 1)
        replays = (forward.valid & forward.replayed).any()
        return Terms(replays * forward.mean(losses.reshape(2, -1).mean(0)))
