import re

import pytest

from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.schema import FLAGS
from tests.formats.record import flags_in
from tests.helpers import command


@pytest.fixture
def shown(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as ended:
            command(*words)
        assert ended.value.code == 0
        return capsys.readouterr().out

    return run


def test_twenty_flags_come_first_and_each_of_the_rest_is_under_one_topic(shown):
    text, every = shown("--help"), sorted(map(flag_name, FLAGS))
    assert len(flags_in(text)) == 20 and {"--job-dir", "--data-dir", "--num-gpus"} < set(flags_in(text))
    topics = re.findall(r"[\w-]+", re.search(r"one topic:([^.]+)", text)[1])
    assert sorted(flag for topic in topics for flag in flags_in(shown(f"--help={topic}"))) == every
    assert flags_in(shown("--helpfull")) == sorted([*every, "--hparams"])


def test_a_command_shows_only_the_flags_that_it_takes(shown):
    assert {"--num-gpus", "--precision"} <= set(flags_in(shown("predict", "--help=devices")))
    assert "--sync-batch-norm" in shown("--helpfull") and "--sync-batch-norm" not in shown("predict", "--helpfull")
    assert flags_in(shown("convert", "--help")) == flags_in(shown("convert", "--helpfull"))


def test_an_unknown_topic_gets_the_nearest(refused):
    assert refused("--help=optimizer") == "Error: There is no help on 'optimizer'; did you mean optimiser?"
