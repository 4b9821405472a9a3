from pathlib import Path

from setuptools import find_packages, setup

# Keep in step with SUPPORTED_TENSORFLOW in cifar10_estimator/compat/__init__.py.
TENSORFLOW = ">=2.22,<2.23"

# For the tests' stand-in GPUs.
PTXAS = "nvidia-cuda-nvcc-cu12==12.9.*; sys_platform == 'linux'"

setup(
    name="cifar10-estimator",
    version="0.1.0",
    description="Multi-tower image classifier training with Estimator on today's TensorFlow",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["cifar10_estimator", "cifar10_estimator.*"]),
    package_data={"cifar10_estimator": ["py.typed", "kernels/*.cc", "kernels/*.h"]},
    install_requires=[
        f"tensorflow{TENSORFLOW}",
        "tensorflow-estimator==2.15.0",
        "tensorboard>=2.22",
        "absl-py>=2.1",
        "flatbuffers>=25",
        "ftfy>=6.1",
        "keras>=3.16,<4",
        "numpy>=1.26",
        "pillow>=13",
    ],
    extras_require={
        "gpu": [f"tensorflow[and-cuda]{TENSORFLOW}"],
        "gcs": ["gcsfs>=2026.9"],
        "s3": ["s3fs>=2026.9"],
        "onnx": ["tf2onnx>=1.17"],
        "parquet": ["pyarrow>=15"],
        "pretrained": ["huggingface_hub>=0.30", "safetensors>=0.4"],
        "profile": ["xprof"],
        "ray": ["ray>=2.40"],
        "tf1": [f"tf-keras{TENSORFLOW}", "tf-slim>=1.1"],
        "dev": [
            "pytest>=8",
            "pytest-xdist",
            "pytest-timeout",
            "ruff",
            "mypy",
            "ai-edge-litert",
            "onnxruntime",
            "moto[server]>=5",
            "gcp-storage-emulator",
            PTXAS,
        ],
    },
    entry_points={"console_scripts": ["cifar10-estimator=cifar10_estimator.cli:main"]},
)
