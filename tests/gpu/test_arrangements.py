"""Other ways to use GPUs, and GPUs that cannot be used."""

import importlib.util
import os
import re
from collections import Counter

import pytest

from tests.gpu import programs, standin
from tests.helpers import COLD_MAIN, ROOT, SMOOTH_LARGE, TINY, assert_same, command, latest, result_of, with_slow
from tests.pretrained.published import publish, write_photos

pytestmark = pytest.mark.no_exports

GIB = 2**30


@pytest.fixture
def tiny(data_dir, tmp_path):
    return [f"--data-dir={data_dir}", f"--job-dir={tmp_path}", f"--model={TINY}", "--train-steps=4"]


@pytest.mark.slow
def test_two_towers_open_two_gpus_and_keep_to_their_share_of_memory(on_gpus, tiny):
    ran = on_gpus(*tiny, "--num-gpus=2", "--nogpu-memory-growth", "--gpu-memory-fraction=0.25").succeeded()
    assert ran.count("open context") == {0: 1, 1: 1}
    for gpu in (0, 1):
        taken = sum(event.size for event in ran.events if (event.name, event.gpu) == ("take memory", gpu))
        assert taken == pytest.approx(4 * GIB, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["registers", "convnext", "mobilenetv3_small_050"])
def test_a_hub_model_is_probed_and_fine_tuned_on_all_four_in_bfloat16(name, on_gpus, tmp_path):
    flags = [f"--model={publish(name, tmp_path)}", "--synthetic", "--image-size=32", "--stochastic-depth=0.1"]
    flags += ["--fit-head", "--train-steps=3", "--num-gpus=4", f"--job-dir={tmp_path / 'job'}"]
    ran = on_gpus(*flags, dump=tmp_path / "dump").succeeded()
    assert ran.count("all-reduce") == dict.fromkeys(range(4), 3) and "Warning" not in ran.err
    (tower,) = programs.compiled(tmp_path / "dump", "run_tower")
    assert tower.products.count("bf16") >= max(9, len(tower.products) - 3)  # the head keeps to float32


@pytest.mark.slow
def test_autos_trials_run_on_all_four_and_share_one_upload(on_gpus, tmp_path):
    flags = [f"--model={publish('convnext', tmp_path)}", f"--data-dir={write_photos(tmp_path / 'photos', 40)}"]
    flags += ["--time-budget-minutes=60", "--image-size=32", "--group-column=none", "--num-gpus=4"]
    flags += ["--resize=squash"]  # trying crops would upload the sample in that form too
    ran = on_gpus(*flags, f"--job-dir={tmp_path / 'job'}").succeeded()
    assert "probed: accuracy" in ran.err and "trained whole: accuracy" in ran.err
    trial_steps, job_steps = int(re.search(r"step 1/(\d+)", ran.err)[1]), result_of(tmp_path / "job")["global_step"]
    assert ran.count("all-reduce") == dict.fromkeys(range(4), trial_steps + job_steps)
    sample, held_out = (int(re.search(rf"{way}: .* on (\d+) held-out", ran.err)[1]) for way in ("probed", "whole"))
    sent = Counter((event.gpu, event.size / (32 * 32 * 3)) for event in ran.events if event.name.endswith(" host"))
    assert [(sent[gpu, sample], sent[gpu, sample - held_out]) for gpu in range(4)] == [(1, 0)] * 4


def test_an_older_gpu_gets_float16_and_data_that_does_not_fit_comes_from_pinned_memory(on_gpus, tiny, tmp_path):
    ran = on_gpus(*tiny, "--num-gpus=1", "--cache-mb=0", "--steps-per-call=2", STANDIN_CC=70).succeeded()
    assert "loss_scale/scale" in latest(tmp_path)
    chunks = [event.name for event in ran.events if event.size == 2 * 128 * 32 * 32 * 3]
    assert len(chunks) >= 2 and set(chunks) == {"copy from pinned host"}


@pytest.mark.slow
def test_synchronised_batch_norm_runs_on_all_four(on_gpus, tiny, tmp_path):
    ran = on_gpus(*tiny, "--num-gpus=4", "--sync-batch-norm").succeeded()
    assert ran.count("launch TensorFlow kernel") == {} and "has no effect" not in ran.err
    (sums,) = set(ran.count("all-reduce").values())  # each norm's two, and the gradients'
    assert sums > 4 and sums % 8 == 4 and ran.count("copy between GPUs") == {}
    assert result_of(tmp_path)["global_step"] == 4
    assert "loss_scale/scale" not in latest(tmp_path)


@pytest.mark.parametrize(
    ("servers", "more", "sums"), with_slow([(0, [], 1)], [(1, ["--sync"], 1), (0, ["--half-messages"], 3)]), ids=str
)
def test_a_clusters_gpus_meet_by_nccl(servers, more, sums, on_gpus, tiny, tmp_path):
    cluster = ["--workers=2", f"--ps={servers}", *["--evaluator"] * servers]
    ran = on_gpus("launch", *cluster, "--", *tiny, "--num-gpus=2", "--require-gpus", *more).succeeded()
    assert ran.count("open context") == {0: 2, 1: 2}, ran.err  # each process counts its own GPUs from 0
    assert ran.count("all-reduce") == dict.fromkeys((0, 1), 2 * 4 * sums) and result_of(tmp_path)["global_step"] == 4
    *_, whole = sizes = sorted({event.size for event in ran.events if event.name == "all-reduce"})
    to_host = [event for event in ran.events if event.name == "copy to host" and abs(event.size - whole) < 32]
    assert len(to_host) == 2 * 4 * servers  # only parameter servers need the gradients there
    assert sums == 1 or sizes[1] == pytest.approx(whole / 2, rel=0.2)


@pytest.mark.slow
def test_a_cluster_sends_most_of_a_large_model_before_the_backward_pass_ends(on_gpus, tiny):
    words = "launch", "--workers=2", "--ps=0", "--", *tiny, f"--model={SMOOTH_LARGE}", "--require-gpus"
    ran = on_gpus(*words, STANDIN_CONVOLUTION_NS=200_000_000).succeeded()
    first, second = [event.size for event in ran.events if event.name == "all-reduce"][-3::2]
    assert ran.count("all-reduce") == {0: 2 * 4 * 2} and first > 1.5 * second
    names = [event.name for event in ran.events]
    sums = [place for place, name in enumerate(names) if name == "all-reduce"]
    assert "launch cuDNN" in names[sums[-3] : sums[-2]]


@pytest.mark.slow
def test_a_keras_model_and_users_transforms_get_the_gpu_step(on_gpus, tiny):
    own = ["--model=examples/keras_net.py:build", "--worker-transforms=examples.top_k:TopK", "--mixup=0.2"]
    ran = on_gpus(
        *tiny, *own, "--num-gpus=4", "--steps-per-call=4", "--gpu-memory-fraction=0.25", "--nogpu-memory-growth"
    )
    assert ran.succeeded().count("all-reduce") == dict.fromkeys(range(4), 4) and "has no effect" not in ran.err
    assert sum(event.size for event in ran.events if event.name == "take memory") == pytest.approx(16 * GIB, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--sync-batch-norm"]], ids=str)
def test_one_gpu_that_runs_out_of_memory_ends_the_run(more, on_gpus, tmp_path):
    flags = ["--synthetic", "--num-layers=8", f"--job-dir={tmp_path}"]
    command(*flags, "--train-steps=1")
    before = latest(tmp_path)
    ran = on_gpus(*flags, "--train-steps=3", "--num-gpus=2", "--train-batch-size=1024", *more, STANDIN_SHORT=1)
    assert ran.code == 1 and "Error: Out of memory on GPU 1, and the checkpoint of step 1 is kept;" in ran.err
    assert_same(latest(tmp_path), before, 0)


def test_an_error_on_one_tower_in_a_later_step_ends_the_run_with_its_cause(on_gpus, tiny):
    flags = ["--model=tests.networks:Failing", "--noxla", "--num-gpus=3", "--train-batch-size=7", "--train-steps=9"]
    ran = on_gpus(*tiny, *flags, "--save-checkpoints-steps=2", "--eval-every-steps=9")
    assert ran.code == 1 and "Traceback" not in ran.err
    assert re.fullmatch(r"Error: .*the first tower fails.*checkpoint of step 4 is kept.*", ran.err.splitlines()[-1])


@pytest.mark.parametrize("build", ["augmented", pytest.param("with_rand_augment", marks=pytest.mark.slow)])
def test_keras_layers_that_xla_lacks_train_with_the_default_flags(build, on_gpus, tiny, tmp_path):
    ran = on_gpus(*tiny, f"--model=tests.keras_models.builders:{build}", "--num-gpus=2").succeeded()
    assert "runs without XLA" in ran.err and ran.count("all-reduce") == {0: 4, 1: 4}
    assert result_of(tmp_path)["global_step"] == 4


def test_launch_hands_out_no_gpu_that_does_not_exist(on_gpus, tiny):
    ran = on_gpus("launch", "--workers=2", "--", *tiny, "--num-gpus=2", CUDA_VISIBLE_DEVICES="1,2,3")
    assert (ran.code, ran.err) == (
        1,
        "Error: 2 workers with --num-gpus=2 need 4 GPUs, and there are 3; lower --workers or --num-gpus.\n",
    )


@pytest.mark.slow
def test_a_library_that_does_not_load_is_named(on_gpus, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    for library in standin.build().glob("*.so*"):
        (folder / library.name).symlink_to(ROOT / "README.md" if "cudnn" in library.name else library)
    ran = on_gpus(*tiny, "--require-gpus", LD_LIBRARY_PATH=folder)
    assert ran.code == 1 and re.fullmatch(r"Error: No GPU was found: .*libcudnn.so.9 .*invalid ELF.*\n", ran.err)


def test_a_broken_driver_is_named_as_the_run_falls_to_the_cpu(on_gpus, tiny):
    ran = on_gpus(*tiny, STANDIN_INIT_ERROR=803).succeeded()
    assert "so 1 tower runs on the CPU: NVIDIA's driver fails with CUDA error 803" in ran.err


@pytest.mark.parametrize(("visible", "towers"), [("0,1,2,3", 4), ("2,3", 2), ("1", 1)])
def test_run_sh_counts_the_visible_gpus(visible, towers, on_gpus, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to("/bin/echo")
    (tmp_path / ".installed-gpu").touch()
    os.utime(tmp_path / ".installed-gpu", (2**33, 2**33))
    ran = on_gpus("--synthetic", program=[ROOT / "run.sh"], VENV=tmp_path, CUDA_VISIBLE_DEVICES=visible)
    assert f",num_gpus={towers}," in ran.succeeded().out


@pytest.mark.slow
def test_a_tensorflow_1_script_trains_and_evaluates_on_a_gpu(on_gpus, data_dir, tmp_path):
    if not importlib.util.find_spec("tf_slim"):
        pytest.skip("needs the `tf1` extra")
    script = ROOT / "tests/tf1/resnet_script.py"
    flags = [f"--data_dir={data_dir}", f"--job_dir={tmp_path}/job", "--hparams=device=/gpu:3"]
    ran = on_gpus("run", script, *flags, program=COLD_MAIN)
    assert ran.succeeded().out.startswith("4 ") and ran.count("launch cuDNN")[3] >= 4 * 7  # steps × convolutions
