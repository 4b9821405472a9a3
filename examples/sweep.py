"""Tunes a Hub model's fine-tuning with Optuna: python examples/sweep.py PHOTOS JOBS TRIALS [MODEL]"""

import sys

import optuna

import cifar10_estimator as ce

photos, jobs, trials, *model = sys.argv[1:]


def objective(trial: optuna.Trial) -> float:
    config = ce.make_config(
        model=model[0] if model else "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        data_dir=photos,
        job_dir=f"{jobs}/{trial.number}",
        fit_head=True,
        train_epochs=3,
        learning_rate=trial.suggest_float("learning_rate", 2e-5, 1e-3, log=True),
        layer_decay=trial.suggest_float("layer_decay", 0.6, 1),
    )
    return ce.train(config)["validation_accuracy"]  # never the test's, which would then flatter the winner


study = optuna.create_study(direction="maximize")
study.optimize(objective, n_trials=int(trials))
print(f"The best is {jobs}/{study.best_trial.number}, with {study.best_params}.")
