import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "tlx_optim/__init__.py").read_text())[0]

NUMBA = "numba>=0.60"

setup(
    name="tlx_optim",
    version=VERSION,
    description="One optimizer API for PyTorch, TensorFlow, JAX, MLX, Paddle, MindSpore and Jittor",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["tlx_optim", "tlx_optim.*"]),
    package_data={"tlx_optim": ["py.typed"]},
    install_requires=[
        "numpy>=1.26",
        "safetensors>=0.4.3",
        "tqdm>=4.66",
        "zlib-ng>=0.4",
        'tomli>=2; python_version<"3.11"',
    ],
    extras_require={
        "torch": ["torch>=2.5", NUMBA],
        "tensorflow": ["tensorflow>=2.16", "keras>=3.7"],
        "paddle": ["paddlepaddle>=3.2", NUMBA],
        "mindspore": ["mindspore>=2.9", NUMBA],
        # Flax 0.12.12 cannot be imported with JAX 0.12.2.
        "jax": ["jax>=0.10,!=0.12.2", "flax>=0.12.8", "optax>=0.2.9"],
        "mlx": ["mlx[cpu]>=0.32.5"],  # The extra "cpu" is for Linux, and brings nothing on a Mac.
        "jittor": ["jittor>=1.3.11", "numpy<2"],
        "h5py": ["h5py>=3.10"],
        "numba": [NUMBA],
        "plot": ["matplotlib>=3.8"],
        "yaml": ["pyyaml>=6"],
        "examples": ["matplotlib>=3.8", "scikit-learn>=1.4"],
    },
    entry_points={"console_scripts": ["tlx-optim = tlx_optim.cli:main"]},
)
