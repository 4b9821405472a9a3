import numpy as np
import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.kernels import loading


@pytest.fixture
def normal():
    """Random numbers that bfloat16 holds exactly, so that both precisions are given the same."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(tf.bfloat16.as_numpy_dtype).astype(np.float32)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    """For the CPU kernels. Where the processor has no bfloat16, that is emulated."""
    assert loading.takes(dtype := tf.as_dtype(request.param))
    return dtype
