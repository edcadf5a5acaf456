"""Users' own schedules, and random arguments for each schedule."""

from tlx_optim import lr


class Sawtooth(lr.LRScheduler):
    def __init__(self, learning_rate, teeth, last_epoch=-1):
        self.teeth = teeth
        super().__init__(learning_rate, last_epoch)

    def get_lr(self):
        return self.base_lr * (1 + self.last_epoch % self.teeth)


class FlooredStep(lr.StepDecay):
    def get_lr(self):
        return max(super().get_lr(), 0.01)


def draw_arguments(rng, depth=0):
    """Random arguments for each schedule class but the plateau."""
    b, n, share = rng.uniform(0.1, 2), rng.randint(1, 15), rng.uniform(0.05, 0.5)
    warm, marks = rng.randint(0, 6), sorted(rng.sample(range(30), 2))
    kind = rng.choice(["step", "poly", "cosine"])
    arguments = {
        lr.Constant: (b,),
        lr.Linear: (b, share, n),
        lr.StepDecay: (b, n, share),
        lr.MultiStepDecay: (b, marks, share),
        lr.PiecewiseDecay: (marks, [b, share, 0.0]),
        lr.ExponentialDecay: (b, share),
        lr.NaturalExpDecay: (b, share),
        lr.InverseTimeDecay: (b, share),
        lr.PolynomialDecay: (b, n, b * share, 4 * share, rng.random() < 0.5),
        lr.CosineAnnealingDecay: (b, n, b * share),
        lr.CosineAnnealingWarmRestarts: (b, n, rng.randint(1, 3), b * share),
        lr.OneCycle: (b, n, share, rng.choice(["cos", "linear"]), 9, 99, rng.random() < 0.5),
        lr.NoamDecay: (64, n, b),
        lr.WarmupStableDecay: (b, warm, n // 2, n, "cosine", "1-sqrt", share),
        lr.MultiStepLRWarmup: (b, marks, share, warm, share),
        lr.CosineAnnealingLRWarmup: (b, n, b * share, warm, share),
        lr.SchedulerWrapper: (kind, b, n, 0, warm, share, rng.choice([None, 20]), 1.5, marks),
        lr.LambdaDecay: (b, lambda step: share ** (step % n)),
        Sawtooth: (b, n),
        FlooredStep: (b, n),
    }
    if depth < 2:
        inner = list(draw_arguments(rng, depth + 1).items())
        parts = [cls(*args) for cls, args in rng.sample(inner, 2)]
        arguments |= {
            lr.LinearWarmup: (parts[0], warm, 0.0, b),
            lr.Composed: ([*parts, b], rng.choice(["prod", "sum", "avg"])),
            lr.Sequential: ([parts[0], b, parts[1]], marks),
            lr.Repeat: (parts[0], n),
        }
    return arguments


def warm(inner):
    return lr.LinearWarmup(inner, 2, 0, 1)
