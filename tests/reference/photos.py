"""Writes assets/photos: the quick start's pictures, reduced from those that scikit-image ships."""

from pathlib import Path

import skimage.data
from PIL import Image

OUT = Path(__file__).resolve().parents[2] / "assets" / "photos"
NAMES = ["astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket"]
SHORT_SIDE = 256

if __name__ == "__main__":
    for name in NAMES:
        photo = Image.fromarray(getattr(skimage.data, name)())
        scale = SHORT_SIDE / min(photo.size)
        small = photo.resize((round(photo.width * scale), round(photo.height * scale)), Image.Resampling.LANCZOS)
        small.save(OUT / f"{name}.jpg", quality=90, subsampling=0, optimize=True)
