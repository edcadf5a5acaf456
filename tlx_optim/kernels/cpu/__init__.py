"""The "generated" path for weights in host memory: Numba loops over tables of addresses."""
