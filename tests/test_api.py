import subprocess
import sys

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import check_version, tf, v1
from examples import own_model_fn
from tests.helpers import PYTHON, ROOT, TINY, command, serve


def test_the_public_names_all_load_and_importing_defines_no_flags():
    assert all(getattr(ce, name) for name in ce.__all__)
    script = "import sys, cifar10_estimator; sys.exit('tensorflow' in sys.modules or 'absl' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_estimator_is_googles_and_another_tensorflow_is_refused():
    assert ce.Estimator.__module__ == "tensorflow_estimator.python.estimator.estimator"
    with pytest.raises(ce.UserError, match="2.19.0 is not supported"):
        check_version("2.19.0")


def test_an_own_model_fn_trains_on_our_towers(data_dir, tmp_path):
    metrics = own_model_fn.main(str(data_dir), str(tmp_path), steps=20)
    assert metrics["global_step"] == 20 and metrics["loss"] < 0.8 * np.log(10)


def test_our_estimator_trains_evaluates_and_exports_by_its_own_methods(data_dir, tmp_path):
    config = ce.make_config(data_dir=data_dir, job_dir=tmp_path, model=TINY, num_gpus=2, train_batch_size=8)
    estimator = ce.make_estimator(config)
    estimator.train(ce.make_input_fn(config), steps=3)
    assert estimator.evaluate(ce.make_input_fn(config, "eval"))["global_step"] == 3
    predicted = [one["probabilities"] for one in estimator.predict(ce.make_input_fn(config, "eval"))]

    def receiver():
        features = {"image": v1.placeholder(tf.uint8, [None, 32, 32, 3])}
        return ce.ServingInputReceiver(features, features)

    export = estimator.export_saved_model(str(tmp_path / "own"), receiver).decode()
    images = next(iter(ce.make_input_fn(config, "eval")()))[0]["image"]
    np.testing.assert_allclose(serve(export, image=images)["probabilities"], predicted, atol=1e-5)
    command("evaluate", f"--job-dir={tmp_path}")


def test_our_model_fn_fits_a_plain_estimator(data_dir, tmp_path):
    config = ce.make_config(data_dir=data_dir, model=TINY, num_gpus=0, train_batch_size=8)
    estimator = ce.Estimator(ce.make_model_fn(config), str(tmp_path))
    specs = ce.TrainSpec(ce.make_input_fn(config), 4), ce.EvalSpec(ce.make_input_fn(config, "validation"))
    metrics, _ = ce.train_and_evaluate(estimator, *specs)
    assert (metrics["global_step"], metrics["examples"]) == (4, 40)


def test_eager_towers_train_in_a_program_that_has_already_run_tensorflow(tmp_path):
    script = f"""
from cifar10_estimator import make_config, train
from cifar10_estimator.compat import tf
for eager in ("false", "true"):
    settings = dict(synthetic=True, model="{TINY}", num_gpus=2, train_steps=2, seed=1)
    print(train(make_config(job_dir="{tmp_path}/" + eager, eager=eager, **settings))["loss"])
    tf.constant(1) + 1
"""
    done = subprocess.run([PYTHON, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_graph, eagerly = map(float, done.stdout.split())
    assert eagerly == pytest.approx(in_graph, rel=1e-4)


def test_average_gradients_weights_towers_by_their_examples():
    gradients = [[tf.constant([1.0, 2.0]), None], [tf.constant([5.0, 6.0]), None], [tf.constant([np.nan] * 2), None]]
    averaged = ce.average_gradients(gradients, [3, 1, 0])
    assert (averaged[0].numpy().tolist(), averaged[1]) == ([2.0, 3.0], None)


def test_load_model_gives_a_checkpoints_averaged_weights_with_their_masks(data_dir, tmp_path):
    settings = {"model": TINY, "moving_average_decay": 0.9, "save_checkpoints_steps": 10, "train_batch_size": 8}
    pruning = "sparsity_function_end_step=10"
    result = ce.train(
        ce.make_config(data_dir=data_dir, job_dir=tmp_path, train_steps=30, pruning_hparams=pruning, **settings)
    )
    for choice, step in (("latest", 30), ("best", result["best_step"]), (20, 20)):
        network, weights = ce.load_model(tmp_path, choice)
        stored = tf.train.load_checkpoint(str(tmp_path / f"model.ckpt-{step}")).get_tensor
        mask = weights["conv2/kernel/mask"]
        assert type(network).__name__ == "Tiny" and mask.mean() == 0.5
        np.testing.assert_array_equal(weights["conv2/kernel"], stored("conv2/kernel/average") * mask)
        np.testing.assert_array_equal(weights["norm1/moving_mean"], stored("norm1/moving_mean"))
        assert not [name for name in weights if name.endswith(("/momentum", "/average"))]
    with pytest.raises(ce.UserError, match="no checkpoint of step 7"):
        ce.load_model(tmp_path, 7)
