"""Writes tests/fixtures/images: sample files, and what Pillow, torchvision, torchmetrics and others make of them.

Run with SCONCE_SHARED naming the folder that holds data/image_formats.
"""

import io
import json
import os
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import skimage.data
import torch
from PIL import Image, ImageOps
from sklearn.metrics import mean_absolute_error, mean_squared_error, r2_score
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure
from torchvision import transforms

OUT = Path(__file__).resolve().parents[1] / "fixtures" / "images"
BILINEAR, BICUBIC, BOX = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.BOX


def out(name: str) -> Path:
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    return OUT / name


def expect(section: str, value: Any) -> None:
    out(f"expected/{section}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """The same picture as `noise` in crates/train/src/data/testing.rs."""
    mixed = (np.arange(width * height * 3, dtype=np.uint32) + np.uint32(seed * 7919)) * np.uint32(2654435761)
    values = ((mixed ^ (mixed >> 15)) * np.uint32(2246822519)) >> 24
    return Image.fromarray(values.astype(np.uint8).reshape(height, width, 3))


def digest(image: Image.Image) -> int:
    return zlib.crc32(image.tobytes())


def encode(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def resize(image: Image.Image, width: int, height: int, code: int) -> Image.Image:
    """`Image.resize` with the passes in Pillow 12's order, whichever version is installed."""
    is_tall = image.height > 100 * image.width and height < image.height
    between = (image.width, height) if is_tall else (width, image.height)
    return image.resize(between, code).resize((width, height), code)


def adm_centre_crop(image: Image.Image, size: int) -> Image.Image:
    while min(image.size) >= 2 * size:
        image = resize(image, image.width // 2, image.height // 2, BOX)
    scale = size / min(image.size)
    image = resize(image, round(image.width * scale), round(image.height * scale), BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def rae_crop(image: Image.Image, size: int) -> Image.Image:
    """The training crop, a third of the way along each axis."""
    width, height = transforms.Resize(int(size * 1.5))(image).size
    left, top = (width - size) // 3, (height - size) // 3
    return resize(image, width, height, BICUBIC).crop((left, top, left + size, top + size))


def write_geometry() -> None:
    sizes = [(64, 48, 24, 24), (48, 64, 24, 24), (5, 7, 31, 18), (33, 20, 33, 9), (20, 33, 9, 33), (1, 1, 4, 3)]
    sizes += [(40, 30, 1, 1), (3, 700, 8, 8), (700, 3, 8, 8), (4, 400, 8, 8), (320, 240, 224, 224), (9, 9, 9, 9)]
    sizes += [(a, b, c, d) for a, b, c, d in np.random.default_rng(0).integers(1, 60, (24, 4)).tolist()]
    expect("resize", [[s, code, digest(resize(noise(*s[:2]), *s[2:], code))] for s in sizes for code in range(5)])

    shapes = [(16, 16), (32, 45), (133, 70), (70, 133), (31, 32), (5, 9), (1, 1), (2, 300), (300, 2), (32, 33)]
    cases = []
    for shape in shapes:
        squashed, cropped = resize(noise(*shape), 16, 16, BILINEAR), adm_centre_crop(noise(*shape), 16)
        cases.append([shape, {"kind": "resize", "size": 16, "filter": "bilinear"}, digest(squashed)])
        cases.append([shape, {"kind": "adm_centre_crop", "size": 16}, digest(cropped)])
    expect("transforms", cases)
    expect("rae_crops", [[[*s, size], digest(rae_crop(noise(*s), size))] for s in shapes for size in (15, 16)])

    torch.manual_seed(0)
    moments = []
    for shape in [(320, 240), (100, 330), (500, 20)]:
        image, draw = Image.new("RGB", shape), transforms.RandomResizedCrop.get_params
        areas = np.array([draw(image, [0.2, 1.0], [3 / 4, 4 / 3]) for _ in range(20_000)])
        moments.append([shape, np.stack([areas.mean(0), areas.std(0)], 1).tolist()])
    expect("random_areas", moments)


def upright_rgb(path: Path) -> Image.Image:
    """Pillow's reading, except that 16-bit grey is scaled: `convert` would clip it to white."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return image.convert("RGB")


def write_formats() -> None:
    photo = Image.fromarray(skimage.data.astronaut()).crop((20, 280, 260, 440)).resize((24, 16), BOX)
    clear = photo.copy()
    clear.putalpha(noise(24, 16).getchannel(0))
    deep = Image.fromarray(np.linspace(0, 65535, 24 * 16).astype(np.uint16).reshape(16, 24))
    turned = Image.Exif()
    turned[0x0112] = 6
    files: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "rgb.bmp": (photo, {}),
        "palette.bmp": (photo.quantize(16), {}),
        "alpha.png": (clear, {}),
        "grey_alpha.png": (clear.convert("LA"), {}),
        "palette.png": (photo.quantize(16), {"transparency": 2}),
        "grey16.png": (deep, {}),
        "turned.png": (photo, {"exif": turned}),
        "grey16.tiff": (deep, {}),
        "lzw.tiff": (photo, {"compression": "tiff_lzw"}),
        "cmyk.tiff": (photo.convert("CMYK"), {}),
        "alpha.tiff": (clear, {}),
        "bilevel.tiff": (photo.convert("1"), {}),
        "palette.tiff": (photo.quantize(16), {}),
        "grey_alpha.tiff": (clear.convert("LA"), {}),
        "ycbcr_jpg.tiff": (photo.convert("YCbCr"), {"compression": "jpeg"}),
        "rgb_jpg.tiff": (photo, {"compression": "jpeg"}),
        "turned.tiff": (photo, {"exif": turned}),
        "alpha.webp": (clear, {"lossless": True, "exact": True}),
        "lossy.webp": (photo, {}),
        "turned.webp": (photo, {"lossless": True, "exif": turned}),
        "grey.jpg": (photo.convert("L"), {}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "progressive.jpg": (photo, {"progressive": True, "subsampling": 0}),
        "restarts.jpg": (photo, {"restart_marker_blocks": 1, "subsampling": 0}),
        "turned.jpg": (photo, {"exif": turned, "subsampling": 0}),
    }
    for name, (image, options) in files.items():
        image.save(out(f"formats/{name}"), **options)
        upright_rgb(out(f"formats/{name}")).save(out(f"decoded/{name}.png"))

    # Block means, which show a wrong colour or orientation without keeping a copy of the files.
    shared = Path(os.environ["SCONCE_SHARED"]) / "data" / "image_formats"
    summaries = []
    for path in sorted(path for path in shared.rglob("*") if path.suffix in (".png", ".jpg")):
        image = upright_rgb(path)
        is_exact = path.suffix == ".png" and not path.stem.endswith(("c16", "a16"))
        blocks = list(resize(image, 4, 4, BOX).tobytes())
        summaries.append([str(path.relative_to(shared)), image.size, digest(image) if is_exact else None, blocks])
    expect("shared_formats", summaries)


def write_sources() -> None:
    images = [noise(9, 6, seed) for seed in range(5)]
    files = [encode(image, "png") for image in images]
    with tarfile.open(out("sources/shard.tar"), "w", format=tarfile.PAX_FORMAT) as archive:
        for index, data in enumerate(files):
            for name, content in [(f"./花/{index}.png", data), (f"./花/{index}.cls", b"7")]:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        archive.addfile(tarfile.TarInfo("./._0.png"))

    cells = [{"bytes": data, "path": f"{index}.png"} for index, data in enumerate(files)]
    table = pa.table({"label": range(5), "mask": [{"bytes": b"", "path": ""}] * 5, "image": cells})
    pq.write_table(table, out("sources/snappy.parquet"), row_group_size=2)
    labelled = pa.table({"image": cells, "label": pa.array([3, 300, 0, 1, -1], pa.int16())})
    with pa.ipc.new_stream(out("odd/labelled.arrow"), labelled.schema) as stream:
        stream.write_table(labelled, max_chunksize=2)
    options = {"compression": "zstd", "use_dictionary": False, "data_page_version": "2.0"}
    pq.write_table(pa.table({"caption": list("abcde"), "photo": files}), out("sources/zstd.parquet"), **options)
    holes = [cells[0], None, {"bytes": None, "path": "elsewhere.png"}, cells[3]]
    pq.write_table(pa.table({"image": holes}), out("odd/nulls.parquet"))
    pq.write_table(pa.table({"caption": ["a"]}), out("odd/captions.parquet"))

    array = np.stack([np.asarray(image) for image in images])
    np.save(out("sources/nhwc.npy"), array)
    np.save(out("sources/nchw_float.npy"), np.ascontiguousarray(array.transpose(0, 3, 1, 2) / np.float32(255)))
    np.save(out("sources/rgba.npy"), np.concatenate([array, array[..., :1]], -1))
    np.savez(out("sources/stored.npz"), np.arange(5), photos=array)
    np.savez_compressed(out("sources/deflated.npz"), array, array[..., 0])
    np.save(out("odd/grey.npy"), np.ascontiguousarray(array[..., 0]))
    np.save(out("odd/single.npy"), array[0])
    np.save(out("odd/labels.npy"), np.arange(5))
    np.save(out("odd/int16.npy"), array[:1].astype(np.int16))
    np.save(out("odd/unscaled.npy"), array[:1].astype(np.float32))
    np.save(out("odd/fortran.npy"), np.asfortranarray(array))
    np.savez(out("odd/two.npz"), x_train=array[:1], x_test=array[:1])

    values = np.arange(24).reshape(2, 3, 4) / 4
    np.save(out("floats/f32.npy"), values.astype(np.float32))
    np.save(out("floats/f64_fortran.npy"), np.asfortranarray(values))
    with out("floats/f32_big_endian_v2.npy").open("wb") as file:
        np.lib.format.write_array(file, values.astype(">f4"), version=(2, 0))


def write_metrics() -> None:
    cat = Image.fromarray(skimage.data.chelsea()).resize((45, 30), BOX)
    pairs = [
        (cat, cat.resize((15, 10)).resize(cat.size)),
        (cat, Image.blend(cat, noise(45, 30), 0.1)),
        (cat, ImageOps.invert(cat)),
        (noise(6, 13), noise(6, 13, 1)),
    ]
    each, flat = [], []
    for index, pair in enumerate(pairs):
        for side, image in zip("ab", pair, strict=True):
            image.save(out(f"metrics/{index}{side}.png"))
        a, b = (torch.from_numpy(np.asarray(image) / 255).permute(2, 0, 1)[None] for image in pair)
        flat.append((a.flatten().numpy(), b.flatten().numpy()))
        # torchmetrics makes its constants in the default type.
        torch.set_default_dtype(torch.float64)
        psnr = peak_signal_noise_ratio(b, a, data_range=1.0).item()
        ssim = structural_similarity_index_measure(b, a, data_range=1.0).item()
        each.append([psnr, ssim, mean_squared_error(*flat[-1]), mean_absolute_error(*flat[-1])])
    r2 = r2_score(*(np.concatenate(side) for side in zip(*flat, strict=True)))
    expect("metrics", [each, [*np.mean(each, 0), r2]])


def write_events() -> None:
    start = Event(step=300, session_log=SessionLog(status=SessionLog.START))
    scalar = Summary.Value(tag="train/loss", simple_value=0.1)
    picture = Summary.Value(tag="sheet", image=Summary.Image(height=6, width=9, colorspace=3))
    events = [Event(file_version="brain.Event:2"), start, start]
    events += [Event(step=300, summary=Summary(value=[scalar])), Event(step=70_000, summary=Summary(value=[picture]))]
    with out("tensorboard.records").open("wb") as file:
        for event in events:
            event.wall_time = 1.0
            RecordWriter(file).write(event.SerializeToString())


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    write_geometry()
    write_formats()
    write_sources()
    write_metrics()
    write_events()
