"""Writes a set with repeats: python -m benchmarks.repeats copies|frames SOURCE TARGET SUBJECTS EACH

SOURCE has class folders in train/ and test/. TARGET/train gets EACH images of so many of its photos, and TARGET/test
one image of each of 300 others. The files' names say nothing of their subjects.
"""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def copies(photo: Image.Image, count: int, rng: random.Random) -> Iterator[Image.Image]:
    """Mirrored, turned, tilted, cropped and relit."""
    for _ in range(count):
        copy = ImageOps.mirror(photo) if rng.random() < 0.5 else photo
        copy = copy.rotate(rng.choice([0, 0, 90, 270]), expand=True).rotate(rng.uniform(-15, 15), Image.BILINEAR)
        share = rng.uniform(0.8, 1)
        left, top = (rng.uniform(0, 1 - share) * side for side in copy.size)
        copy = copy.crop((left, top, left + share * copy.width, top + share * copy.height))
        yield ImageEnhance.Brightness(copy).enhance(rng.uniform(0.75, 1.25))


def frames(photo: Image.Image, count: int, rng: random.Random) -> Iterator[Image.Image]:
    """Of a noisy camera that pans, zooms and rolls."""
    first, last = ([rng.random(), rng.random(), rng.uniform(0.6, 0.9), rng.uniform(-8, 8)] for _ in range(2))
    for across, down, share, degrees in np.linspace(first, last, count):
        left, top = across * (1 - share) * photo.width, down * (1 - share) * photo.height
        box = left, top, left + share * photo.width, top + share * photo.height
        frame = np.asarray(photo.rotate(degrees, Image.BILINEAR).resize((256, 256), Image.BILINEAR, box))
        noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 3, frame.shape)
        yield Image.fromarray(np.uint8((frame + noise).clip(0, 255)))


def main(kind: str, source: str, target: str, subjects: str, each: str) -> None:
    rng, make = random.Random(0), {"copies": copies, "frames": frames}[kind]
    for subset, photos, count in (("train", int(subjects), int(each)), ("test", 300, 1)):
        paths = sorted(Path(source, subset).glob("*/*"))
        for path in rng.sample(paths, min(photos, len(paths))):
            if subset == "test" and not Path(target, "train", path.parent.name).exists():
                continue
            (folder := Path(target, subset, path.parent.name)).mkdir(parents=True, exist_ok=True)
            photo = ImageOps.contain(Image.open(path).convert("RGB"), (320, 320))
            for image in make(photo, count, rng):
                image.save(folder / f"{rng.getrandbits(64):016x}.jpg", quality=88)


if __name__ == "__main__":
    main(*sys.argv[1:])
