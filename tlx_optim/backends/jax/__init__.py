"""The JAX backend. Flax, optax and Keras are each imported only for what is theirs."""
