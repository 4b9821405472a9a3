"""What XLA compiles for a GPU, and when."""

import shutil

import pytest

from tests.gpu import programs
from tests.helpers import TINY
from tests.pretrained.published import write_photos

pytestmark = pytest.mark.no_exports


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "most_megabytes"),
    [(["--model=resnet18", "--train-batch-size=128"], 6500), (["--recipe=sprint_wide"], 1450)],
    ids=str,
)
def test_a_tower_moves_few_bytes_and_scatters_none(flags, most_megabytes, on_gpus, data_dir, tmp_path):
    data = "--synthetic" if most_megabytes == 6500 else f"--data-dir={data_dir}"
    on_gpus("benchmark", data, *flags, "--steps=1", "--warmup=1", dump=tmp_path).succeeded()
    (tower,), (update,) = (programs.compiled(tmp_path, name) for name in ("run_tower", "update"))
    assert most_megabytes / 2 < tower.megabytes <= most_megabytes and not tower.kernels_with("scatter")
    assert len(update.kernels) <= 50


@pytest.mark.slow
def test_a_repeated_or_resumed_job_compiles_nothing_and_no_pixel_travels_twice(on_gpus, tmp_path):
    write_photos(tmp_path / "photos")
    flags = [f"--data-dir={tmp_path / 'photos'}", f"--model={TINY}", "--preprocessing=photo", "--image-size=32"]
    flags += ["--mixup=0.2", "--random-erasing=0.5", "--lr-schedule=cosine", "--num-gpus=2"]

    def compiled(job, *more):
        ran = on_gpus(
            *flags, f"--job-dir={tmp_path / job}", *more, dump=tmp_path / "dump", XDG_CACHE_HOME=tmp_path / "cache"
        )
        found = programs.compiled(tmp_path / "dump")
        shutil.rmtree(tmp_path / "dump", ignore_errors=True)
        return ran.succeeded(), len(found)

    ran, count = compiled("first", "--train-steps=300", "--seed=1")
    sent = sum(event.size for event in ran.events if event.name.startswith("copy from"))
    assert count >= 3 and sent < 300 * 128 * 32 * 32 * 3 / 2 and "Decoding" in ran.err
    assert compiled("second", "--train-steps=5", "--seed=2", "--learning-rate=0.3")[1] == 0
    assert compiled("second", "--train-steps=9", "--learning-rate=0.3")[1] == 0

    for number, path in enumerate(tmp_path.glob("cache/*/programs/*/*.pb")):  # as a power cut might leave them
        path.write_bytes(path.read_bytes()[: number * 200])
    assert compiled("second", "--train-steps=12", "--learning-rate=0.3")[1] >= 3
