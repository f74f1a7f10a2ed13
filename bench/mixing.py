"""How well each order mixes patients: `python -m bench.mixing`. It reads no data."""

import numpy as np

from asyncslice.order.epoch import Epoch, Ranks, exact_order, window_order

PATIENTS, BATCH_SIZE, EPOCHS = 100, 16, 5


def main() -> None:
    patients = np.repeat(np.arange(PATIENTS), np.linspace(60, 300, PATIENTS).astype(int))
    epochs = [Epoch(0, number, Ranks()) for number in range(EPOCHS)]
    orders = {"unshuffled": [np.arange(len(patients))]}
    for window in (2, 4, 8, 16, 32):
        orders[f"window of {window}"] = [window_order(patients, window, one) for one in epochs]
    orders["exact"] = [exact_order(len(patients), one) for one in epochs]
    whole = len(patients) // BATCH_SIZE * BATCH_SIZE
    for name, runs in orders.items():
        batches = np.concatenate([patients[run[:whole]] for run in runs]).reshape(-1, BATCH_SIZE)
        print(f"{name}: {np.mean([len(set(batch)) for batch in batches]):.1f} patients a batch")


if __name__ == "__main__":
    main()
