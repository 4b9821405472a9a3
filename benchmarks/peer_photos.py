"""What a PyTorch user would write for a folder with train/ and test/: a probe, or five epochs of fine-tuning.

    python benchmarks/peer_photos.py FOLDER probe
    python benchmarks/peer_photos.py FOLDER vit_tiny_patch16_224.augreg_in21k_ft_in1k --rate=2e-4

It prints the test accuracy. It needs `pip install timm transformers scikit-learn`.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

SIZE, BATCH, EPOCHS = 224, 32, 5


def batches(folder: Path, mean: tuple, deviation: tuple, trains: bool = False) -> DataLoader:
    bicubic = transforms.InterpolationMode.BICUBIC
    steps = [transforms.Resize(256, bicubic), transforms.CenterCrop(SIZE)]
    if trains:
        steps = [transforms.RandomResizedCrop(SIZE, (0.4, 1), interpolation=bicubic), transforms.RandomHorizontalFlip()]
    prepare = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, deviation)])
    return DataLoader(datasets.ImageFolder(folder, prepare), BATCH, shuffle=trains)


def in_bfloat16() -> torch.autocast:
    return torch.autocast("cpu", enabled="avx512_bf16" in Path("/proc/cpuinfo").read_text())


def probe(root: Path) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def features(subset: str) -> tuple[np.ndarray, list[int]]:
        loader = batches(root / subset, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        with torch.inference_mode(), in_bfloat16():
            tokens = (model(images).last_hidden_state.float() for images, _ in loader)
            found = torch.cat([torch.cat([each[:, 0], each[:, 1:].mean(1)], 1) for each in tokens])
        return found.numpy(), loader.dataset.targets

    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    return head.fit(*features("train")).score(*features("test"))


def fine_tune(root: Path, name: str, rate: float) -> float:
    model = timm.create_model(name, pretrained=True, num_classes=len(list((root / "train").glob("*/"))))
    model, pixels = model.to(memory_format=torch.channels_last), [model.pretrained_cfg[key] for key in ("mean", "std")]
    train, test = batches(root / "train", *pixels, trains=True), batches(root / "test", *pixels)
    head = list(model.get_classifier().parameters())
    others = [each for each in model.parameters() if all(each is not own for own in head)]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": head}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 10 * rate], EPOCHS * len(train))
    for _ in range(EPOCHS):
        for images, labels in train:
            with in_bfloat16():
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode(), in_bfloat16():
        return sum(int((model(images).argmax(1) == labels).sum()) for images, labels in test) / len(test.dataset)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", help="probe, or one of timm's")
    parser.add_argument("--rate", type=float, default=2e-4)
    flags = parser.parse_args()
    torch.manual_seed(0)
    print(probe(flags.folder) if flags.model == "probe" else fine_tune(flags.folder, flags.model, flags.rate))
