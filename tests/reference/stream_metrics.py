"""Writes tests/fixtures/stream/regression.json: a small regression problem, scored by scikit-learn in f64."""

import json
from pathlib import Path

import numpy as np
from sklearn.metrics import mean_absolute_error, mean_squared_error, r2_score

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stream" / "regression.json"


def scores(targets: np.ndarray, predictions: np.ndarray, loss: float) -> dict[str, float]:
    return {
        "mse": float(mean_squared_error(targets, predictions)),
        "mae": float(mean_absolute_error(targets, predictions)),
        "r2": float(r2_score(targets, predictions)),
        "loss": loss,
    }


def main() -> None:
    rng = np.random.default_rng(0)
    # Multiples of 1/64 are exact in f32, so both sides start from the same numbers.
    inputs = np.round(rng.normal(size=(101, 3)) * 64) / 64
    weight = np.round(rng.normal(size=(3, 4)) * 32) / 64
    predictions = np.tanh(inputs @ weight)
    # Each output has its own noise, and the last is constant, which R² treats specially.
    targets = np.round((predictions + rng.normal(size=(101, 4)) * [0.1, 0.3, 0.9, 0]) * 64) / 64
    targets[:, 3] = 0.25
    loss = float(np.log(np.cosh(predictions - targets)).mean())
    fixture = {
        "inputs": inputs.tolist(),
        "weight": weight.tolist(),
        "targets": targets.tolist(),
        "scaled": scores(targets, predictions, loss),
        "unscaled": scores(targets * 40 + 1e9, predictions * 40 + 1e9, loss),
    }
    FIXTURE.parent.mkdir(parents=True, exist_ok=True)
    FIXTURE.write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
