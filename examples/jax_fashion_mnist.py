"""A JAX and Optax loop that outlives its workers. Kill any of them while it runs.

pip install jax optax
ringmend run -n 4 --on-failure continue --respawn 10 -- python examples/jax_fashion_mnist.py

The data is Zalando Research's Fashion-MNIST, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

import ringmend
import ringmend.jax

BATCH = 32  # For each rank.
STEPS_PER_REPORT = 100
Weights = dict[str, jax.Array]


def load(folder: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28 * 28), read("labels-idx1", 8)


def initial_weights() -> Weights:
    first, second = jax.random.split(jax.random.key(0))
    return {
        "hidden": jax.random.normal(first, (28 * 28, 128)) / 28,
        "bias": jnp.zeros(128),
        "output": jax.random.normal(second, (128, 10)) / 11,
    }


def logits_of(weights: Weights, images: Any) -> jax.Array:
    return jax.nn.relu(images / 255 @ weights["hidden"] + weights["bias"]) @ weights["output"]


def loss_of(weights: Weights, images: Any, labels: Any) -> Any:
    logits = logits_of(weights, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype("int32")).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args()
    images, labels = load(args.data, "train")
    optimizer = optax.adam(optax.linear_schedule(0.002, 0.0, args.steps))
    weights = initial_weights()
    moments, step = optimizer.init(weights), 0

    @jax.jit
    def update(weights: Weights, moments: Any, images: Any, labels: Any) -> Any:
        own = jax.value_and_grad(loss_of)(weights, images, labels)
        loss, gradients = ringmend.jax.all_reduce(own, op="avg", group=group)
        changes, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, changes), moments, loss

    with ringmend.init() as group, ringmend.jax.typed_errors():
        print(f"process {os.getpid()} has joined")
        while True:
            # A replacement gets the others' state here.
            weights, moments, step = ringmend.jax.sync((weights, moments, step), group=group)
            if step == args.steps:
                break
            rows = np.random.default_rng([step, group.rank]).integers(len(images), size=BATCH)
            weights, moments, loss = update(weights, moments, images[rows], labels[rows])
            if step % STEPS_PER_REPORT == 0 and group.index == 0:
                print(f"step {step}  loss {loss:.4f}  ranks {group.size}")
            step += 1

    images, labels = load(args.data, "t10k")
    accuracy = (logits_of(weights, images).argmax(axis=1) == labels).mean()
    digest = hashlib.sha256(b"".join(x.tobytes() for x in weights.values())).hexdigest()
    print(f"test accuracy {accuracy:.2%}  weights {digest[:16]}")


if __name__ == "__main__":
    main()
