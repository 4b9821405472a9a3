import json

import pytest

from cifar10_estimator import make_config
from cifar10_estimator.cluster.tf_config import read_tf_config
from tests.helpers import TINY, command, result_of

pytestmark = pytest.mark.no_exports

TWO = {"chief": ["a:1"], "worker": ["b:1"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'cluster': {}}", "not valid JSON"),
        ([], "not a JSON object"),
        ({"cluster": TWO}, 'needs a "task"'),
        ({"task": {"type": "chief"}}, 'no "cluster"'),
        ({"cluster": TWO, "task": {"type": "worker", "index": 1}}, "names worker 1"),
        ({"cluster": {"workers": ["a:1"]}, "task": {"type": "worker"}}, "role 'workers'"),
        ({"cluster": {"worker": "a:1"}, "task": {"type": "worker"}}, "list of addresses"),
        ({"cluster": {"worker": ["a"]}, "task": {"type": "worker"}}, "not host:port"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": {"type": "worker"}}, "two tasks"),
        ({"cluster": {**TWO, "master": ["c:1"]}, "task": {"type": "chief"}}, "more than one chief"),
        ({"cluster": {"ps": ["a:1"]}, "task": {"type": "ps"}}, "no chief or worker"),
        ({"cluster": {"worker": {"1": "b:1"}, "ps": ["a:1"]}, "task": {"type": "worker", "index": 1}}, "--num-workers"),
        ({"sparseCluster": {"worker": {"0": "b:1"}, "ps": []}, "task": {"type": "worker"}}, "enableDynamicWorker"),
        ({"cluster": {"worker": {}, "ps": ["a:1"]}, "task": {"type": "ps", "index": 1}}, "--num-workers"),
    ],
)
def test_a_malformed_tf_config_gets_one_line(config, message, monkeypatch, refused, tmp_path):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    assert message in refused(f"--job-dir={tmp_path}")


def test_the_older_master_and_a_cluster_of_one():
    old = {
        "cluster": {"worker": ["b:1"], "master": ["a:1"]},
        "task": {"type": "worker", "index": "0"},
        "environment": "cloud",
    }
    assert [task.name for task in read_tf_config(json.dumps(old), make_config(num_workers=2)).workers] == [
        "master-0",
        "worker-0",
    ]
    assert read_tf_config(json.dumps({"cluster": {"chief": ["a:1"]}, "task": {"type": "chief"}}), make_config()) is None


def test_addresses_may_be_given_by_index():
    given = {"cluster": {"worker": {"1": "b:1", "0": "a:1"}}, "task": {"type": "worker", "index": 1}}
    assert read_tf_config(json.dumps(given), make_config()).addresses == {"worker": ["a:1", "b:1"]}


@pytest.mark.parametrize("flags", [[], ["--job-dir=job"]])
def test_a_lone_master_takes_model_dir_with_a_trailing_slash(flags, tmp_path, monkeypatch, capsys):
    given = {"cluster": {"master": ["a:1"]}, "task": {"type": "master"}, "model_dir": f"{tmp_path}/job/"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(given))
    monkeypatch.chdir(tmp_path)
    command("--synthetic", f"--model={TINY}", "--train-steps=1", *flags)
    assert result_of(tmp_path / "job")["global_step"] == 1 and "model_dir" not in capsys.readouterr().err
