"""A user's experiment file, with all that the release of format 5 let one write."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxcl
from jaxcl.methods import CrossEntropy, MeanTeacher, Method, Part, Snapshot, Terms, static


class Smoothed(CrossEntropy):
    def loss(self, forward, own):
        terms = super().loss(forward, own)
        return Terms(0.9 * terms.plasticity, terms.stability)


class Everything(Part):
    """It has each of the nine hooks, and helpers whose names later releases gave to hooks."""

    weight: float = 0.1
    hidden: int = static(default=3)

    def params(self, setup):
        return jax.random.normal(setup.key, (setup.features, self.hidden))

    def init(self, setup):
        return {"mean": jnp.zeros(setup.classes), "moved": jax.random.uniform(setup.key)}

    def choose(self, context, new, count, own):
        slots, valid = context.draw(count)
        return slots[::-1], valid[::-1]

    def transform_batch(self, features, projection):
        return jnp.tanh(features @ projection)

    def eval_weights(self, a, b, own):
        return self.weight * own["moved"] * ((a - b) ** 2).mean(-1)

    def loss(self, forward, own):
        ours = self.transform_batch(forward.features, forward.own_params)
        theirs = self.transform_batch(forward.teacher_features, forward.own_params)
        noise = 0.01 * jax.random.normal(forward.key, forward.logits.shape)
        drift = ((forward.logits + noise - forward.note - own["mean"]) ** 2).mean(-1)
        return Terms(
            forward.mean(self.eval_weights(ours, theirs, own)),
            self.weight * forward.mean(drift, forward.replayed),
        )

    def log(self, forward, own):
        return {"moved": own["moved"]}

    def gradients(self, gradients, own):
        return gradients.replace(stability=optax.tree.scale(0.5, gradients.stability))

    def after_step(self, update, own):
        step = optax.tree.sub(update.after, update.forward.params)
        return own | {"moved": own["moved"] + optax.tree.norm(step)}

    def note(self, output):
        return output.logits

    def end_task(self, context, rows, own):
        logits = context.predict(context.student, rows.x).logits
        noise = 0.01 * jax.random.normal(context.key, own["mean"].shape)
        return own | {"mean": (logits * rows.valid[:, None]).sum(0) / rows.valid.sum() + noise}


class Small(nnx.Module):
    def __init__(self, classes, rngs):
        self.first, self.norm = nnx.Linear(64, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        features = jnp.tanh(self.norm(self.first(x.reshape(x.shape[0], -1))))
        return self.head(self.dropout(features)), features


def get_config():
    settings = {
        "data.classes": 6,
        "data.train_per_class": 25,
        "stream.tasks": 3,
        "stream.epochs": 2,
        "stream.batch_size": 16,
        "memory.size": 20,
        "model.network": Small,
        "model.width": None,
        "optimizer.learning_rate": 0.01,
        "optimizer.transform": lambda rate: optax.adamw(rate, weight_decay=0.01),
        "recipes.mine": Method([Smoothed(), Everything()], teacher=Snapshot()),
        "recipes.served": Method([Smoothed()], teacher=MeanTeacher(), nearest_mean=True),
        "methods": "mine,served",
        "seeds": "0",
    }
    return jaxcl.load_config("digits", settings)
