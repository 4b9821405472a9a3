"""Damaged input to the parsers that we wrote ends in a result or in one line, within a cap on memory and time."""

import gzip
import json
import logging
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cifar10_estimator import UserError, make_config
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.cluster.tf_config import model_dir_in, read_tf_config
from cifar10_estimator.compat import tf
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.sources import cifar, folder, idx
from cifar10_estimator.data.sources.source import ReadOptions
from tests.helpers import PYTHON, ROOT, encoded, example_of, write_records

ROUNDS, MOST_MORE_BYTES, MOST_CPU_SECS_A_CASE = 150, 2**30, 10
PIECES = [b"", b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"9" * 5000, b'"', b"\n", b",", b"[" * 2000, b"-1", b"1e999"]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(content) + 1)
        piece = PIECES[rng.integers(len(PIECES))] if rng.random() < 0.5 else rng.bytes(1)
        content[at : at + rng.choice([0, 1, len(piece), 20])] = piece
    return bytes(content)


def parsers(root):
    """Each is a clean input, and a function that reads one."""

    def in_file(name, read):
        def run(content):
            (root / name).write_bytes(content)
            return read((root / name).parent)

        (root / name).parent.mkdir(exist_ok=True)
        return run

    def open_records(data_dir):
        examples = open_dataset(make_config(data_dir=data_dir, image_size=None)).subsets["train"]
        examples.read(np.arange(1))

    def one_record(content):
        with tf.io.TFRecordWriter(str(root / "example/train.tfrecords")) as writer:
            for _ in range(4):
                writer.write(content)
        open_records(root / "example")

    def tf_config(content):
        text = content.decode(errors="replace")
        read_tf_config(text, make_config()), model_dir_in(text)

    example = {"image": bytes(12), "label": [0, 1], "height": 2, "width": 2, "depth": 3, "id": b"a"}
    for name in ("example", "names", "manifest", "table/images", "lines/images", "idx", "pickle"):
        (root / name).mkdir(parents=True)
    for name in ("names", "manifest"):
        write_records(root / name / "train.tfrecords", [example] * 4)
    for n in range(4):
        for name in ("table", "lines"):
            (root / f"{name}/images/{n}.png").write_bytes(encoded(np.zeros((2, 2), np.uint8)))
    (root / "idx/train-images-idx3-ubyte").write_bytes(bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)]))
    batch = pickle.dumps({b"data": np.zeros((1, 3072), np.uint8), b"fine_labels": [1]}, 2)
    for name in ("train", "test"):
        (root / "pickle" / name).write_bytes(batch)
    subsets = ("train", "validation", "eval")
    manifest = {"format_version": 1, "dataset": "idx", "shape": [2, 2, 3], "class_names": ["a", "b"]}
    manifest |= {"counts": dict.fromkeys(subsets, 4), "files": dict.fromkeys(subsets, ["train.tfrecords"])}
    cluster = {"cluster": {"chief": ["a:1"], "worker": {"0": "b:1"}}, "task": {"type": "worker", "index": 0}}
    tensor = example | {"image": tf.io.serialize_tensor(np.zeros((2, 2, 3), np.uint8)).numpy()}

    def with_flag(flag):
        return lambda path: parse_training([f"--{flag}={path}/file"], "", needs_job_dir=False)

    return {
        "example": (example_of(example), one_record),
        "tensor": (example_of(tensor), one_record),
        "gzip": (
            gzip.compress((root / "names/train.tfrecords").read_bytes()),
            in_file("gzip/train.tfrec", open_records),
        ),
        "names": (b"0:cat\n1:dog\n", in_file("names/labels.txt", open_records)),
        "manifest": (json.dumps(manifest).encode(), in_file("manifest/manifest.json", open_records)),
        "table": (
            b'id,label,split\n0,"a",train\n1,b,train\n2.png,a,val\n3,b,test\n',
            in_file("table/labels.csv", lambda path: folder.read_folder(path, ReadOptions())),
        ),
        "lines": (
            b"".join(b'{"file": "%d.png", "tags": ["a", "%d"], "x": 1.5}\n' % (n, n % 2) for n in range(4)),
            in_file(
                "lines/labels.jsonl",
                lambda path: folder.read_folder(path, ReadOptions(make_config(task="multi_label"))),
            ),
        ),
        "idx": (bytes([0, 0, 12, 1, 0, 0, 0, 2, *[0] * 7, 1]), in_file("idx/train-labels-idx1-ubyte", idx.read_idx)),
        "pickle": (pickle.dumps({b"fine_label_names": [b"a", b"b"]}, 2), in_file("pickle/meta", cifar.read_cifar100)),
        "flagfile": (
            b"--num-layers 20\n--lr-factors='1,0.1,1,1' # why\n",
            in_file("flags/file", with_flag("flagfile")),
        ),
        "hparams": (b"lr_factors=[1,0.1,1,1], seed=3\nmodel: 'lenet'", in_file("hparams/file", with_flag("hparams"))),
        "json": (b'{"lr_factors": [1, 0.1, 1, 1], "seed": 3}', in_file("json/file", with_flag("hparams"))),
        "tf_config": (json.dumps(cluster).encode(), tf_config),
    }


def fuzz(rounds):
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        every, faults = parsers(Path(scratch)), {}
        for clean, read in every.values():
            read(clean)
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MOST_MORE_BYTES,) * 2)
        for name, (clean, read) in every.items():
            for seed in range(rounds):
                signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECS_A_CASE)  # its signal ends the process
                try:
                    read(damaged(clean, np.random.default_rng(seed)))
                except UserError:
                    pass
                except Exception as error:
                    faults.setdefault((name, type(error)), f"{name}, seed {seed}: {error!r:.200}")
    sys.exit("\n".join(faults.values()) or None)


def test_damaged_input_never_crashes_a_parser(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = subprocess.run([PYTHON, "-m", __name__, str(ROUNDS)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    fuzz(int(sys.argv[1]))
