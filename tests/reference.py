"""All but AR1*, on an MLP in float64 NumPy with gradients by hand, from the manual.

The memory keeps everything and replays all of it, so no random choice has to be shared.
"""

import collections

import numpy as np

RAR_REPEATS = 2


def softmax(logits, classes):
    result = np.zeros_like(logits)
    exponentials = np.exp(logits[:, classes] - logits[:, classes].max(1, keepdims=True))
    result[:, classes] = exponentials / exponentials.sum(1, keepdims=True)
    return result


def forward(weights, x):
    w1, b1, w2, b2, w3, b3 = weights
    first = np.maximum(x @ w1 + b1, 0)
    second = np.maximum(first @ w2 + b2, 0)
    return first, second, second @ w3 + b3


def backward(weights, x, d_logits):
    first, second, _ = forward(weights, x)
    d_second = d_logits @ weights[4].T * (second > 0)
    d_first = d_second @ weights[2].T * (first > 0)
    layers = (x, d_first), (first, d_second), (second, d_logits)
    return [gradient for a, d in layers for gradient in (a.T @ d, d.sum(0))]


def unit(a):
    return a / np.maximum(np.linalg.norm(a, axis=-1, keepdims=True), 1e-12)


def dot(a, b):
    return sum((one * other).sum() for one, other in zip(a, b, strict=True))


class Learner:
    def __init__(self, method, weights, config):
        self.method, self.config = method, config
        self.weights = self.ema = self.snapshot = self.anchor = weights
        self.velocity, self.fisher = [0] * 6, [0] * 6
        self.seen, self.known, self.memory, self.steps = [], [], [], 0
        self.stored_logits = []
        self.means, self.mass, self.covariance = [{}, {}], [{}, {}], [0, 0]  # Student and EMA.
        self.repeats = RAR_REPEATS if method == "rar" else 1
        self.stores_early = method in ("er_ace", "derpp", "stable")
        recipe = config.recipes.get(method)
        self.nearest_mean = bool(recipe and recipe.nearest_mean)

    def head(self):
        return self.seen if self.config.model.mask_unseen else list(range(len(self.weights[-1])))

    def step(self, x, y, new):
        self.x, self.y, self.seen = x, y, sorted({*self.seen, *y[new]})
        old = [] if self.method in ("finetune", "joint", "ewc") else self.memory
        x, y, is_new = x[[*new, *old]], y[[*new, *old]], np.arange(len(new) + len(old)) < len(new)
        _, features, logits = forward(self.weights, x)
        loss, d_logits = self.cross_entropy(logits, y, is_new)
        d_new = d_logits * is_new[:, None]
        extra, d_extra = self.on_logits(x, logits, is_new)
        plastic = backward(self.weights, x, d_new)
        stable = backward(self.weights, x, d_logits - d_new + d_extra)
        if self.method == "ewc":
            moved = [w - a for w, a in zip(self.weights, self.anchor, strict=True)]
            pull = [10 * f * d for f, d in zip(self.fisher, moved, strict=True)]
            extra, stable = dot(pull, moved), [2 * each for each in pull]
        norms = np.sqrt([dot(plastic, plastic), dot(stable, stable)])
        self.balance = *norms, dot(plastic, stable) / norms.prod() if norms.all() else np.nan
        if self.method == "er_clip":
            plastic = [g * min(1, 0.3 / norms[0]) for g in plastic]
        if self.method == "agem":
            conflict = min(0, dot(plastic, stable))
            stable = [-conflict / norms[1] ** 2 * r if conflict else 0 for r in stable]
        self.track(x, y, is_new, features)
        self.update([a + b for a, b in zip(plastic, stable, strict=True)])
        stream = self.config.stream
        if self.steps % (self.repeats * (stream.epochs if stream.online else 1)) == 0:
            self.stored_logits += list(logits[is_new])
            if stream.online or self.stores_early:
                self.consolidate(new)
            elif self.method == "er_mt_ed":
                self.known = self.seen
        return loss + extra

    def cross_entropy(self, logits, y, is_new):
        p, sizes = softmax(logits, self.head()), np.where(is_new, is_new.sum(), (~is_new).sum())
        share = 1 / self.counts[y] if self.method == "er_class_weight" else np.ones(len(y))
        share /= share.sum()
        if self.method == "er_ace":
            p[is_new] = softmax(logits[is_new], np.unique(y[is_new]))
            share = 1 / sizes / (1 if is_new.all() else 2)
        if self.method in ("derpp", "agem"):
            share = np.where(is_new | (self.method == "agem"), 1, 0.5) / sizes
        d_logits = (p - np.eye(p.shape[1])[y]) * share[:, None]
        return -share @ np.log(p[range(len(y)), y]), d_logits

    def on_logits(self, x, logits, is_new):
        """A further loss, and its gradient."""
        if self.method in ("er_lwf", "er_ed", "er_mt_ed", "stable") and self.known:
            t, n = 2 if self.method == "er_lwf" else 1, len(x)
            teacher = self.snapshot if self.method in ("er_lwf", "er_ed") else self.ema
            q = softmax(forward(teacher, x)[2] / t, self.known)
            p = softmax(logits / t, self.known if self.method == "er_lwf" else self.head())
            return -(q[:, self.known] * np.log(p[:, self.known])).sum() / n, (p - q) / t / n
        if self.method == "derpp" and self.memory:
            error = logits - np.vstack([logits[is_new], *self.stored_logits])
            count = error[~is_new].size
            return 0.1 * (error**2).sum() / count, 0.2 * error / count
        return 0, 0

    def track(self, x, y, is_new, features):
        """What the fitted heads keep, for each model in its own features."""
        idle = self.method in ("er_mt_ed", "stable") and not self.known
        for model, own in enumerate([features, features if idle else forward(self.ema, x)[1]]):
            f, means, mass = unit(own), self.means[model], self.mass[model]
            if self.method != "stable":
                means |= {c: f[y == c].mean(0) for c in set(y)}
                continue
            for c in set(y):
                rows = f[(y == c) & ~is_new] if c in y[~is_new] else f[y == c]
                earlier = min(mass.get(c, 0), 45)
                mass[c] = earlier + len(rows)
                means[c] = (earlier * means.get(c, 0) + rows.sum(0)) / mass[c]
            residuals = f - [means[c] for c in y]
            batch = residuals.T @ residuals / len(y)
            self.covariance[model] = 0.95 * self.covariance[model] + 0.05 * batch

    def update(self, gradient):
        sgd = self.config.optimizer
        self.velocity = [
            sgd.momentum * v + g + sgd.weight_decay * w
            for v, g, w in zip(self.velocity, gradient, self.weights, strict=True)
        ]
        pairs = zip(self.weights, self.velocity, strict=True)
        self.weights = [w - sgd.learning_rate * v for w, v in pairs]
        m = 0.9 if self.steps < 100 else 0.99
        self.ema = [m * e + (1 - m) * w for e, w in zip(self.ema, self.weights, strict=True)]
        self.steps += 1

    def scores(self, model, x):
        weights, means = (self.weights, self.ema)[model], self.means[model]
        _, features, logits = forward(weights, x)
        if self.nearest_mean:
            stored, y = unit(forward(weights, self.x[self.memory])[1]), self.y[self.memory]
            means = means | {c: stored[y == c].mean(0) for c in set(y)}
            for c, mean in means.items():
                logits[:, c] = -np.linalg.norm(unit(features) - unit(mean), axis=1)
        if self.method == "stable":
            values, vectors = np.linalg.eigh(self.covariance[model])
            whiten = vectors / np.sqrt(0.5 * values + 0.5 * values.mean())
            centre = np.mean(list(means.values()), 0)
            for c, mean in means.items():
                logits[:, c] = (unit(features) - centre) @ whiten @ unit((mean - centre) @ whiten)
        return logits

    def consolidate(self, rows):
        self.memory, self.snapshot, self.known = [*self.memory, *rows], self.weights, self.seen

    def end_task(self, rows):
        if not self.config.stream.online:
            if self.method == "ewc":
                for row in rows:
                    x = self.x[[row]]
                    d_logits = softmax(forward(self.weights, x)[2], self.head())
                    d_logits[0, self.y[row]] -= 1
                    pairs = zip(self.fisher, backward(self.weights, x, d_logits), strict=True)
                    self.fisher = [f + g**2 / len(rows) for f, g in pairs]
                self.anchor = self.weights
            self.consolidate([] if self.stores_early else rows)
            if self.config.optimizer.reset:
                self.velocity = [0] * 6

    def hits(self, x, y, rivals):
        """[student and EMA, rows] `rivals` has the classes that each row may be taken for."""
        allowed = rivals & np.isin(range(rivals.shape[1]), self.head())
        logits = [self.scores(model, x) for model in (0, 1)]
        return (np.where(allowed, logits, -np.inf).argmax(-1) == y) & allowed.any(1)


def simulate(method, params, config, stream):
    """What a `Trace` should hold, by its fields' names. Accuracies have the two models first."""
    data, names = stream.dataset, ("first", "second", "head")
    weights = [np.float64(params[layer][kind]) for layer in names for kind in ("kernel", "bias")]
    learner, (mean, std) = Learner(method, weights, config), data.normalisation
    x, x_test = (
        ((s.x[:] - mean[0]) / std[0]).reshape(len(s.y), -1) for s in (data.train, data.test)
    )
    trace = collections.defaultdict(list)

    def score(prefix, x, split, rows, task):
        y, by_domain = split.y[rows], config.stream.by_domain
        in_task = stream.task_cells[:, y + (split.domain[rows] * data.classes if by_domain else 0)]
        in_task[task + 1 :] = False
        rivals = np.ones((len(y), data.classes), bool)
        if config.evaluation.task_incremental:
            rivals = stream.task_cells[in_task.argmax(0)]
        hits = learner.hits(x[rows], y, rivals)
        in_class = (y == np.arange(data.classes)[:, None]) & in_task.any(0)
        for name, sets in ("accuracy", in_task), ("class_accuracy", in_class):
            means = [hits[:, own].mean(1) if own.any() else [np.nan] * 2 for own in sets]
            trace[prefix + name].append(np.transpose(means))

    for task in range(stream.tasks):
        rows = stream.rows(task)
        if method == "joint":
            rows = np.sort([*learner.memory, *rows])
        learner.counts = np.bincount(data.train.y[[*learner.memory, *rows]])
        batches = stream.batches(task, rows)
        steps = [new[valid] for new, valid in zip(batches.index, batches.valid, strict=True)]
        for step in range(1, len(steps) * learner.repeats + 1):
            trace["loss"].append(
                learner.step(x, data.train.y, steps[(step - 1) // learner.repeats])
            )
            trace["balance"].append(learner.balance)
            if step == len(steps) * learner.repeats:
                learner.end_task(stream.rows(task))
            score("", x, data.train, stream.probe, task)
        score("test_", x_test, data.test, np.arange(len(x_test)), task)
        own = np.flatnonzero(stream.task_cells[task, : data.classes])
        logits = forward(learner.weights, x_test[np.isin(data.test.y, own)])[2]
        trace["logits"].append([logits[:, np.setdiff1d(learner.seen, own)], logits[:, own]])
    return {
        name: np.stack(values, 1) if "accuracy" in name else values
        for name, values in trace.items()
    }


def random_lda(x, y, probe, projection, weights=None, ridge=0.3):
    """The scores [probe rows, sorted classes] of all the rows at once."""

    def features(rows):
        lifted = np.column_stack([rows, np.full(len(rows), np.sqrt(rows.shape[1]) / 2)])
        return np.maximum(unit(np.float64(lifted)) @ np.float64(projection), 0)

    h, (classes, y) = features(x), np.unique(y, return_inverse=True)
    weights = np.ones(len(y)) if weights is None else weights
    means = np.stack([np.average(h[y == c], 0, weights[y == c]) for c in range(len(classes))])
    residuals = h - means[y]
    d = (means - means.mean(0)).T
    solved = np.linalg.solve((residuals.T * weights) @ residuals + ridge * np.eye(len(d)), d)
    lengths = np.sqrt((d * solved).sum(0))
    return (features(probe) - means.mean(0)) @ solved / lengths * weights.sum() * lengths.mean()
