"""What people call the subsets."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cifar10_estimator.errors import UserError

SUBSET_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "eval"),
}
_FILLERS = {"set", "data", "dataset", "split", "seg", "images", "image", "imgs", "img"}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def split_word_in(name: str) -> str | None:
    """Of a file's name, such as `mnist_train` or `trainLabels`: the last word that names a subset."""
    return next((word for word in reversed(words_of(name)) if word in SUBSET_OF), None)


def subsets_in_name(name: str) -> set[str]:
    return {SUBSET_OF[word] for word in words_of(name) if word in SUBSET_OF}


def subset_named(name: str) -> str | None:
    """The subset that a whole name stands for: `Training_set` and `val2017` do, but `freight_train` does not."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    return SUBSET_OF.get(words[0].removesuffix("set")) if len(words) == 1 else None


def subsets_of_words(words: Iterable[str | None]) -> dict[str, str]:
    """SUBSET_OF for a data set that uses these words. Beside a test set, `eval` may be its validation."""
    used = {word for word in words if word}
    is_validation = {"eval", "test"} <= used and "validation" not in map(SUBSET_OF.get, used)
    return SUBSET_OF | ({"eval": "validation"} if is_validation else {})


def check_shards(subset: str, paths: list[Path]) -> None:
    families = defaultdict(list)
    for path in paths:
        if match := re.match(r"(.*?)\d+-of-(\d+)", path.name):
            families[match[1], int(match[2])].append(path)
    for (_, total), shards in families.items():
        if total != len(shards):
            fix = "copy the rest" if len(shards) < total else "remove the copies"
            raise UserError(f"{shards[0].parent} has {len(shards)} of {total} {subset} shards; {fix}.")
