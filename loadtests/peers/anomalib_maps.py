"""Fits one anomalib model on one set and saves its test scores and maps.

Runs in the peers' own environment: python anomalib_maps.py PEER SET_DIR OUT.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from anomalib.models import AnomalyDINO, Padim, Patchcore
from torchvision.io import ImageReadMode, decode_image

PEERS = {"PatchCore": Patchcore, "PaDiM": Padim, "AnomalyDINO": AnomalyDINO}
CANDIDATES = 150_000


def greedy_bank(patches: torch.Tensor, size: int) -> torch.Tensor:
    """PatchCore's coreset, searched in 128 dimensions: anomalib's own search takes hours here."""
    points = patches @ torch.randn(patches.shape[1], 128)
    norms = points.square().sum(1)
    nearest = torch.full_like(norms, torch.inf)
    chosen = [0]
    while len(chosen) < size:
        last = chosen[-1]
        nearest = nearest.minimum(norms + norms[last] - 2 * points @ points[last])
        chosen.append(int(nearest.argmax()))
    return patches[chosen]


@torch.no_grad()
def main(peer: str, root: Path, out: Path) -> None:
    torch.manual_seed(0)
    # Hands matrix products to oneDNN, twice as fast; it narrows them only on CPUs with AMX.
    torch.backends.mkldnn.fp32_precision = "bf16"
    module = PEERS[peer]()
    model, transform = module.model, module.pre_processor.transform

    def load(file: Path) -> torch.Tensor:
        return transform(decode_image(str(file), ImageReadMode.RGB)[None] / 255)

    train, test = sorted(root.glob("train/good/*")), sorted(root.glob("test/*/*"))
    model.train()
    if peer == "PatchCore":
        kept = []
        for file in train:
            patches = model(load(file))
            model.embedding_store.clear()
            kept.append(patches[torch.randperm(len(patches))[: CANDIDATES // len(train)]])
        size = max(3000, len(train) * len(patches) // 100)
        model.memory_bank = greedy_bank(torch.cat(kept), size)
    else:
        for file in train:
            model(load(file))
        model.fit()
    model.eval()
    results = [model(load(file)) for file in test]
    np.savez(
        out,
        files=[file.relative_to(root).as_posix() for file in test],
        scores=[float(result.pred_score) for result in results],
        maps=np.stack([result.anomaly_map.squeeze().numpy() for result in results]),
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
