"""Times export_stablehlo.py's file with JAX: the compiled step alone, with no input, update or Estimator."""

import re
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend

TYPES = {"f32": np.float32, "ui8": np.uint8, "i32": np.int32, "i64": np.int64}


def main(path: str) -> None:
    jax.config.update("jax_enable_x64", True)
    module, rng, arguments = Path(path).read_text(), np.random.default_rng(0), []
    signature = re.search(r"@main\((.*?)\) ->", module, re.DOTALL)[1]
    for *sides, kind in (found.split("x") for found in re.findall(r"tensor<(\w+)>", signature)):
        values = (
            rng.uniform(-0.1, 0.1, list(map(int, sides)))
            if kind == "f32"
            else rng.integers(0, 10, list(map(int, sides)))
        )
        arguments.append(jax.device_put(np.asarray(values, TYPES[kind])))
    step, seconds = backend.get_backend().compile_and_load(module, jax.devices()[:1]), []
    for _ in range(25):
        began = time.perf_counter()
        jax.block_until_ready(step.execute(arguments))
        seconds.append(time.perf_counter() - began)
    batch = next(len(argument) for argument in arguments if argument.dtype == np.uint8)
    print(
        f"{batch / statistics.median(seconds[5:]):,.0f} images/s on {jax.devices()[0].device_kind}, compiled step alone"
    )


if __name__ == "__main__":
    main(sys.argv[1])
