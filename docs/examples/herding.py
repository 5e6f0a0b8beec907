"""iCaRL's herding (Rebuffi et al., 2017): choosing what the memory keeps from features."""

import jax
import jax.numpy as jnp

from jaxcl.methods import Admission, CrossEntropy, Method, NearestMean, Needs, Part, unit


class Herding(Part):
    """Rank a class's examples so that the mean of the first k is near the mean of all."""

    needs = Needs(boundaries=True)

    def admit(self, context, rows, own):
        features = unit(context.predict(context.student, rows.x).features)
        member = jax.nn.one_hot(rows.y, len(context.seen)) * rows.valid[:, None]
        means = member.T @ features / jnp.maximum(member.sum(0), 1)[:, None]

        def choose_one_of_each_class(k, rank):
            sums = (member * (rank < k)[:, None]).T @ features
            distance = (((sums[rows.y] + features) / (k + 1) - means[rows.y]) ** 2).sum(1)
            candidate = (member > 0) & (rank >= k)[:, None]
            best = jnp.where(candidate, distance[:, None], jnp.inf).argmin(0)
            return rank.at[best].min(jnp.where(candidate.any(0), k, jnp.inf))

        most = jnp.minimum(context.capacity, member.sum(0).max().astype(int))
        unranked = jnp.full(len(rows.y), jnp.inf)
        return Admission(rank=jax.lax.fori_loop(0, most, choose_one_of_each_class, unranked))


METHOD = Method([CrossEntropy(), Herding(), NearestMean()])
