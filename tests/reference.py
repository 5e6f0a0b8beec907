"""The six methods on an MLP in float64 NumPy, with gradients by hand, written from the manual.

The memory keeps everything and replays all of it, so no random choice has to be shared.
"""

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
        rows = [*new, *(self.memory if self.method != "finetune" else [])]
        x, y, n = x[rows], y[rows], len(rows)
        logits = forward(self.weights, x)[2]
        p = softmax(logits, self.head())
        loss = -np.log(p[range(n), y]).mean()
        d_logits = (p - np.eye(p.shape[1])[y]) / n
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

    def class_accuracy(self, x, y, classes_started):
        """[student and EMA, classes]"""
        result = np.full((2, len(self.weights[-1])), np.nan)
        for model, weights in enumerate((self.weights, self.ema)):
            predicted = softmax(forward(weights, x)[2], self.head()).argmax(1)
            for label in classes_started:
                result[model, label] = np.mean(predicted[y == label] == label)
        return result


def simulate(method, params, config, stream, seed):
    """The losses, and class accuracies on the probe after each step and on the test set."""
    (x, y), (x_test, y_test) = stream.dataset.train, stream.dataset.test
    x, x_test = (((a - x.mean()) / x.std()).reshape(len(a), -1) for a in (x, x_test))
    names = [(layer, kind) for layer in ("first", "second", "head") for kind in ("kernel", "bias")]
    learner = Learner(method, [np.float64(params[a][b]) for a, b in names], config)
    probe, losses, on_probe, on_test = stream.probe(seed), [], [], []
    for task in range(stream.tasks):
        rows, started = stream.rows(task, probe), (stream.order or range(6))[: 2 * (task + 1)]
        for new, valid in zip(stream.index(seed, task, rows), stream.valid(task), strict=True):
            losses.append(learner.step(x, y, new[valid]))
            on_probe.append(learner.class_accuracy(x[probe], y[probe], started))
        on_test.append(learner.class_accuracy(x_test, y_test, started))
        learner.end_task(rows)
    return np.array(losses), np.array(on_probe), np.array(on_test)
