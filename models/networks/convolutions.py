"""Convolutional encoders and decoders for 128 px tiles, for use in the SP-VAE and the SVDD."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from models.numerics.dense import fast_products


class Convolutions(nn.Sequential):
    """Trains in bfloat16 where that is faster. The geometry around it stays float32."""

    def forward(self, input: Tensor) -> Tensor:
        with fast_products(input.device, self.training):
            return super().forward(input).to(input.dtype)


def _widths(channels: int) -> list[int]:
    return [channels * 2**level for level in range(4)]


def conv_encoder(channels: int, hidden: int) -> nn.Module:
    """Four blocks of convolution, batch norm and leaky ReLU, then a linear layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, *_widths(channels)]):
        layers += nn.Conv2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)
    return Convolutions(
        *layers, nn.Flatten(), nn.Linear(outputs * 8 * 8, hidden), nn.LeakyReLU(0.2)
    )


class _ToGrid(nn.Linear):
    def __init__(self, inputs: int, channels: int, side: int) -> None:
        super().__init__(inputs, side * side * channels)
        self.shape = side, side, channels

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unflatten(1, self.shape).permute(0, 3, 1, 2)


def conv_decoder(channels: int, hidden: int) -> nn.Module:
    layers: list[nn.Module] = [nn.LeakyReLU(0.2), _ToGrid(hidden, 8 * channels, 8)]
    for inputs, outputs in pairwise([*reversed(_widths(channels)), 3]):
        layers += (
            nn.BatchNorm2d(inputs),
            nn.LeakyReLU(0.2),
            nn.ConvTranspose2d(inputs, outputs, 4, 2, 1),
        )
    return Convolutions(*layers, nn.Sigmoid())


def _conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    """Convolution and batch norm, both without a bias, so that the SVDD cannot collapse."""
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, affine=False))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = stride = 2 if outputs > inputs else 1
        self.path = nn.Sequential(
            _conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3)
        )
        self.skip = _conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # Slicing replaces the stride: oneDNN's backward pass of a strided 1 x 1 convolution can
        # crash.
        return F.relu(self.path(x) + self.skip(x[..., :: self.stride, :: self.stride]))


class _MeanTangent(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        """Global average pooling, scaled so that exp₀ of the result lies well inside the ball."""
        return x.mean((2, 3)) / x.shape[1] ** 0.5


def resnet_encoder(channels: int) -> nn.Module:
    """ResNet-18 when `channels` is 64."""
    layers = [_conv(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in pairwise([channels, *_widths(channels)]):
        layers += _Residual(inputs, outputs), _Residual(outputs, outputs)
    return Convolutions(*layers, _MeanTangent())


def resnet_decoder(channels: int, latent: int) -> nn.Module:
    """The mirror image of `resnet_encoder`."""
    layers: list[nn.Module] = [_ToGrid(latent, 8 * channels, 4)]
    for inputs, outputs in pairwise([*reversed(_widths(channels)), channels]):
        layers += _Residual(inputs, inputs), _Residual(inputs, outputs)
        layers += [nn.Upsample(scale_factor=2)] if outputs < inputs else []
    return Convolutions(*layers, nn.ConvTranspose2d(channels, 3, 8, 4, 2), nn.Sigmoid())
