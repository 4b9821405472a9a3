"""Folders as the Hub's are, with seeded weights, and photos to train them on."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import model_named
from tests.models.library_features import CONFIGS, PROCESSOR
from tests.models.timm_logits import seeded

GOLDEN = json.loads((Path(__file__).parents[1] / "models/library_features.json").read_text())
_TO_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def write_configuration(folder, config, processor=PROCESSOR):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "README.md").write_text("---\ntags:\n- vision\nlicense: cc-by-nc-4.0\n---\n# A model: for tests\n")
    return folder


def publish(name, parent):
    config, folder = CONFIGS[name], write_configuration(parent / name, CONFIGS[name])
    if shapes := GOLDEN[name].get("shapes"):
        blocks = range(config.get("num_hidden_layers", 12))
        shapes = {each.replace("*", str(block)): shape for each, shape in shapes.items() for block in blocks}
    else:
        ours, shapes = model_named(str(folder), (64, 64, 3), 2), {}
        for own, theirs in ours.foreign_names().items():
            prefix = f"{config['model_type']}." if "model_type" in config and own not in ours.head else ""
            shape = ours.weights[own].shape
            shapes[prefix + theirs] = [shape[axis] for axis in _TO_TORCH_AXES[len(shape)]]
    stored = {each: seeded(each, shape) for each, shape in shapes.items()}
    pytest.importorskip("safetensors.numpy").save_file(stored, folder / "model.safetensors")
    return folder


def write_photos(root, each=24, spread=110, first=0):
    """Three classes that differ in colour, by less than their photos do if `spread` is large."""
    for label, name in enumerate(("blue", "green", "red")):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + each):
            rng = np.random.default_rng([label, number])
            colour = 60 * np.eye(3)[2 - label] + rng.uniform(0, spread, 3)
            pixels = colour + rng.uniform(0, 60, (8 + number % 3, 11, 3))
            Image.fromarray(np.uint8(pixels)).resize((66, 50 + number % 7)).save(root / name / f"{number}.jpg")
    return root
