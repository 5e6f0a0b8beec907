"""Small data sets in the publishers' layouts."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder):
    folder.mkdir(parents=True)
    random, written = np.random.default_rng(0), []
    for prefix, rows in ("train", 100), ("t10k", 20):
        x = random.integers(256, size=(rows, 5, 4), dtype=np.uint8)
        y = np.arange(rows, dtype=np.uint8) % 10
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(x)))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(y)))
        written.append((x, y))
    return written


def write_cifar(folder, batches, meta, label, protocol=2):
    """Three classes. Returns each batch's images as [rows, height, width, channels]."""
    folder.mkdir(parents=True)
    random, written = np.random.default_rng(0), []
    for name in batches:
        x = random.integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
        planes = np.hstack([x[..., channel].reshape(6, 1024) for channel in range(3)])
        content = {b"data": planes, f"{label}s".encode(): [2, 1, 0, 0, 1, 2]}
        (folder / name).write_bytes(pickle.dumps(content, protocol))
        written.append(x)
    (folder / meta).write_bytes(
        pickle.dumps({f"{label}_names": [b"ant", b"bee", b"cat"]}, protocol)
    )
    return written


def write_mini_imagenet(folder):
    """Image i of class n0c is a flat grey of level 20 c + i."""
    (folder / "images").mkdir(parents=True)
    for split, c in ("train", 3), ("val", 1), ("test", 2):
        lines = ["filename,label"]
        for i in range(12):
            name = f"n0{c}{i:08}.png"
            Image.new("L", (100, 70), 20 * c + i).save(folder / "images" / name)
            lines.append(f"{name},n0{c}")
        (folder / f"{split}.csv").write_text("\n".join(lines) + "\n")


def each_line(change):
    return lambda text: "\n".join(change(line) for line in text.splitlines()).encode()


# A CSV file with the header "filename,label", as it comes back from other programs.
SAVED_AS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "classic mac": lambda text: text.replace("\n", "\r").encode(),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons": lambda text: ("sep=;\n" + text.replace(",", ";") + ";\n\n").encode(),
    "title": lambda text: ("Données, 2016\n\n" + text).encode("cp1252"),
    "capitals": lambda text: text.replace("filename,label", "Filename , LABEL").encode(),
    "quoted": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "other columns": each_line(lambda line: "7,{1},{0},".format(*line.split(","))),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
}


def noise(rows, *shape):
    return np.random.default_rng(rows).integers(256, size=(rows, *shape), dtype=np.uint8)


def write_images(folder, x, y):
    """A folder for each label. Returns the paths, row by row."""
    paths = [folder / str(label) / f"{row}.png" for row, label in enumerate(y)]
    for path, pixels in zip(paths, x, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


def core50_pixels(name, side=8):
    """Noise that follows from a frame's name, on a colour that follows from its object."""
    session, thing, frame = map(int, name[-13:-4].split("_"))
    colour = np.random.default_rng(thing).integers(200, size=3)
    grain = np.random.default_rng([session, thing, frame]).integers(56, size=(side, side, 3))
    return (colour + grain).astype(np.uint8)


def write_core50(folder, objects=50, frames=2, runs=2):
    """The real layout with short sequences. Returns each run's lists, with the test list last."""

    def sequence(s, o):
        return [f"s{s}/o{o}/C_{s:02}_{o:02}_{f:03}.png" for f in range(300 - frames, 300)]

    things, written = range(1, objects + 1), []
    test = [name for s in (3, 7, 10) for o in sorted(things, key=str) for name in sequence(s, o)]
    for run in range(runs):
        left = {o: [1, 2, 4, 5, 6, 8, 9, 11] for o in things}
        first = [name for o in things[::5] for name in sequence(left[o].pop(0), o)]
        order = np.random.default_rng(run).permutation([o for o in things for _ in left[o]])
        tasks = [first, *(sequence(left[o].pop(0), o)[::-1] for o in order)]
        (own := folder / "NIC_v2_391" / f"run{run}").mkdir(parents=True)
        for name, paths in [
            ("test", test),
            *((f"train_batch_{i:02}", t) for i, t in enumerate(tasks)),
        ]:
            lines = [f"{path} {int(path[-10:-8]) - 1}\n" for path in paths]
            (own / f"{name}_filelist.txt").write_text("".join(lines))
        written.append([*tasks, test])
    for name in (name for own in written[0] for name in own):
        (path := folder / "core50_128x128" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(core50_pixels(name)).save(path)
    return written
