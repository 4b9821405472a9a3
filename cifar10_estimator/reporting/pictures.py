"""Pictures for TensorBoard and for files."""

import io
import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.label_kinds import LabelKind
from cifar10_estimator.tasks.contract import Mistake

MOST_DRAWN_CLASSES = 100
_FONT_SIZE = 12


def png(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()


def class_caption(names: Sequence[str], number: int) -> str:
    """Pillow's own font has few letters outside ASCII, so a name with any is shown by its number."""
    return names[number] if names[number].isascii() and names[number].isprintable() else f"#{number}"


def class_key(names: Sequence[str], shown: Iterable[int]) -> list[tuple[str, str]]:
    """The captions among these that are numbers, each with its class's name."""
    pairs = ((class_caption(names, number), names[number]) for number in sorted(set(shown)))
    return [(caption, name) for caption, name in pairs if caption != name]


def sheet(images: np.ndarray, captions: Sequence[str] = ()) -> Image.Image:
    """uint8 images in a grid, enlarged if small, each with any caption under it."""
    count, rows, columns, _ = images.shape
    zoom = max(1, (96 if captions else 56) // max(rows, columns))
    caption_height = (_FONT_SIZE + 4) * max((caption.count("\n") + 1 for caption in captions), default=0)
    cell_width, cell_height = columns * zoom + 4, rows * zoom + 4 + caption_height
    across = math.ceil(math.sqrt(count))
    canvas = Image.new("RGB", (across * cell_width, math.ceil(count / across) * cell_height), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(_FONT_SIZE)
    for number, pixels in enumerate(images):
        left, top = number % across * cell_width + 2, number // across * cell_height + 2
        tile = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (rows, columns, 3))))
        canvas.paste(tile.resize((columns * zoom, rows * zoom), Image.Resampling.NEAREST), (left, top))
        if captions:
            lines = (line[: cell_width // 6] for line in captions[number].splitlines())
            draw.text((left, top + rows * zoom), "\n".join(lines), "black", font, spacing=2)
    return canvas


def captions_of(labels: np.ndarray, kind: LabelKind, names: Sequence[str]) -> list[str]:
    return kind.texts(labels, [class_caption(names, number) for number in range(len(names))]).tolist()


def mistakes_sheet(examples: Examples, mistakes: Sequence[Mistake], data: DataSpec) -> Image.Image:
    kind, names = data.kind, data.class_names
    positions = np.array([each.position for each in mistakes])
    truths = captions_of(examples.labels[positions], kind, names)
    answers = captions_of(np.array([each.predicted for each in mistakes]), kind, names)
    captions = []
    for mistake, truth, answer in zip(mistakes, truths, answers):
        confidence = "said" if mistake.probability is None else f"{mistake.probability:.0%}"
        captions.append(f"true {truth}\n{confidence} {answer}")
    return sheet(examples.read(positions), captions)


def confusion_picture(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """True classes run down, predicted ones across."""
    # Ten classes fit TensorBoard's card, which would otherwise drop pixels from the text.
    has_numbers = len(names) <= 20
    cell, margin = 24 if has_numbers else 12, 76
    side = margin + cell * len(names)
    font = ImageFont.load_default(10)
    labels = Image.new("RGB", (margin, side), "white")
    for number in range(len(names)):
        name = class_caption(names, number)
        ImageDraw.Draw(labels).text((4, margin + (number + 0.5) * cell), name[:13], "black", font, "lm")
    canvas = Image.new("RGB", (side, side), "white")
    canvas.paste(labels.rotate(90, expand=True), (0, 0))
    canvas.paste(labels, (0, 0))
    draw = ImageDraw.Draw(canvas)
    draw.text((4, margin - 46), "across:\npredicted\ndown: true", "gray", font)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    for (row, column), share in np.ndenumerate(shares):
        left, top, ink = margin + column * cell, margin + row * cell, math.sqrt(share)
        draw.rectangle(
            (left, top, left + cell, top + cell), (255 - int(235 * ink), 255 - int(170 * ink), 255 - int(95 * ink))
        )
        if has_numbers:
            centre = left + cell / 2, top + cell / 2
            draw.text(centre, str(int(counts[row, column])), "white" if ink > 0.6 else "black", font, "mm")
    return canvas
