"""--help, --help=TOPIC and --helpfull."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cifar10_estimator.config import schema
from cifar10_estimator.config.fields import Field, choices_of, flag_name
from cifar10_estimator.errors import UserError, did_you_mean

_REQUEST = re.compile(r"(?:-h|--?help)(?:=(?P<topic>.*))?|(?P<full>--?helpfull)")
_COMMON = """job_dir data_dir recipe time_budget_minutes model num_layers image_size warm_start_from freeze
    num_gpus train_epochs train_steps train_batch_size learning_rate optimizer gradient_scale
    eval_every_epochs early_stopping_patience seed"""
_TOPICS: dict[str, type] = {
    "job": schema.JobSettings,
    "data": schema.DataSettings,
    "labels": schema.LabelSettings,
    "augmentation": schema.RegulariserSettings,
    "model": schema.ModelSettings,
    "warm-start": schema.WarmStartSettings,
    "loss": schema.LossSettings,
    "optimiser": schema.UpdateSettings,
    "learning-rate": schema.ScheduleSettings,
    "devices": schema.DeviceSettings,
    "cluster": schema.ClusterSettings,
    "checkpoints": schema.CheckpointSettings,
    "summaries": schema.SummarySettings,
}


def _describe(fields: Iterable[Field]) -> Iterator[str]:
    for field in fields:
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        text = field.metadata["help"]
        text += f" One of {', '.join(choices_of(field))}." if "choices" in field.metadata else ""
        text += "" if default in (None, "") else f" [{default}]"
        yield textwrap.fill(text, 110, initial_indent=f"  {flag_name(field.name):<30} ", subsequent_indent=" " * 33)


def _section(topic: str, settings: Mapping[str, Field]) -> list[str]:
    fields = [settings[name] for name in _TOPICS[topic].__annotations__ if name in settings]
    return ["", f"{topic}: {_TOPICS[topic].__doc__}", *_describe(fields)] if fields else []


def help_text(words: Sequence[str], usage: str, options: Sequence[Field], settings: Mapping[str, Field]) -> str:
    """Empty if the words ask for none."""
    if not (request := next(filter(None, map(_REQUEST.fullmatch, words)), None)):
        return ""
    topics = [topic for topic in _TOPICS if _section(topic, settings)]
    lines = [usage, "", *_describe(options)]
    if request["topic"] and topics:
        if request["topic"] not in topics:
            advice = did_you_mean(request["topic"], topics, f"choose from {', '.join(topics)}")
            raise UserError(f"There is no help on {request['topic']!r}; {advice}")
        return "\n".join(_section(request["topic"], settings)).strip()
    if settings.keys() != schema.FLAGS.keys():  # a command that does not train has only a few
        lines += _describe(settings.values())
    elif request["full"]:
        lines += [line for topic in topics for line in _section(topic, settings)]
    else:
        lines += _describe(settings[name] for name in _COMMON.split())
        more = f"--helpfull shows every flag, and --help=TOPIC those of one topic: {', '.join(topics)}."
        lines += ["", textwrap.fill(more, 110, break_on_hyphens=False)]
    return "\n".join([*lines, "", "Flags take hyphens or underscores. --flagfile=F reads more of them from a file."])
