"""AR1* in float64 NumPy, with gradients by hand, written from the manual.

The network is a dense layer, batch renormalisation, ReLU and a head. Random choices are handed in.
"""

import collections

import numpy as np

from tests.reference import softmax

EPSILON = 1e-5


def proportional(rows, stored, total):
    """Each step's new rows and slots of the memory."""
    if not stored:
        rows = list(rows)
        while len(rows) % total:
            rows.append(rows[len(rows) - len(set(rows))])
        return [(rows[i : i + total], []) for i in range(0, len(rows), total)]
    n_cur = len(rows) // ((len(rows) + stored) // total)
    n_rep, slots = max(0, total - n_cur), list(range(stored))
    return [
        (rows[j * n_cur : (j + 1) * n_cur], slots[j * n_rep : (j + 1) * n_rep])
        for j in range(len(rows) // n_cur)
    ]


class Learner:
    def __init__(self, dense, classes, optimizer, method):
        self.optimizer, self.parts = optimizer, {part.name: part for part in method.parts}
        width = dense.shape[1]
        self.p = {"dense": np.float64(dense), "gamma": np.ones(width), "beta": np.zeros(width)}
        self.p["head"] = np.zeros((classes, width))
        self.mu, self.sigma = np.zeros(width), np.full(width, np.sqrt(1 + EPSILON))
        self.r_max, self.d_max, self.rate = 1.0, 0.0, 0.01
        self.velocity, self.task = collections.defaultdict(float), 0
        self.cw, self.past, self.omega_total = {}, collections.Counter(), 0.0

    def start_task(self, new, stored):
        self.cur = collections.Counter([*new, *stored])
        self.listed = [*set(new), *stored]
        if self.parts["cwr"].rule == "once":
            self.listed = list(set(self.listed))
        self.p["head"] = self.with_rows(np.zeros_like(self.p["head"]), self.cur)
        self.anchor, self.omega = self.p["dense"], 0.0
        if self.task:
            self.r_max, self.d_max, self.rate = 1.25, 0.5, self.parts["renorm"].rate

    def with_rows(self, head, classes):
        return np.array(
            [self.cw.get(c, row) if c in classes else row for c, row in enumerate(head)]
        )

    def step(self, x, y):
        p, n, sgd = self.p, len(y), self.optimizer
        a = x @ p["dense"]
        mu_b, sigma_b = a.mean(0), np.sqrt(a.var(0) + EPSILON)
        r = np.clip(sigma_b / self.sigma, 1 / self.r_max, self.r_max)
        d = np.clip((mu_b - self.mu) / self.sigma, -self.d_max, self.d_max)
        unit = (a - mu_b) / sigma_b
        h = np.maximum(p["gamma"] * (r * unit + d) + p["beta"], 0)
        q = softmax(h @ p["head"].T, slice(None))
        w = np.array([1 / self.cur[c] if "class_weights" in self.parts else 1 for c in y])
        loss = -(w * np.log(q[range(n), y])).sum() / w.sum()

        d_logits = (q - np.eye(q.shape[1])[y]) * w[:, None] / w.sum()
        d_h = d_logits @ p["head"] * (h > 0)
        d_unit = d_h * p["gamma"] * r
        d_a = (d_unit - d_unit.mean(0) - unit * (d_unit * unit).mean(0)) / sigma_b
        g = {"dense": x.T @ d_a, "gamma": (d_h * (r * unit + d)).sum(0), "beta": d_h.sum(0)}
        g["head"] = d_logits.T @ h
        si = self.parts["si"]
        pull = (si.weight or 0) * np.clip(-self.omega_total, 0, si.max_importance)
        loss += (pull * (p["dense"] - self.anchor) ** 2).sum() / 2
        g["dense"] = g["dense"] + pull * (p["dense"] - self.anchor)

        rate = (self.task and sgd.later_learning_rate) or sgd.learning_rate
        for key in p:
            self.velocity[key] = (
                sgd.momentum * self.velocity[key] + g[key] + sgd.weight_decay * p[key]
            )
        self.p = {key: p[key] - rate * self.velocity[key] for key in p}
        self.omega = self.omega + g["dense"] * (self.p["dense"] - p["dense"])
        self.mu = self.mu + self.rate * (mu_b - self.mu)
        self.sigma = self.sigma + self.rate * (sigma_b - self.sigma)
        self.r_max += self.parts["renorm"].growth * n * (self.r_max < 1.25)
        self.d_max += self.parts["renorm"].growth * n * (self.d_max < 0.5)
        return loss

    def end_task(self):
        head = self.p["head"]
        g = head[self.listed].mean()
        for c in self.listed:
            rho = np.sqrt(self.past[c] / self.cur[c])
            self.cw[c] = (rho * self.cw.get(c, 0) + head[c] - g) / (rho + 1)
        self.p["head"], self.past = self.with_rows(head, self.cw), self.past + self.cur
        self.omega_total += self.omega / ((self.p["dense"] - self.anchor) ** 2 + 1e-7)
        if self.task == 0:
            self.velocity.clear()
        self.task += 1

    def hits(self, x, y, classes, within_task):
        p, head = self.p, self.p["head"]
        if within_task and self.parts["cwr"].serve_consolidated:
            head = self.with_rows(np.zeros_like(head), self.cw)
        h = np.maximum(p["gamma"] * (x @ p["dense"] - self.mu) / self.sigma + p["beta"], 0)
        return np.bincount(y[(h @ head.T).argmax(1) == y], minlength=len(head)) * classes
