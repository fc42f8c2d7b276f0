#!/usr/bin/env python3
"""Write tests/fixtures/probe: labelled images as Parquet, and how scikit-learn classifies a small encoder's features.

With --hub PHOTOS, write instead how it classifies the photos in PHOTOS/train and PHOTOS/val by DINOv2-small.
"""

import argparse
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as tf
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from vision import MEAN, ROOT, STD, to_tensor

OUT = ROOT / "tests/fixtures/probe"
Split = tuple[np.ndarray, np.ndarray]


def scores(train: Split, val: Split) -> dict[str, float]:
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    linear = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=10_000)).fit(*train)
    return {
        "knn_accuracy": knn.fit(*train).score(*val),
        "linear_accuracy": linear.score(*val),
        "linear_loss": log_loss(val[1], linear.predict_proba(val[0])),
    }


def encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def small() -> None:
    """The classes are three of the photos, and an image is a random part of one."""
    rng = np.random.default_rng(0)
    photos = [
        Image.open(ROOT / f"assets/photos/{name}.jpg").resize((40, 40)) for name in ("astronaut", "chelsea", "coffee")
    ]
    model = tf.DINOv3ViTModel.from_pretrained(ROOT / "tests/fixtures/encoders/dinov3")
    splits: dict[str, list[Split]] = {"class": [], "mean": []}
    (OUT / "data").mkdir(parents=True, exist_ok=True)
    for name, count in [("train", 60), ("validation", 30)]:
        labels, corners = rng.integers(0, 3, count), rng.integers(0, 31, (count, 2))
        images = [photos[label].crop((x, y, x + 9, y + 9)) for label, (x, y) in zip(labels, corners, strict=True)]
        table = pa.table({"image": [{"bytes": encoded(image), "path": ""} for image in images], "label": labels})
        pq.write_table(table, OUT / f"data/{name}-00000-of-00001.parquet", row_group_size=25, write_statistics=False)
        tokens = model((to_tensor(images) - MEAN) / STD).last_hidden_state.double()
        splits["class"].append((tokens[:, 0].numpy(), labels))
        splits["mean"].append((tokens[:, 5:].mean(1).numpy(), labels))
    (OUT / "expected.json").write_text(json.dumps({pool: scores(*both) for pool, both in splits.items()}) + "\n")


def released(photos: Path) -> None:
    name = "facebook/dinov2-small"
    model, processor = tf.Dinov2Model.from_pretrained(name), tf.AutoImageProcessor.from_pretrained(name, backend="pil")

    def split(folder: Path) -> Split:
        paths = sorted(folder.glob("*/*.jpg"))
        features = [model(**processor(Image.open(path), return_tensors="pt")).pooler_output for path in paths]
        return torch.cat(features).double().numpy(), np.array([path.parent.name for path in paths])

    (OUT / "hub.json").write_text(json.dumps(scores(split(photos / "train"), split(photos / "val"))) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hub", type=Path, metavar="PHOTOS")
    folder = parser.parse_args().hub
    with torch.no_grad():
        released(folder) if folder else small()
