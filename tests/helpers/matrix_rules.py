"""Matrix rules as a user might write them. Their formulas also run on NumPy's arrays."""

from dataclasses import dataclass

from tlx_optim import MatrixRule, Slot


@dataclass(frozen=True)
class Means(MatrixRule):
    """Every kind of mean, one that reads another, and slots that span each set of axes."""

    def slots(self):
        *batch, rows, columns = self.shape
        shapes = {"all": (1,) * len(self.shape), "rows": (*batch, rows, 1), "own": self.shape}
        shapes["columns"] = (*[1] * len(batch), 1, columns)
        return {"like": 0.5, **{name: Slot(1.0, shape) for name, shape in shapes.items()}}

    def update(self, ops, k, w, g, like, total, rows, own, columns):
        return means(ops, k.lr, w, g, like, total, rows, own, columns)


def means(ops, lr, w, g, like, total, rows, own, columns):
    centred = g - ops.mean(g, -1)
    before = tuple(range(len(w.shape) - 1))
    step = centred / (ops.norm(centred) + 1) + ops.mean(centred * w, -2) + 0.1 * like * own
    return (
        w - lr * ops.where(rows > total, step, columns * step),
        0.5 * like + 0 * g + rows * 0.1,
        0.5 * total + ops.mean(rows),
        0.5 * rows + ops.mean(abs(g), -1) * total,
        0.5 * own + 0.1 * g * columns,
        0.5 * columns + ops.mean(g * g, before),
    )


@dataclass(frozen=True)
class Whitening(MatrixRule):
    """Products, reshapes, and slots whose axes are not the weight's."""

    def slots(self):
        return {"left": Slot(0.0, (self.shape[0],) * 2), "number": Slot(1.0, ())}

    def update(self, ops, k, w, g, left, number):
        return whitening(ops, k.lr, w, g, left, number)


def whitening(ops, lr, w, g, left, number):
    flat = g.reshape(w.shape[0], -1)
    left = 0.5 * left + flat @ flat.T
    # Sums of a product and a tensor that is as large, smaller and larger.
    step = 0.1 * ops.mean(flat, 0) + 0.7 * (left @ flat)
    step = 0.3 * step + ops.mean(left, 0) @ flat
    step = (step / ops.norm(left)).reshape(w.shape)
    return w - lr * number * step, left, 0.5 * number + ops.mean(step * g).reshape(())
