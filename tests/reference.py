"""All but AR1*, on an MLP in float64 NumPy with gradients by hand, from the manual.

The memory keeps everything and replays all of it, so no random choice has to be shared.
"""

import collections

import numpy as np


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


class Learner:
    def __init__(self, method, weights, config):
        self.method, self.config = method, config
        self.weights = self.ema = self.snapshot = weights
        self.velocity = [0] * 6
        self.seen, self.known, self.memory, self.steps = [], [], [], 0

    def head(self):
        return self.seen if self.config.model.mask_unseen else list(range(len(self.weights[-1])))

    def step(self, x, y, new):
        self.seen = sorted({*self.seen, *y[new]})
        rows = [*new, *(self.memory if self.method.startswith("er") else [])]
        x, y, n = x[rows], y[rows], len(rows)
        logits = forward(self.weights, x)[2]
        p = softmax(logits, self.head())
        share = 1 / self.counts[y] if self.method == "er_class_weight" else np.ones(n)
        loss = -np.average(np.log(p[range(n), y]), weights=share)
        d_logits = (p - np.eye(p.shape[1])[y]) * (share / share.sum())[:, None]
        d_new = d_logits * (np.arange(n) < len(new))[:, None]
        d_rest = d_logits - d_new
        if self.method in ("er_lwf", "er_ed", "er_mt_ed") and self.known:
            t = 2 if self.method == "er_lwf" else 1
            teacher = self.ema if self.method == "er_mt_ed" else self.snapshot
            q = softmax(forward(teacher, x)[2] / t, self.known)
            p = softmax(logits / t, self.known if self.method == "er_lwf" else self.head())
            loss -= (q[:, self.known] * np.log(p[:, self.known])).sum() / n
            d_rest = d_rest + (p - q) / t / n
        plastic, stable = backward(self.weights, x, d_new), backward(self.weights, x, d_rest)
        if self.method == "er_clip":
            norm = np.sqrt(sum((g**2).sum() for g in plastic))
            plastic = [g * min(1, 0.3 / norm) for g in plastic]
        sgd = self.config.optimizer
        self.velocity = [
            sgd.momentum * v + a + b + sgd.weight_decay * w
            for v, a, b, w in zip(self.velocity, plastic, stable, self.weights, strict=True)
        ]
        pairs = zip(self.weights, self.velocity, strict=True)
        self.weights = [w - sgd.learning_rate * v for w, v in pairs]
        m = 0.9 if self.steps < 100 else 0.99
        self.ema = [m * e + (1 - m) * w for e, w in zip(self.ema, self.weights, strict=True)]
        self.steps += 1
        if not self.config.stream.online and self.method == "er_mt_ed":
            self.known = self.seen
        if self.config.stream.online and self.steps % self.config.stream.epochs == 0:
            self.consolidate(new)
        return loss

    def consolidate(self, rows):
        self.memory, self.snapshot, self.known = [*self.memory, *rows], self.weights, self.seen

    def end_task(self, rows):
        if not self.config.stream.online:
            self.consolidate(rows)
            if self.config.optimizer.reset:
                self.velocity = [0] * 6

    def hits(self, x, y, rivals):
        """[student and EMA, rows] `rivals` has the classes that each row may be taken for."""
        allowed = rivals & np.isin(range(rivals.shape[1]), self.head())
        logits = [forward(weights, x)[2] for weights in (self.weights, self.ema)]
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
        for new, valid in zip(batches.index, batches.valid, strict=True):
            trace["loss"].append(learner.step(x, data.train.y, new[valid]))
            score("", x, data.train, stream.probe, task)
        score("test_", x_test, data.test, np.arange(len(x_test)), task)
        learner.end_task(stream.rows(task))
    return {
        name: np.stack(values, 1 if "accuracy" in name else 0) for name, values in trace.items()
    }
