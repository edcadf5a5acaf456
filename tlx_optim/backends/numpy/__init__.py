"""The NumPy backend: no differentiation, and the float64 reference."""
