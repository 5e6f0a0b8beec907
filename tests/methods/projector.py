"""An experiment file with a part that has parameters of its own, and reads a teacher."""

import jax
import jax.numpy as jnp

import jaxcl
from jaxcl.methods import CrossEntropy, Method, Part, Snapshot, Terms, static


class Projector(Part):
    """Features may move, as long as a small network can map them back to the teacher's."""

    weight: float = 1.0
    hidden: int = static(default=64)

    def params(self, setup):
        down = jax.random.normal(setup.key, (setup.features, self.hidden)) / setup.features**0.5
        return {"down": down, "up": jnp.zeros((self.hidden, setup.features))}

    def error(self, forward):
        f, p = forward.features, forward.own_params
        projected = f + jax.nn.relu(f @ p["down"]) @ p["up"]
        return forward.known.any() * forward.mean(
            ((projected - forward.teacher_features) ** 2).mean(-1)
        )

    def loss(self, forward, own):
        return Terms(stability=self.weight * self.error(forward))

    def log(self, forward, own):
        return {"error": self.error(forward)}


def get_config():
    mine = Method([CrossEntropy(), Projector()], teacher=Snapshot())
    return jaxcl.load_config("digits", {"recipes.projected": mine, "methods": "projected"})
