import dataclasses
import subprocess
import sys

import pytest

from cifar10_estimator import make_config
from cifar10_estimator.cli import COMMANDS
from cifar10_estimator.cli.training_flags import parse_training
from tests.helpers import ROOT, command

ORIGINAL_DEFAULTS = {
    "num_gpus": 1,
    "num_layers": 44,
    "train_steps": 80000,
    "train_batch_size": 128,
    "eval_batch_size": 100,
    "momentum": 0.9,
    "weight_decay": 2e-4,
    "learning_rate": 0.1,
    "use_distortion_for_training": True,
    "sync": False,
    "num_intra_threads": 0,
    "num_inter_threads": 0,
    "log_device_placement": False,
    "batch_norm_decay": 0.997,
    "batch_norm_epsilon": 1e-5,
}


def config_of(*words):
    return parse_training(words, "", needs_job_dir=False)[0]


def test_the_originals_flags_and_defaults():
    assert {name: getattr(config_of(), name) for name in ORIGINAL_DEFAULTS} == ORIGINAL_DEFAULTS


@pytest.mark.parametrize("separator", "-_")
@pytest.mark.parametrize("name", ORIGINAL_DEFAULTS)
def test_each_of_the_originals_flags_sets_its_own_setting(name, separator):
    default = ORIGINAL_DEFAULTS[name]
    other = {bool: not default, int: default + 6, float: default / 2}[type(default)]
    assert config_of(f"--{name.replace('_', separator)}={other}") == dataclasses.replace(config_of(), **{name: other})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--use-distortion-for-training False", False),
        ("--use_distortion_for_training=false", False),
        ("--nouse_distortion_for_training", False),
        ("--no-use-distortion-for-training", False),
        ("--use-distortion-for-training 0 --sync", False),
        ("--use-distortion-for-training --sync", True),
        ("--use-distortion-for-training True", True),
    ],
)
def test_booleans_as_people_type_them(words, expected):
    assert config_of(*words.split()).use_distortion_for_training is expected


def test_spellings_in_circulation():
    config = config_of("--train_dir", "j", "--max_steps=1e3", "--is_cpu_ps=False", "--gradient-scale", "-1")
    assert (config.job_dir, config.train_steps, config.variable_strategy, config.gradient_scale) == (
        "j",
        1000,
        "GPU",
        -1,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flagfiles_and_hparams_files_as_editors_save_them(encoding, tmp_path):
    flags = "# a run\r\n--num-layers 20\r\n\r\n--job_dir=my jobs/a\r\n"
    flags += "--param-histograms=conv\\d\r\n--sync --seed=4 # why\r\n"
    (tmp_path / "flags").write_text(flags, encoding)
    (tmp_path / "text").write_text(
        "optimizer: adam  # why\r\nlr_factors = [1, 0.5]\r\nlr_boundary_steps=9\r\n", encoding
    )
    (tmp_path / "json").write_text('{"optimizer": "adam", "lr_factors": [1, 0.5], "lr_boundary_steps": [9]}', encoding)
    for kind in ("text", "json"):
        config = config_of(f"--flagfile={tmp_path}/flags", "--seed=5", f"--hparams={tmp_path / kind}")
        assert (config.num_layers, config.job_dir, config.param_histograms) == (20, "my jobs/a", r"conv\d")
        assert (config.sync, config.seed, config.optimizer, config.lr_factors) == (True, 5, "adam", (1, 0.5))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_comment_ends_with_its_line(end, tmp_path):
    (tmp_path / "text").write_bytes(f"# why{end}num_layers=8{end}momentum=0.5{end}".encode())
    config = config_of(f"--hparams={tmp_path}/text")
    assert (config.num_layers, config.momentum) == (8, 0.5)


def test_repeated_hparams_add_up():
    config = config_of("--hparams=momentum=0.1,num_layers=8", "--hparams", "momentum=0.2")
    assert (config.momentum, config.num_layers) == (0.2, 8)


def test_flags_beat_hparams_which_beat_the_recipe():
    config = make_config(recipe="fast", hparams="learning_rate=0.7,momentum=0.1,train_steps=9", momentum=0.2)
    assert (config.learning_rate, config.momentum, config.train_steps, config.train_epochs) == (0.7, 0.2, 9, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num-layers=21", "use 20 or 26"),
        ("--model=LENET", "did you mean lenet"),
        ("--num-layers=2", "use 8 or 14"),
        ("--num-layer=20", "did you mean --num-layers"),
        ("--mosaic=0.2", "no flag --mosaic; see --help."),
        ("--train-batch-size=0", "at least 1"),
        ("--learning-rate=nan", "a number"),
        ("--sync=maybe", "true or false"),
        ("--num-gpus", "needs a value"),
        ("--variable-strategy=TPU", "choose from"),
        ("--num-gpus=0 --variable-strategy=GPU", "contradicts"),
        ("--max_steps=5 --train-steps=6", "two spellings"),
        ("--num-workers=3", "names no cluster"),
        ("--require-gpus --synthetic", "No GPU was found"),
        ("--hparams=learning_rat=1", "did you mean learning_rate"),
        ("--hparams=absent.json", "neither a file nor a list"),
        ("--flagfile=absent", "does not exist"),
        ("--param-histograms=(", "regular expression"),
        ("--param-histograms=absent --synthetic --num-layers=8", "matches no variable"),
        ("--data-dir=hdfs://localhost/data", "local path"),
        ("--warm-start-from=gs:/bucket/job", "begin with gs://"),
        ("--profile-steps=5", "10:15"),
        ("--pruning_hparams=target_sparsty=0.9", "did you mean target_sparsity"),
        ("--pruning_hparams=target_sparsity=90", "below 1"),
    ],
)
def test_a_bad_flag_gets_one_line(words, message, refused, tmp_path):
    # A file for the data, so that a flag which has become valid cannot start a download.
    assert message in refused(f"--job-dir={tmp_path}/job", f"--data-dir={__file__}", *words.split())
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    "words", [*([name, "--help"] for name in COMMANDS), ["--num-layers=9"], ["evaluate"]], ids=" ".join
)
def test_help_and_flag_errors_never_import_tensorflow(words):
    script = "import sys; sys.modules['tensorflow'] = None; from cifar10_estimator.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=ROOT, capture_output=True, text=True)
    if "--help" in words:
        assert done.stdout.startswith("usage: ") and done.returncode == 0
    else:
        assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1 and done.returncode == 1


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({"optimizer": "adam"}, 1e-3),
        ({"optimizer": "adam", "learning_rate": 0.1}, 0.1),
        ({"optimizer": "muon"}, 0.02),
        ({"optimizer": "adamw", "recipe": "fast"}, 1e-3),
        ({"optimizer": "nesterov", "model": "lenet"}, 0.01),
        ({"optimizer": "momentum", "model": "mnist_convnet"}, 0.01),
        ({"optimizer": "sgd", "model": "keras:MobileNetV2"}, 1e-3),
        ({"optimizer": "adam", "recipe": "finetune"}, 1.5e-3),
    ],
)
def test_each_optimiser_has_its_own_rate(settings, rate):
    assert make_config(**settings).learning_rate == rate


@pytest.mark.no_exports
def test_the_opening_lines_name_the_optimiser_and_its_rate(tmp_path, capsys):
    flags = "--synthetic", "--model=tests.networks:Linear", "--optimizer=adam", f"--job-dir={tmp_path}"
    for steps in (1, 2):
        command(*flags, f"--train-steps={steps}")
        assert "by adam at a rate of 0.001" in capsys.readouterr().err
