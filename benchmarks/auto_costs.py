"""The costs that --recipe=auto plans with, on this machine: python benchmarks/auto_costs.py"""

from turns import race, speedup

from cifar10_estimator.auto.candidates import CANDIDATES, VIT_SMALL
from cifar10_estimator.auto.tuning import all_but_last_third
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.data.sizes import USUAL_SIDE
from cifar10_estimator.training.plan import make_plan

ROUNDS, STEPS = 5, 2
FLAGS = ["--synthetic", "--num-gpus=0", f"--image-size={USUAL_SIDE}", "--train-batch-size=16", "--eval-batch-size=16"]


def main() -> None:
    unit, models = VIT_SMALL.model, [each.backbone.model for each in CANDIDATES]
    own = [*FLAGS, f"--model={unit}"]
    freeze = all_but_last_third(make_plan(parse_training(own, __doc__, needs_job_dir=False)[0]).model)
    commands = {model: ["ours_inference.py", *FLAGS, f"--model={model}"] for model in models} | {
        "IN_FLOAT32": ["ours_inference.py", *own, "--precision=float32"],
        "LAST_BLOCKS": ["ours.py", *own, f"--freeze={freeze}"],
        "ALL_BLOCKS": ["ours.py", *own],
    }
    results = race(commands, ROUNDS, STEPS)
    for name, result in results.items():
        print(f"{name}: {speedup(results[unit], result):.2f}")


if __name__ == "__main__":
    main()
