"""One GPU's compiled tower as a contender, with no input, update or Estimator. It takes the training flags."""

import sys

from turns import Turns

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.models.contract import trainable_shapes
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.towers.step import Slice, TowerInput, TowerStep
from cifar10_estimator.towers.sums import Sums
from cifar10_estimator.towers.vectors import Vector
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.step.inputs import Inputs

STEPS_PER_CALL = 50


def main() -> None:
    plan, turns = make_plan(parse_training(sys.argv[1:], __doc__, needs_job_dir=False)[0]), Turns()
    model, (objective,) = plan.model, plan.model.objectives
    vector, batch = Vector(trainable_shapes(model)), Inputs(plan).batches(0)
    tower = TowerStep(
        model,
        objective,
        [vector],
        Sums(objective, model.weights),
        plan.devices.backend,
        plan.split.shard,
        plan.split.shard.size,
    )

    @tf.function(jit_compile=True, autograph=False)
    def step(weights, images, labels):
        zero = tf.constant(0, tf.int64)
        own = Slice({"image": images, "label": tf.cast(labels, tf.int32)}, zero, zero)
        return tower(TowerInput([weights], {}, zero, None, tf.zeros([])), own).gradients[0]

    with tf.Graph().as_default(), tf.device(plan.devices.towers[0]):
        firsts = tf.zeros(vector.size), batch["image"], batch["label"].astype("int64")
        weights, images, labels = (v1.Variable(first).read_value() for first in firsts)
        for _ in range(STEPS_PER_CALL):
            weights = step(weights, images, labels)  # so that none can be left out
        with v1.Session(config=session_config(plan.devices)) as session:
            session.run(v1.global_variables_initializer())
            while True:
                session.run(weights.op)
                turns(STEPS_PER_CALL)


if __name__ == "__main__":
    main()
