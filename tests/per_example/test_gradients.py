import csv
import functools

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.data.records.manifest import CIFAR10_CLASSES
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.contract import Context, Role
from cifar10_estimator.reporting.meters import NoiseScale
from cifar10_estimator.tasks.single_label import cross_entropy
from cifar10_estimator.training.step.measures import noise_terms
from tests.helpers import (
    TINY,
    TINY_PLAIN,
    assert_same,
    cifar_batches,
    command,
    events,
    untied,
    with_slow,
    write_records,
)

pytestmark = pytest.mark.no_exports

LABELS = np.array([3, 1, 4, 1, 5])


@functools.cache
def problem(model, data_format="channels_last"):
    """A network with its first kernel pruned, five images, and their gradients taken one at a time."""
    settings = {"synthetic": True, "num_layers": 8, "theta_init": 0.5, "center": True, "data_format": data_format}
    network, weights = ce.create_network(ce.make_config(model=model, **settings))
    rng, specs = np.random.default_rng(0), model_of(network).weights
    weights = {
        name: value + np.float32(0.1) * (specs[name].role is not Role.KERNEL) for name, value in untied(weights).items()
    }
    pruned = next(name for name, spec in specs.items() if spec.role is Role.KERNEL)
    last = [name for name, spec in specs.items() if spec.role is Role.KERNEL][-1]
    masks = {name: (rng.random(specs[name].shape) < 0.7).astype(np.float32) for name in (pruned, last)}
    images = rng.integers(0, 256, (5, *network.shape), np.uint8)

    def gradient(rows):
        own = {name: tf.constant(value) for name, value in weights.items()}
        with tf.GradientTape() as tape:
            tape.watch(own)
            masked = own | {name: own[name] * masks[name] for name in masks}
            logits = model_of(network).apply(masked, {"image": images[rows]}, Context()).outputs["logits"]
            loss = tf.reduce_mean(cross_entropy(logits, LABELS[rows]))
        return tape.gradient(loss, {name: own[name] for name in own if specs[name].trainable})

    # Each is given twice, as oneDNN is very slow on a batch of one.
    each = tf.nest.map_structure(lambda *rows: np.stack(rows), *(gradient([row, row]) for row in range(5)))
    return (
        (network, weights | {f"{name}/mask": mask for name, mask in masks.items()}, images, LABELS),
        each,
        gradient(range(5)),
    )


def check(arguments, each, batch, **options):
    gradients = ce.per_example_gradients(*arguments, **options)
    assert gradients.keys() == each.keys()
    for name, expected in each.items():
        np.testing.assert_allclose(gradients[name], expected, atol=1e-5 * max(1, np.abs(expected).max()), err_msg=name)
    assert_same({name: np.mean(value, 0) for name, value in gradients.items()}, batch)
    norms = np.sqrt(sum(np.square(value, dtype=np.float64).reshape(5, -1).sum(1) for value in each.values()))
    np.testing.assert_allclose(ce.per_example_gradient_norms(*arguments, **options), norms, rtol=1e-5)


@pytest.mark.parametrize("method", ["layerwise", "vectorized", "copies", "jacobian"])
@pytest.mark.parametrize("case", [(TINY_PLAIN,), (TINY, "channels_first")], ids=str)
def test_every_method_equals_one_example_at_a_time(method, case):
    check(*problem(*case), method=method)


@pytest.mark.parametrize(
    "model",
    with_slow(
        ["resnet", "cifarnet"], ["resnet_v2", "resnet_scalenorm", "resnet_theta", "lenet", "mnist_convnet", "sprintnet"]
    ),
)
def test_layerwise_on_the_built_in_models(model):
    check(*problem(model))


def test_chunks_and_towers_change_nothing():
    check(*problem(TINY_PLAIN), memory_mb=0.01, devices=["/device:CPU:0", "/device:CPU:1"])


def test_in_a_graph():
    arguments, each, _ = problem(TINY)
    with tf.Graph().as_default(), v1.Session() as session:
        assert_same(session.run(ce.per_example_gradients(*arguments)), each)


def test_layerwise_refuses_a_weight_that_it_cannot_follow():
    network, weights = ce.create_network(ce.make_config(model="tests.networks:RawWeight", synthetic=True))
    arguments = network, weights, np.zeros((5, 32, 32, 3), np.uint8), LABELS
    with pytest.raises(ce.UserError, match="matrix.*vectorized"):
        ce.per_example_gradients(*arguments)
    assert ce.per_example_gradients(*arguments, method="vectorized")["matrix"].shape == (5, 3, 10)


def test_score_ranks_wrong_labels_first(trained, data_dir, tmp_path):
    labels, planes = cifar_batches()["data_batch_1"]
    wrong = np.where(np.arange(40) < 4, (labels + 5) % 10, labels)
    for subset in ("train", "validation", "eval"):
        write_records(
            tmp_path / f"{subset}.tfrecords", [{"image": p.tobytes(), "label": y} for p, y in zip(planes, wrong)]
        )
    command(
        "gradients",
        "score",
        f"--job-dir={trained}",
        f"--data-dir={tmp_path}",
        f"--output={tmp_path}/s.csv",
        "--eval-batch-size=20",
    )
    with open(tmp_path / "s.csv") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["id", "label", "predicted", "loss", "gradient_norm"] and len(rows) == 40
    assert {row[column] for row in rows for column in ("label", "predicted")} <= set(CIFAR10_CLASSES)
    assert len({row["id"] for row in rows[:8]} & {"0", "1", "2", "3"}) >= 3
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_times_methods_and_writes_graphs(tmp_path, capsys):
    command(
        "gradients",
        "benchmark",
        f"--models={TINY}",
        "--batch-sizes=2",
        "--methods=batch,norms",
        f"--job-dir={tmp_path}",
    )
    assert "ms/example" in capsys.readouterr().out
    assert [events(folder).Tags()["graph"] for folder in tmp_path.iterdir()] == [True, True]


def test_the_noise_scale_of_a_problem_built_to_have_one():
    """Example gradients are G + noise, with |G|² = 4 and a total variance of 200: the scale is 50."""
    rng, sizes, scale = np.random.default_rng(0), [24, 5, 3], NoiseScale(decay=1.0)
    for _ in range(1000):
        examples = 0.2 + np.sqrt(2) * rng.standard_normal((32, 100), np.float32)
        towers = [part.sum(0) / 32 for part in np.split(examples, np.cumsum(sizes)[:-1])]
        terms = noise_terms(
            tf.constant([g @ g for g in towers], tf.float32), sizes, np.float32(sum(towers) @ sum(towers))
        )
        scale.add({name: float(value) for name, value in terms.items()})
    assert scale.value == pytest.approx(50, rel=0.05)
    two = noise_terms(tf.constant([25.0, 4.0]), [1, 1], np.float32(41))  # (3, 4) and (2, 0)
    assert float(two["gradient_noise/tower_agreement"]) == pytest.approx(0.6)
