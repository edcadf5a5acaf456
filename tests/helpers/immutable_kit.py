"""Flax Linen and Equinox behind one face, for the tests that hold for both."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tests.real_models.immutable_llamas import EquinoxLlama, LinenLlama, shapes_of
from tests.real_models.llama import tokens


def filled(tree, seed=0):
    """Gives values to the shapes in a tree. Drawing them in JAX would compile for each shape."""
    rng = np.random.default_rng(seed)

    def value(path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        values = rng.normal(0, 0.3, leaf.shape)
        is_positive = jax.tree_util.keystr(path).endswith(("'var']", "'scale']"))
        return jnp.asarray(np.asarray(1 + abs(values) if is_positive else values, leaf.dtype))

    return jax.tree.map_with_path(value, tree)


def bound(module, *inputs, seed=0):
    return module.bind(filled(shapes_of(module, *inputs), seed))


def built(kind, *args, seed=0, **options):
    return filled(eqx.filter_eval_shape(kind, *args, **options), seed)


def arrays_of(model):
    model = getattr(model, "variables", model)
    return [np.array(x) for x in jax.tree.leaves(model) if eqx.is_array(x)]


class Linen:
    def llama(self, config, abstract=False, **options):
        module = LinenLlama(config, **options)
        shapes = shapes_of(module, tokens())
        return module.bind(shapes if abstract else filled(shapes))

    def run(self, model, x):
        return model(x)

    def with_layers(self, model, x):
        return model, lambda model: model(x)

    def weights(self, model):
        return model.variables

    def with_weights(self, model, weights):
        return model.unbind()[0].bind(weights)


class Equinox:
    def llama(self, config, abstract=False, **options):
        shapes = eqx.filter_eval_shape(EquinoxLlama, config, **options)
        return shapes if abstract else filled(shapes)

    def run(self, model, x):
        return jax.vmap(model)(x)

    def with_layers(self, model, x):
        return model

    def weights(self, model):
        return eqx.filter(model, eqx.is_array)

    def with_weights(self, model, weights):
        return eqx.combine(weights, model)


LIBRARIES = {"linen": Linen(), "equinox": Equinox()}
