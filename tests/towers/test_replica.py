import numpy as np
import pytest

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.towers.replica import Replica
from cifar10_estimator.towers.variables import Variables
from cifar10_estimator.towers.vectors import Vector


def variables_of(*vectors):
    layout = {vector.first: vector for vector in vectors}
    return Variables(layout, [dict.fromkeys(layout, "")] * 2)


@pytest.mark.parametrize("xla", [False, True])
def test_every_read_sees_the_state_from_before_the_writes(xla):
    with tf.Graph().as_default(), v1.Session() as session:
        variables = variables_of(Vector({"a": (1,)}), Vector({"b": (1,)}))

        @tf.function(jit_compile=xla, autograph=False)
        def swap(handles):
            state = Replica(variables.layout, handles, merged=False)
            with tf.control_dependencies(state.write({"a": state["b"], "b": state["a"]})):
                return 10 * state["a"]

        swapped = swap(variables.handles[0])
        variables.write({"a": np.float32([1]), "b": np.float32([2]), "global_step": 0}, session)
        assert [session.run(swapped)[0] for _ in range(3)] == [10, 20, 10]
        np.testing.assert_equal(variables.read(session), {"a": [2], "b": [1], "global_step": 0})


@pytest.mark.parametrize(("contended", "expected"), [(True, 111), (False, 11)])
def test_another_workers_update_in_between_is_kept_where_variables_are_contended(contended, expected):
    variables = variables_of(Vector({"weight": (1,)}))
    variables.write({"weight": np.float32([1])})
    state = Replica(variables.layout, variables.handles[0], merged=True)
    moved = state["weight"] + 10
    variables.saved["weight"].assign_add([100.0])
    state.write({"weight": moved}, contended)
    assert variables.read()["weight"] == [expected]


def test_a_write_of_one_member_keeps_the_rest_of_its_vector_in_every_replica():
    variables = variables_of(Vector({"a": (2,), "b": (1, 2)}))
    variables.write({"a": np.float32([1, 2]), "b": np.float32([[3, 4]])})
    variables.write({"b": np.float32([[5, 6]])})
    for replica in range(2):
        np.testing.assert_equal(variables.read(replica=replica), {"a": [1, 2], "b": [[5, 6]], "global_step": 0})
