"""Writes tests/fixtures/datasets: the same four pictures as pyarrow, datasets, tarfile, tifffile and Pillow save them.

Every file's name starts with `grey` or `rgb`, after the PNG in `twins/` that it has to equal, or it holds all of
`twins/four/`.
"""

import io
import shutil
import struct
import tarfile
import zlib
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

OUT = Path(__file__).resolve().parents[1] / "fixtures" / "datasets"
PICTURES = np.random.default_rng(0).integers(0, 256, (4, 5, 7, 3), dtype=np.uint8)
RGB, GREY = PICTURES[0], PICTURES[0, ..., 0]


def out(name: str) -> Path:
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    return OUT / name


def png(values: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "png")
    return buffer.getvalue()


FILES = [png(picture) for picture in PICTURES]


def tar(members: dict[str, bytes]) -> bytes:
    """An archive with its end marker, and without the padding that follows it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        end = buffer.tell() + 1024
    return buffer.getvalue()[:end]


def gzip(data: bytes) -> bytes:
    return zlib.compress(data, wbits=31)


def write_twins() -> None:
    out("twins/rgb.png").write_bytes(png(RGB))
    out("twins/grey.png").write_bytes(png(GREY))
    for index, data in enumerate(FILES):
        out(f"twins/four/{index}.png").write_bytes(data)


def write_archives() -> None:
    first, second = (tar({f"{index}.png": FILES[index] for index in half}) for half in [(0, 1), (2, 3)])
    whole = tar({f"{index}.png": data for index, data in enumerate(FILES)})
    out("packed/shard.tar.gz").write_bytes(gzip(whole))
    out("packed/two_streams.tgz").write_bytes(gzip(whole[:700]) + gzip(whole[700:]) + bytes(20))
    out("packed/nested.tar").write_bytes(tar({"n01.tar": first, "n02.tar": second}))
    out("packed/nested.tar.gz").write_bytes(gzip(tar({"n01.tar": first, "n02.tar": second})))
    out("packed/joined.tar").write_bytes(first + second + b"a signature")
    names = ["pets/train/cat/0.png", "pets/train/dog/1.png", "pets/train/dog/2.png", "pets/val/cat/3.png"]
    out("splits/pets.tgz").write_bytes(gzip(tar(dict(zip(names, FILES, strict=True)))))
    for _ in range(4):
        whole = tar({"inner.tar": whole})
    out("odd/too_deep.tar.gz").write_bytes(gzip(whole))


def write_arrow(name: str, table: pa.Table, writer: Any = pa.ipc.new_stream, **options: Any) -> None:
    with writer(str(out(name)), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=3)


def write_tables() -> None:
    table = pa.table({"image": FILES})
    for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]:
        pq.write_table(table, out(f"packed/{codec}.parquet"), compression=codec, row_group_size=3, store_schema=False)
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    pq.write_table(table, out("packed/delta.parquet"), **delta)
    # Without statistics the size of the repeats is not stated.
    pq.write_table(pa.table({"image": FILES * 3}), out("odd/repeats.parquet"), write_statistics=False)
    pq.write_table(pa.table({"mask": FILES, "image": FILES}), out("odd/two_columns.parquet"), write_statistics=False)

    # Each kind of column takes another number of buffers, which moves the images' own.
    numbers = pa.array(range(4))
    kinds = pa.array([0] * 4, pa.int8())
    columns = {
        "nothing": pa.nulls(4),
        "caption": pa.array(["longer than a view holds inline"] * 4, pa.string_view()),
        "label": pa.array(["cat", "dog"] * 2).dictionary_encode(),
        "boxes": pa.array([[{"corner": [1.0, 2.0]}]] * 4),
        "size": pa.array([[5, 7]] * 4, pa.list_(pa.int32(), 2)),
        "tags": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
        "dense": pa.UnionArray.from_dense(kinds, pa.array(range(4), pa.int32()), [numbers]),
        "sparse": pa.UnionArray.from_sparse(kinds, [numbers]),
        "photo": pa.array(FILES, pa.large_binary()),
    }
    write_arrow("packed/every_type.arrow", pa.table(columns), pa.ipc.new_file)
    write_arrow("packed/legacy.arrow", table, use_legacy_format=True)
    write_arrow("odd/compressed.arrow", table, compression="zstd")
    cells = pa.StructArray.from_arrays([pa.array(FILES)], ["bytes"], mask=pa.array([False, True, False, False]))
    write_arrow("odd/null.arrow", pa.table({"image": cells}))

    features = datasets.Features({"label": datasets.ClassLabel(names=["cat"]), "image": datasets.Image()})
    rows = {"label": [0] * 4, "image": [{"bytes": data, "path": None} for data in FILES]}
    saved = datasets.Dataset.from_dict(rows, features)
    saved.save_to_disk(out("packed/saved"), num_shards=2)
    halves = {"train": saved.select([0, 1, 2]), "validation": saved.select([3])}
    datasets.DatasetDict(halves).save_to_disk(out("splits/saved"))


def with_significant_bits(data: bytes, bits: int) -> bytes:
    chunk = b"sBIT" + bytes([bits])
    return data[:33] + struct.pack(">I", 1) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def write_packed_tiff(name: str, values: np.ndarray, bits: int) -> None:
    """tifffile needs another package to pack bits, so the rows are packed here and the tags corrected."""
    rows = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., 16 - bits :]
    tifffile.imwrite(out(name), np.packbits(rows.reshape(len(values), -1), axis=-1), metadata=None)
    with tifffile.TiffFile(out(name), mode="r+") as file:
        tags = file.pages.first.tags
        tags["ImageWidth"].overwrite(values.shape[1])
        tags["BitsPerSample"].overwrite(bits)
    assert np.array_equal(np.asarray(Image.open(out(name))), values)


def write_pictures() -> None:
    def tiff(name: str, values: np.ndarray, **options: Any) -> None:
        options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
        tifffile.imwrite(out(name), values, metadata=None, **options)

    twelve = np.rint(GREY / 255 * 4095).astype(np.uint16)
    Image.fromarray(RGB).save(out("pictures/rgb.ppm"))
    Image.fromarray(GREY).save(out("pictures/grey.pgm"))
    out("pictures/grey_text.pgm").write_text("P2\n# a comment\n7 5\n255\n" + " ".join(map(str, GREY.flat)) + "\n")
    out("pictures/grey_12_bits.pgm").write_bytes(b"P5 7 5 4095\n" + twelve.astype(">u2").tobytes())
    out("pictures/grey_12_bits.png").write_bytes(with_significant_bits(png(twelve), 12))
    out("pictures/grey_12_bits_scaled.png").write_bytes(with_significant_bits(png(twelve << 4 | twelve >> 8), 12))
    tiff("pictures/grey_12_bits.tif", twelve, extratags=[(281, "H", 1, 4095)])
    write_packed_tiff("pictures/grey_12_bits_packed.tif", twelve, 12)
    tiff("pictures/rgb_big.tif", RGB, bigtiff=True, byteorder=">")
    palette = np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))
    tiff("pictures/grey_big_palette.tif", 255 - GREY, bigtiff=True, photometric="palette", colormap=palette)
    tiff("pictures/rgb_float_255.tif", RGB.astype(np.float32))
    tiff("pictures/rgb_half.tif", (RGB / 255).astype(np.float16))
    tiff("pictures/rgb_planes.tif", RGB.transpose(2, 0, 1).astype(np.uint16) * 257, planarconfig="separate")
    tiff("pictures/grey_double.tif", GREY / 255, compression="zlib")
    tiff("pictures/grey_signed.tif", GREY / 127.5 - 1, extratags=[(340, "d", 1, -1.0), (341, "d", 1, 1.0)])
    Image.fromarray(GREY).convert("I").save(out("pictures/grey_int32.tif"))

    bilevel = Image.fromarray(GREY > 127)
    bilevel.save(out("odd/bilevel.pbm"))
    bilevel.save(out("odd/bilevel.png"))
    tifffile.imwrite(out("odd/pages.tif"), PICTURES[:2], photometric="rgb", metadata=None)

    out("ambiguous/12_bits.png").write_bytes(png(twelve))
    out("ambiguous/12_bits.pgm").write_bytes(b"P5 7 5 65535\n" + twelve.astype(">u2").tobytes())
    tiff("ambiguous/12_bits.tif", twelve)
    tiff("ambiguous/centred.tif", (RGB / 127.5 - 1).astype(np.float32))
    tiff("ambiguous/radiance.tif", (RGB / 30).astype(np.float32))


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    write_twins()
    write_archives()
    write_tables()
    write_pictures()
