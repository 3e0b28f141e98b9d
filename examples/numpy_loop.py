"""Data-parallel least squares in NumPy: each rank has its own samples, and all fit one model.

ringmend run -n 2 -- python examples/numpy_loop.py
"""

import numpy as np

import ringmend

FEATURES = 32
SAMPLES = 4096
STEPS = 200


def main() -> None:
    random = np.random.default_rng(0)
    truth = random.normal(size=FEATURES)
    inputs = random.normal(size=(SAMPLES, FEATURES))
    targets = inputs @ truth + random.normal(scale=0.1, size=SAMPLES)

    with ringmend.init() as group:
        weights = np.zeros(FEATURES)
        for step in range(1, STEPS + 1):
            shard = slice(group.index, None, group.size)
            residual = inputs[shard] @ weights - targets[shard]
            gradient = 2 * inputs[shard].T @ residual / len(residual)
            loss = np.array(np.mean(residual**2))

            group.all_reduce([gradient, loss], op="avg")

            weights -= 0.02 * gradient
            if group.index == 0 and step % 40 == 0:
                print(f"step {step:3}  loss {loss:.4f}")
        print(f"largest error in a weight: {np.abs(weights - truth).max():.4f}")


if __name__ == "__main__":
    main()
