"""Adam's memory, in sets of weights, and its growth over 10,000 steps. Linux only.

python -m benchmarks.memory torch
"""

import argparse

import tlx_optim
from benchmarks.common import our_step, peak_extra_bytes, random_arrays, resident_bytes, workload
from benchmarks.step_time import FRAMEWORKS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--kernel", default="auto")
    options = parser.parse_args()
    backend = tlx_optim.get_backend(options.framework)

    def step_on(*arrays):
        optimizer = tlx_optim.Adam(grad_clip=tlx_optim.ClipByGlobalNorm(1.0), kernel=options.kernel)
        return our_step(backend, optimizer, *arrays)

    # This also compiles what the large run needs, so that the compiler is not counted in it.
    shapes = [(32, 32)] * 4
    step = step_on(random_arrays(shapes, 0), random_arrays(shapes, 1))
    for count in range(11_000):
        if count == 1000:
            before = resident_bytes()
        step()
    print(f"growth over 10,000 steps: {(resident_bytes() - before) / 1e6:.2f} MB")

    arrays = workload("large")
    step, size = step_on(*arrays), sum(array.nbytes for array in arrays[0])
    sets = peak_extra_bytes(lambda: [step() for _ in range(5)]) / size
    print(f"peak beyond weights and gradients: {sets:.2f} sets, of which 2 are slots")


if __name__ == "__main__":
    main()
