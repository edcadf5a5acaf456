import jax.numpy as jnp
import optax
from flax import nnx


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), padding="VALID", use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.fc1 = nnx.Linear(6 * 6 * 8, 32, rngs=rngs)
        self.fc2 = nnx.Linear(32, 32, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images):
        x = jnp.tanh(self.norm(self.conv(images.transpose(0, 2, 3, 1))))
        x = jnp.tanh(self.fc1(x.reshape(len(x), -1)))
        return self.head(jnp.tanh(self.fc2(x)))


def build():
    model = Net(nnx.Rngs(0))
    return model, [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Param)]


@nnx.jit
def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


def predict(model, images):
    model.eval()
    return model(images).argmax(1)
