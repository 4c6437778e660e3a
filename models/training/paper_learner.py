"""The paper's training: the SP-VAE, then an autoencoder whose encoder becomes the SVDD."""

import copy
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from models.detectors.paper import SIDE, PaperConfig, as_input
from models.errors import GyroscanError
from models.geometry.descent import Descent
from models.geometry.space import norm
from models.networks.convolutions import resnet_decoder
from models.networks.sp_vae import SPVAE
from models.networks.svdd import SVDD
from models.runners.base import device_for
from models.training.job import Job, Trained
from models.training.runs import Run
from models.training.sampling import Collector, Quota

TILES = 8000  # At most this many are kept in memory.
LEARNING_RATE = 1e-4
SVDD_DECAY = 2 * 5e-7  # The gradient of equation 4's λ‖w‖².
# Without this wall, every mean soon lies on the ball's edge. There float32 rounds the prior's pull
# to nothing, and no mean ever comes back. A sample of the prior has a length of about 0.5.
LONGEST_TANGENT, WALL = 1.0, 1000.0


@dataclass(frozen=True)
class Schedule:
    vae_epochs: int = 250
    autoencoder_epochs: int = 350
    svdd_epochs: int = 150
    warm_up: int = 150
    look_ahead: int = 80
    batch: int = 128
    # The paper has 3,597 images. With fewer, batches shrink, so that an epoch has as many steps.
    steps_an_epoch: int = 28
    least_batch: int = 16
    first_beta: float = 0.01
    # β is adjusted to reach this root mean square error, as a share of the pixels' deviation. A
    # flat colour would meet a fixed limit on pale images, and β would then erase the latent space.
    kappa: float = 0.3
    nu: float = 0.5

    @classmethod
    def parse(cls, text: str) -> Schedule:
        if not re.fullmatch(r"\d+(,\d+,\d+)?", text):
            raise GyroscanError("--epochs is one number, or three such as 250,350,150")
        return cls(*(list(map(int, text.split(","))) * 3)[:3])


class Annealed(nn.Module):
    """An SP-VAE in training, with its β and the best weights so far."""

    beta: Tensor
    annealing: Tensor
    best_loss: Tensor
    best_epoch: Tensor

    def __init__(self, vae: SPVAE, schedule: Schedule, variance: float = 1.0) -> None:
        """`variance` is that of the training pixels."""
        super().__init__()
        self._variance = variance
        self.vae, self.best, self._schedule = (
            vae,
            copy.deepcopy(vae).requires_grad_(False),
            schedule,
        )
        start = {
            "beta": schedule.first_beta,
            "annealing": 0,
            "best_loss": math.inf,
            "best_epoch": 0,
        }
        for name, value in start.items():
            self.register_buffer(name, torch.tensor(float(value)))

    def loss(self, x: Tensor) -> Tensor:
        tangent, spread = self.vae.encode(x)
        posterior = self.vae.wrapped(tangent, spread)
        z = posterior.rsample()
        error = x - self.vae.decode(z)
        self.anneal(error.detach().square().mean() / self._variance)
        beyond = (norm(tangent) - LONGEST_TANGENT).relu().square().mean()
        return WALL * beyond - self.vae.bound(error, z, posterior, self.beta).mean()

    def anneal(self, error: Tensor) -> None:
        """Equation 30, corrected: once the error has reached κ², β ← β exp(ν (κ² - error))."""
        slack = self._schedule.kappa**2 - error
        self.annealing.masked_fill_(slack >= 0, 1)
        self.beta.mul_((self.annealing * self._schedule.nu * slack).exp()).clamp_(1e-6, 1e3)

    def should_stop(self, epoch: int, loss: float) -> bool:
        if loss < self.best_loss:
            self.best.load_state_dict(self.vae.state_dict())
            self.best_loss.fill_(loss)
            self.best_epoch.fill_(epoch)
        waited = epoch - self.best_epoch.item()
        return epoch >= self._schedule.warm_up and waited >= self._schedule.look_ahead


class PaperLearner:
    def __init__(self, job: Job, network: PaperConfig, schedule: Schedule) -> None:
        self._job, self._network, self._schedule = job, network, schedule
        self._device = device_for(job.device)
        tiles, thumbnails = Collector(TILES, SIDE, SIDE, 3, dtype=torch.uint8), []
        quota = Quota(TILES, sum(len(plan.places) for plan in job.plans()))
        for image, frame in enumerate(job.all_frames("Reading images")):
            thumbnails.append(frame.thumbnail)
            for index in range(len(frame)):
                if quota.take():
                    tiles.add(torch.tensor(frame.tile(index).pixels)[None], image)
        self._tiles, self.thumbnails = tiles.rows(), np.stack(thumbnails)

    def train(self, images: np.ndarray) -> Trained:
        tiles = self._tiles.of(torch.from_numpy(images))
        settings = repr((self._network, self._schedule, self._job.seed)).encode()
        self._identity = (
            hashlib.sha256(tiles.numpy().data).hexdigest() + hashlib.sha256(settings).hexdigest()
        )
        detector, tiles = self._network.build().to(self._device), tiles.to(self._device)
        self._train_vae(detector.sp_vae, tiles)
        self._train_svdd(detector.svdd, tiles)
        return Trained(self._network, detector.cpu().state_dict())

    def _batches(self, tiles: Tensor) -> Tensor:
        """Random indices [batches, size]. A recorded step needs one size, so a few are left out."""
        schedule, count = self._schedule, len(tiles)
        most = min(max(count // schedule.steps_an_epoch, schedule.least_batch), schedule.batch)
        size = count // math.ceil(count / most)
        return torch.randperm(count)[: count - count % size].view(-1, size).to(self._device)

    @torch.no_grad()
    def _evaluated(
        self, module: nn.Module, output: Callable[[Tensor], Tensor], tiles: Tensor
    ) -> Tensor:
        module.eval()
        return torch.cat([output(as_input(part)) for part in tiles.split(self._schedule.batch)])

    def _train_phase(
        self,
        phase: str,
        module: nn.Module,
        loss: Callable[[Tensor], Tensor],
        tiles: Tensor,
        rates: Sequence[float],
        decay: float = 0.0,
        should_stop: Callable[[int], bool] = lambda epoch: False,
    ) -> None:
        """Trains one epoch for each learning rate in `rates`. Resumes from a saved state."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        batch = self._batches(tiles)[0].clone()  # A recorded step reads its indices from here.
        descent = Descent(parameters, lambda: loss(as_input(tiles[batch])), decay)
        file = self._job.run_folder and self._job.run_folder / f"{phase}.safetensors"
        run = Run(file, self._identity, module, descent.optimisers)
        epochs = range(run.resume(), len(rates))
        for epoch in self._job.progress(epochs, f"Training the {phase}", len(epochs)):
            # Seed each epoch, so that a resumed run gets the same batches.
            torch.manual_seed(self._job.seed * 10_000 + epoch)
            module.train()
            for indices in self._batches(tiles):
                batch.copy_(indices)
                descent.step(rates[epoch])
            if should_stop(epoch):
                break
            run.save(epoch + 1)
        run.save(len(rates), now=True)

    @torch.no_grad()
    def _refresh_batch_norm(
        self, module: nn.Module, output: Callable[[Tensor], object], tiles: Tensor
    ) -> None:
        """Recomputes the batch norm statistics, which lag behind after a short training."""
        norms = [one for one in module.train().modules() if isinstance(one, nn.BatchNorm2d)]
        for count, part in enumerate(tiles.split(self._schedule.batch)[:4], 1):
            for layer in norms:
                layer.momentum = 1 / count  # The plain mean of these batches.
            output(as_input(part))

    def _train_vae(self, vae: SPVAE, tiles: Tensor) -> None:
        validation, tiles = tiles.tensor_split([max(1, len(tiles) // 10)])
        variance = as_input(tiles[:256]).var((0, 2, 3)).mean().clamp_min(1e-6).item()
        annealed = Annealed(vae, self._schedule, variance).to(self._device)
        vae.gyroplane.point = vae.space.attach(vae.gyroplane.point)

        def should_stop(epoch: int) -> bool:
            elbo = self._evaluated(
                vae, lambda x: vae.elbo(x, self._schedule.first_beta), validation
            )
            return annealed.should_stop(epoch, -elbo.mean().item())

        rates = [LEARNING_RATE] * self._schedule.vae_epochs
        self._train_phase("SP-VAE", annealed, annealed.loss, tiles, rates, should_stop=should_stop)
        vae.load_state_dict(annealed.best.state_dict())
        self._refresh_batch_norm(vae, vae, tiles)

    def _train_svdd(self, svdd: SVDD, tiles: Tensor) -> None:
        torch.manual_seed(self._job.seed)
        decoder = resnet_decoder(self._network.resnet_channels, self._network.svdd_widths[-1])
        autoencoder = nn.ModuleList([svdd, decoder]).to(self._device)

        def reconstruction(x: Tensor) -> Tensor:
            return (decoder(svdd.space.log0(svdd.embed(x))) - x).square().flatten(1).sum(1).mean()

        def rates(epochs: int, high_rate_share: float) -> list[float]:
            return [
                LEARNING_RATE if epoch < high_rate_share * epochs else LEARNING_RATE / 10
                for epoch in range(epochs)
            ]

        schedule = self._schedule
        self._train_phase(
            "autoencoder",
            autoencoder,
            reconstruction,
            tiles,
            rates(schedule.autoencoder_epochs, 250 / 350),
        )
        self._refresh_batch_norm(svdd, svdd.embed, tiles)
        svdd.centres.place(svdd.space.barycentre(self._evaluated(svdd, svdd.embed, tiles))[None])
        self._train_phase(
            "SVDD", svdd, svdd.loss, tiles, rates(schedule.svdd_epochs, 50 / 150), SVDD_DECAY
        )
        self._refresh_batch_norm(svdd, svdd.embed, tiles)
