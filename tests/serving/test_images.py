from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxcl
from jaxcl import InputError, Learner
from jaxcl.serving.inputs import checked_inputs
from jaxcl.serving.standalone import Standalone
from tests.models import peers
from tests.support import assert_same, load, tiny

VIT = {"model.name": "vit", "model.weights": "w", "model.width": None}


def photograph(path, seed, colour=(90, 90, 90), mode="RGB", **options):
    random = np.random.default_rng(seed)
    pixels = colour + random.integers(40, size=(*random.integers(100, 140, 2), 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(path, **options)
    return Path(path)


@pytest.fixture
def paths():
    (sideways := Image.Exif())[0x0112] = 6
    return [
        photograph("photos/a/0.jpg", 0, exif=sideways),
        photograph("photos/a/1.png", 1, mode="P", transparency=0),
        photograph("photos/a/2.jpg", 2, mode="CMYK"),
        photograph("photos/b/3.png", 3, mode="L"),
        photograph("photos/b/4.png", 4, mode="RGBA"),
        photograph("photos/b/5.png", 5, exif=sideways),
    ]


def shape_for(sample, changes=None, method="er"):
    return Standalone.for_sample(sample, 2, method, tiny(changes), 0).blueprint.shape


@pytest.mark.filterwarnings("ignore:.*no test set")
def test_paths_and_pil_images_are_prepared_as_the_readers_prepare_them(paths):
    paths += [photograph(f"photos/{'ab'[seed % 2]}/{seed}.png", seed) for seed in range(6, 12)]
    data = load("./photos", image_size=12)
    read = {image.tobytes() for split in (data.train, data.test) for image in split.x[:]}
    ours, opened = (
        checked_inputs(paths, (12, 12, 3), "uint8", None),
        [Image.open(path) for path in paths],
    )
    assert {image.tobytes() for image in ours} == read
    size = opened[0].size
    for x in opened, np.array(paths, str), pd.Series(paths):
        assert_same(checked_inputs(x, (12, 12, 3), "uint8", None), ours)
    assert opened[0].size == size and opened[0].getexif()[0x0112] == 6


def test_the_sample_sets_the_size(paths):
    with pytest.warns(UserWarning, match="resized to 64 × 64"):
        assert shape_for(paths) == (64, 64, 3)
    assert shape_for(paths, {"data.image_size": 12}) == (12, 12, 3)
    assert shape_for([Image.new("L", (150, 20))] * 2) == (20, 150, 1)
    peers.write_miniature("vit", "w")
    assert shape_for(paths, VIT | {"model.image_size": 96}, "ncm") == (96, 96, 3)


@pytest.mark.slow
def test_a_learner_takes_them_wherever_inputs_go():
    x, y, *_ = load("digits", classes=6, train_per_class=25).train
    x = x[:]
    images = [Image.fromarray(each[..., 0]) for each in x]
    own, plain = (Learner(each, 6, "stable", tiny(), probe=(each, y)) for each in (images, x))
    assert_same(vars(own.observe(images, y)), vars(plain.observe(x, y)))
    images[0].save("first.png")
    assert_same(own.logits(["first.png"]), plain.logits(x[:1]))


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        ("a.jpg", "uint8", "Pass a list"),
        (["missing.jpg"], "uint8", "Cannot read missing.jpg"),
        (["text.jpg"], "uint8", "text.jpg is damaged"),
        (["text.jpg", None], "uint8", "Row 1 of x is of type NoneType"),
        (["text.jpg"], "float32", "Pass an array"),
    ],
)
def test_a_bad_image_is_named(x, dtype, message):
    Path("text.jpg").write_text("no image")
    with pytest.raises(InputError, match=message):
        checked_inputs(x, (8, 8, 3), dtype, None)


@pytest.mark.slow
def test_by_default_photographs_go_through_a_vit_and_a_few_make_a_class():
    colours = {"photos/cat": (200, 0, 0), "photos/dog": (0, 200, 0), "owls": (0, 0, 200)}
    for folder, colour in colours.items():
        for seed in range(3):
            photograph(f"{folder}/{seed}.jpg", seed, colour)
    photograph("unknown.jpg", 3, colours["owls"])
    paths, owls = sorted(Path("photos").glob("*/*.jpg")), sorted(Path("owls").glob("*.jpg"))
    own = Learner(paths, 100, encoder=peers.write_miniature("vit", "w"))
    own.observe(paths * 30, [path.parent.name for path in paths] * 30)
    own.observe(owls, ["owl"] * 3)
    own.export("model")
    assert jaxcl.load_model("model").predict(["unknown.jpg", paths[0]]).tolist() == ["owl", "cat"]
