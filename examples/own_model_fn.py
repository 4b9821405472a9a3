"""Your own model_fn on our input and towers: python -m examples.own_model_fn DATA_DIR JOB_DIR"""

import sys

import cifar10_estimator as ce


def main(data_dir, job_dir, steps=200):
    config = ce.make_config(data_dir=data_dir, num_gpus=3, train_batch_size=100)
    devices = ce.tower_devices(config)
    import tensorflow as tf  # after ours, which turns oneDNN on and the start-up noise off

    def model_fn(features, labels, mode):
        pixels = features["image"].shape[1:].num_elements()
        weights = tf.Variable(tf.zeros([pixels, 10]), name="weights")

        def tower(images, labels):
            logits = tf.reshape(tf.cast(images, tf.float32) / 128 - 1, [-1, pixels]) @ weights
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            return loss, tf.gradients(loss, [weights])

        results, sizes = ce.run_towers(tower, devices, features["image"], labels)
        losses, gradients = zip(*results)
        (loss,) = ce.average_gradients([[each] for each in losses], sizes)
        update = zip(ce.average_gradients(gradients, sizes), [weights])
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.002)
        train_op = optimizer.apply_gradients(update, tf.compat.v1.train.get_global_step())
        return ce.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = ce.Estimator(model_fn, config=ce.RunConfig(job_dir, session_config=ce.make_session_config(config)))
    train = ce.TrainSpec(ce.make_input_fn(config, "train"), max_steps=steps)
    return ce.train_and_evaluate(estimator, train, ce.EvalSpec(ce.make_input_fn(config, "validation"), steps=None))[0]


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
