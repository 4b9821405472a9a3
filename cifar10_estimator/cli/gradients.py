"""main.py gradients score | benchmark"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cifar10_estimator.cli.arguments import parse
from cifar10_estimator.cli.job_flags import open_job, parse_job
from cifar10_estimator.config.building import make_config
from cifar10_estimator.config.choices import GradientMethod
from cifar10_estimator.config.fields import option
from cifar10_estimator.config.job_options import checked_subset, subset_option
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import write_json

_SCORE_USAGE = """usage: cifar10-estimator gradients score --job-dir=JOB --output=F.csv

Ranks examples by gradient norm, and pictures the top ones in F.png. Wrong labels come first."""
_SCORE_OPTIONS = [
    option("output", str, "", "The CSV file to write.", required=True),
    subset_option("train"),
    option("top", int, 64, "Examples to picture.", least=1, most=2500),
    option("method", str, "layerwise", "How gradients are taken.", choices=GradientMethod),
    option("memory_mb", float, 1024, "Working memory for each tower.", above=0),
]
_BENCHMARK_USAGE = """usage: cifar10-estimator gradients benchmark [flags]

Times each method in a process of its own. `norms` is layerwise norms alone; `batch` is an ordinary gradient."""
_TIMED = ("batch", "norms", *map(str, GradientMethod))
_BENCHMARK_OPTIONS = [
    option("models", tuple[str, ...], ("mnist_convnet", "resnet"), "The networks."),
    option("num_layers", int, 8, "Depth of the ResNet."),
    option("batch_sizes", tuple[int, ...], (8, 32, 128), "The batch sizes.", least=1),
    option("methods", tuple[str, ...], _TIMED, "The methods.", choices=_TIMED),
    option("job_dir", str, "jobs/gradients", "Where the graphs go, for TensorBoard."),
    option("json", str, "", "A file to save the figures in."),
]


def _score(words: list[str]) -> None:
    parsed = parse_job(words, _SCORE_USAGE, _SCORE_OPTIONS)
    options, job = parsed.options, open_job(parsed)
    from cifar10_estimator.tools.scoring import score

    output = Path(options["output"]).expanduser()
    score(job, checked_subset(options["subset"]), output, options["top"], options["method"], options["memory_mb"])


def _benchmark(words: list[str]) -> None:
    options = parse(words, _BENCHMARK_USAGE, _BENCHMARK_OPTIONS).options
    configs = [
        make_config(model=model, num_layers=options["num_layers"], synthetic=True) for model in options["models"]
    ]
    from cifar10_estimator.tools.gradient_timing import time_method

    # Children of one server start with TensorFlow imported, and each still has its own peak memory.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([time_method.__module__])
    print(f"{'model':<16}{'batch':>6}  {'method':<12}{'ms/example':>11}{'peak MiB':>10}")
    rows = []
    for config in configs:
        for batch in options["batch_sizes"]:
            for method in options["methods"]:
                graph_dir = Path(options["job_dir"], f"{config.model}-{method}-{batch}")
                with ProcessPoolExecutor(1, context) as process:
                    figures = process.submit(time_method, config, method, batch, graph_dir).result()
                rows.append({"model": config.model, "batch": batch, "method": method, **figures})
                print(
                    "{model:<16}{batch:>6}  {method:<12}{ms_per_example:>11.3f}{peak_memory_mb:>10,.0f}".format(
                        **rows[-1]
                    ),
                    flush=True,
                )
    print(f"The graphs: tensorboard --logdir={options['job_dir']}")
    if options["json"]:
        write_json(Path(options["json"]).expanduser(), rows)


def run(words: list[str]) -> None:
    action = {"score": _score, "benchmark": _benchmark}.get(words[0] if words else "")
    if action:
        action(words[1:])
    elif {"-h", "--help", "--helpfull"} & set(words):
        print(f"{_SCORE_USAGE}\n\n{_BENCHMARK_USAGE}")
    else:
        raise UserError("`gradients` needs an action; write `gradients score` or `gradients benchmark`.")
