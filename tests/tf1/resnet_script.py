"""A TensorFlow 1 script in the original example's manner, and with its variables' names. `run` runs it.

Each batch is a whole subset, so that its order does not matter. The logits of the test records go to JOB.npy.
"""

import numpy as np
import tensorflow as tf
from tensorflow.contrib.learn.python.learn import learn_runner

tf.app.flags.DEFINE_string("data_dir", "", "")
tf.app.flags.DEFINE_string("job_dir", "", "")
tf.app.flags.DEFINE_string("hparams", "", "")
FLAGS = tf.app.flags.FLAGS


def read(subset):
    examples = [
        tf.train.Example.FromString(r) for r in tf.python_io.tf_record_iterator(f"{FLAGS.data_dir}/{subset}.tfrecords")
    ]
    images = [np.frombuffer(each.features.feature["image"].bytes_list.value[0], np.uint8) for each in examples]
    labels = [each.features.feature["label"].int64_list.value[0] for each in examples]
    return np.reshape(images, (-1, 3, 32, 32)).transpose(0, 2, 3, 1).astype(np.float32), np.int32(labels)


def masked_conv(x, channels, stride):
    """With the names that tf.contrib.model_pruning's layer gave."""
    with tf.variable_scope(None, "Conv"):
        kernel = tf.get_variable("weights", [3, 3, x.shape[-1].value, channels])
        kept = np.float32(np.random.RandomState(channels).rand(*kernel.shape.as_list()) < 0.5)
        tf.get_variable("threshold", initializer=0.25, trainable=False)
        return tf.nn.conv2d(x, kernel * tf.get_variable("mask", initializer=kept, trainable=False), stride, "VALID")


def resnet(images, training, params):
    def layer(x, channels, stride=1):
        x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
        x = (
            masked_conv(x, channels, stride)
            if params.masked
            else tf.layers.conv2d(x, channels, 3, stride, use_bias=False)
        )
        return tf.contrib.layers.batch_norm(x, 0.5, scale=True, epsilon=params.epsilon, is_training=training)

    x = tf.nn.relu(layer(images / 128 - 1, 16))
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        extra = (channels - x.shape[-1].value) // 2
        shortcut = tf.pad(tf.layers.average_pooling2d(x, stride, stride), [[0, 0]] * 3 + [[extra, extra]])
        x = tf.nn.relu(layer(tf.nn.relu(layer(x, channels, stride)), channels) + shortcut)
    # The eleventh logit starts too low to take part in training.
    return tf.layers.dense(tf.reduce_mean(x, [1, 2]), 11, bias_initializer=tf.constant_initializer([0] * 10 + [-20]))


def model_fn(features, labels, mode, params):
    with tf.variable_scope("resnet"), tf.name_scope("tower_0"), tf.device(params.device):
        logits = resnet(features, mode == tf.estimator.ModeKeys.TRAIN, params)
    if labels is None:
        return tf.estimator.EstimatorSpec(mode, logits)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    decay = 2e-4 * tf.add_n([tf.nn.l2_loss(weight) for weight in tf.trainable_variables()])
    step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss + decay, tf.train.get_global_step())
    accuracy = tf.metrics.accuracy(labels, tf.argmax(logits, 1))
    update = tf.group(step, tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update, eval_metric_ops={"accuracy": accuracy})


def experiment_fn(run_config, hparams):
    def input_of(subset):
        return lambda: tf.data.Dataset.from_tensors(read(subset)).repeat().make_one_shot_iterator().get_next()

    estimator = tf.estimator.Estimator(model_fn, config=run_config, params=hparams)
    return tf.contrib.learn.Experiment(estimator, input_of("train"), input_of("eval"), train_steps=4, eval_steps=1)


def main(_):
    hparams = tf.contrib.training.HParams(masked=False, epsilon=1e-5, device="").parse(FLAGS.hparams)
    session = tf.ConfigProto(allow_soft_placement=True)
    config = tf.contrib.learn.RunConfig(model_dir=FLAGS.job_dir, save_checkpoints_steps=2, session_config=session)
    metrics, _ = learn_runner.run(experiment_fn, run_config=config, hparams=hparams)
    print(metrics["global_step"], metrics["accuracy"], metrics["loss"])
    with tf.variable_scope("resnet"):
        logits = resnet(tf.constant(read("eval")[0]), False, hparams)
    with tf.Session() as session:
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(FLAGS.job_dir))
        np.save(FLAGS.job_dir, session.run(logits))


if __name__ == "__main__":
    tf.app.run()
