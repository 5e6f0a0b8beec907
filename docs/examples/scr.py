"""Supervised contrastive replay (Mai et al., 2021): a loss that runs the network again."""

import jax
import jax.numpy as jnp

from jaxcl.config import Augmentation
from jaxcl.methods import Method, NearestMean, Part, Terms, static, unit

VIEWS = Augmentation(resized_crop=0.2, flip=True, color_jitter=0.4, grayscale=0.2)


class Contrast(Part):
    """Pull the views of one class together, and push all others apart."""

    temperature: float = 0.07
    views: Augmentation = static(default=VIEWS)

    def params(self, setup):
        size, (first, second) = setup.features, jax.random.split(setup.key)
        init = jax.nn.initializers.lecun_uniform()
        return {"hidden": init(first, (size, size)), "out": init(second, (size, 128))}

    def loss(self, forward, own):
        second_view = forward.apply(self.views.apply(forward.key, forward.x))
        features = jnp.concatenate([forward.features, second_view.features])
        u = unit(jax.nn.relu(features @ forward.own_params["hidden"]) @ forward.own_params["out"])
        y, valid = jnp.tile(forward.y, 2), jnp.tile(forward.valid, 2)
        others = valid & ~jnp.eye(len(y), dtype=bool)
        log_p = jax.nn.log_softmax(jnp.where(others, u @ u.T / self.temperature, -1e30))
        positive = others & (y == y[:, None])
        losses = -jnp.where(positive, log_p, 0).sum(1) / jnp.maximum(positive.sum(1), 1)
        replays = (forward.valid & forward.replayed).any()  # Until then there is no update.
        return Terms(replays * forward.mean(losses.reshape(2, -1).mean(0)))


METHOD = Method([Contrast(), NearestMean()])
