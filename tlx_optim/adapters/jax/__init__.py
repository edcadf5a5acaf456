"""The optax form."""
