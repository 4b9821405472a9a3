"""The graph that four GPUs would get. It is built and read, never run."""

from collections import Counter

import pytest

from cifar10_estimator import UserError, make_config
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.towers.devices import balance, choose_devices, session_config
from cifar10_estimator.towers.prefetch import DevicePrefetch
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.state import create_variables
from cifar10_estimator.training.step import TrainingStep

GPUS = [f"/device:GPU:{number}" for number in range(4)]


def build(**settings):
    config = make_config(synthetic=True, num_layers=8, num_gpus=4, **settings)
    plan = make_plan(config, choose_devices(config, gpus_found=4))
    with tf.Graph().as_default() as graph:
        variables = create_variables(plan)
        batch = {"image": v1.placeholder(tf.uint8, [128, 32, 32, 3]), "label": v1.placeholder(tf.int32, [128])}
        TrainingStep(plan, variables)(batch, DevicePrefetch())
    return graph, [replica.variables for replica in variables.replicas]


def test_by_default_each_gpu_has_one_compiled_float16_tower_and_nccl_joins_them():
    graph, replicas = build()
    calls = [op for op in graph.get_operations() if op.type.endswith("PartitionedCall")]
    assert all(call.get_attr("_XlaMustCompile") for call in calls)
    for part in ("pack", "update", "tower"):
        assert [call.device for call in calls if call.name.startswith(part)] == GPUS
    assert len(calls) == 3 * len(GPUS)
    calls = [call for call in calls if call.name.startswith("tower")]
    (name,) = {call.get_attr("f").name for call in calls}  # traced once
    assert [next(x for x in call.inputs if x.dtype == tf.uint8).device for call in calls] == GPUS
    slices = [op.inputs[0] for op in graph.get_operations() if op.type == "Stage" and op.device in GPUS]
    assert [tf.get_static_value(x.op.inputs[1])[0] for x in slices] == [0, 32, 64, 96]

    (tower,) = (function for function in graph.as_graph_def().library.function if function.signature.name == name)
    spatial = [node for node in tower.node_def if node.op.startswith(("Conv2D", "FusedBatchNorm", "AvgPool"))]
    assert {(node.attr["data_format"].s, node.attr["T"].type) for node in spatial} == {
        (b"NCHW", tf.float16.as_datatype_enum)
    }
    assert Counter(op.device for op in graph.get_operations() if op.type == "CollectiveReduceV2") == dict.fromkeys(
        GPUS, 1
    )
    assert [{v.device for v in replica.values()} for replica in replicas] == [{gpu} for gpu in GPUS]


@pytest.mark.parametrize(("strategy", "devices"), [("CPU", {"/device:CPU:0"}), ("GPU", set(GPUS))])
def test_one_copy_of_the_variables_lives_where_the_strategy_says(strategy, devices):
    (replica,) = build(variable_strategy=strategy)[1]
    assert {variable.device for variable in replica.values()} == devices
    assert replica["logits/kernel/momentum"].device == replica["logits/kernel"].device


def test_a_spread_update_moves_no_weight_or_slot_between_gpus():
    graph, _ = build(variable_strategy="GPU", optimizer="muon", clip_gradient_norm=1, moving_average_decay=0.9)
    update = [op for op in graph.get_operations() if op.name.startswith("update/")]
    assert {op.device for op in update if op.type == "MatMul"} == set(GPUS)
    arrays = [(x, op) for op in update for x in op.inputs if x.dtype == tf.float32 and x.shape.num_elements() > 1]
    # Vectors may cross only where they hold batch norm's measured statistics, which are no variable.
    held = [(x, op) for x, op in arrays if x.shape.rank > 1 or x.op.type == "ReadVariableOp"]
    assert len(held) > 100 and [op.name for x, op in held if x.device != op.device or op.device not in GPUS] == []


def test_synchronised_towers_keep_their_convolutions_and_gradients_on_their_own_gpu():
    graph, _ = build(sync_batch_norm=True)
    for kind in ("Conv2D", "Conv2DBackpropFilter"):
        assert Counter(op.device for op in graph.get_operations() if op.type == kind) == dict.fromkeys(GPUS, 7)


def test_balance_gives_each_variable_to_the_emptiest_device():
    assert balance({"a": 2, "b": 9, "c": 4, "d": 4}, ["x", "y"]) == {"b": "x", "c": "y", "d": "y", "a": "y"}


def test_too_few_gpus_are_counted():
    with pytest.raises(UserError, match="only 2 found"):
        choose_devices(make_config(num_gpus=4), gpus_found=2)


def test_gpu_memory_flags_reach_the_session():
    config = make_config(gpu_memory_fraction=0.25, gpu_memory_growth=False)
    options = session_config(choose_devices(config, gpus_found=1)).gpu_options
    assert (options.per_process_gpu_memory_fraction, options.allow_growth) == (0.25, False)
