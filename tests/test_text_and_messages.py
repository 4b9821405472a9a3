import random
import re
import subprocess
import sys

import pytest

from cifar10_estimator import UserError
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.files import locked, read_text
from tests.helpers import PYTHON, ROOT, TINY


@pytest.mark.parametrize("text", ["", "0:café\n1:señal – í\n"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(text, end, encoding, tmp_path):
    mark = "\ufeff" * (encoding == "utf-16-be")
    (tmp_path / "file").write_bytes((mark + text.replace("\n", end)).encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_anything_else(encoding, tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        letters = rng.choice(["éüñ", "猫犬円盤", "😀👩", "брак", "고양이", "Ø£€–’"]) + "ab ,;\n"
        text = "".join(rng.choices(letters, k=rng.randint(1, 60))) + "\n"
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        ("横棒 円盤", "cp932"),
        ("合格 不合格", "gbk"),
        ("정상 불량", "cp949"),
        ("брак норма", "cp1251"),
        ("kočka kůň", "cp1250"),
    ],
)
def test_text_in_another_code_page_is_refused_and_not_garbled(names, encoding, tmp_path):
    rows = "".join(f"images/p{n:03}.png,{names.split()[n % 2]}\n" for n in range(50))
    (tmp_path / "file").write_bytes(rows.encode(encoding))
    with pytest.raises(UserError, match="save it as UTF-8"):
        read_text(tmp_path / "file")


def test_text_that_is_cut_within_a_character_is_named(tmp_path):
    (tmp_path / "file").write_bytes("seed=1".encode("utf-16")[:-1])
    with pytest.raises(UserError, match="file is damaged text"):
        read_text(tmp_path / "file")


def test_a_lock_excludes_others_until_its_block_ends(tmp_path):
    with locked(tmp_path / "file"), pytest.raises(BlockingIOError), locked(tmp_path / "file", wait=False):
        pass
    with locked(tmp_path / "file", wait=False):
        pass


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with ProgressBar("Checking", 4, delay=0, mininterval=0) as bar:
        for _ in range(4):
            bar.update()
    shown = capsys.readouterr().err
    assert re.findall(r"Checking: +(\d+)%", shown) == ["0", "25", "50", "75", "100"]
    assert ("\r" in shown, "█" in shown, "\n" not in shown) == (is_terminal,) * 3


def test_a_library_caller_can_show_silence_and_redirect_the_messages(tmp_path):
    script = f"""
import logging, sys
import cifar10_estimator as ce
ce.tower_devices(ce.make_config(num_gpus=0))  # compiles the kernels, if need be
log = logging.getLogger("cifar10_estimator")
def train(name):
    print("==", file=sys.stderr)
    ce.train(ce.make_config(synthetic=True, model="{TINY}", train_steps=1, job_dir="{tmp_path}/" + name))
train("shown")
log.setLevel(logging.ERROR)
train("silent")
log.setLevel(logging.INFO)
log.handlers = [logging.FileHandler("{tmp_path}/log")]
train("redirected")
"""
    done = subprocess.run([PYTHON, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    _, shown, silent, redirected = done.stderr.split("==\n")
    assert (silent, redirected, done.stdout) == ("", "", "")
    for text in (shown, (tmp_path / "log").read_text()):
        assert [text.count(words) for words in ("no GPU was found", "step 1/1", "Exported")] == [1, 1, 1]
