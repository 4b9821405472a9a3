"""PyTorch's vmap(grad) on mnist_convnet at batch 128, to read beside `main.py gradients benchmark`."""

import statistics
import time

import torch
from torch import func, nn

BATCH = 128


def main() -> None:
    layers: list[nn.Module] = []
    for number in range(4):
        layers += [nn.Conv2d(32 if number else 1, 32, 3, padding=1), *[nn.MaxPool2d(2)] * (number % 2 == 0), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(7 * 7 * 32, 512), nn.ReLU(), nn.Linear(512, 10))

    def loss(weights: dict[str, torch.Tensor], image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(func.functional_call(model, weights, image[None]), label[None])

    gradients = func.vmap(func.grad(loss), (None, 0, 0))
    weights = {name: value.detach() for name, value in model.named_parameters()}
    images, labels, seconds = torch.randn(BATCH, 1, 28, 28), torch.randint(10, [BATCH]), []
    for _ in range(11):
        began = time.perf_counter()
        gradients(weights, images, labels)
        seconds.append(time.perf_counter() - began)
    print(f"vmap(grad): {1000 * statistics.median(seconds[1:]) / BATCH:.3f} ms/example")


if __name__ == "__main__":
    main()
