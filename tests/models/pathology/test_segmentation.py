import numpy as np
import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score as nmi
from torch.nn import functional as F

from models.errors import GyroscanError, ImageTooLarge
from models.images.photo import Photo
from models.pathology import windows
from models.pathology.segmenter import Segmenter
from models.pathology.spherical_kmeans import spherical_kmeans
from tests.support import encode, two_tissues


def test_spherical_kmeans_finds_directions_whatever_their_sign_and_length():
    torch.manual_seed(0)
    directions = F.normalize(torch.randn(3, 20))
    x = directions.repeat(300, 1) * torch.randn(900, 1) + 0.02 * torch.randn(900, 20)
    centroids = spherical_kmeans(x, 12)
    torch.testing.assert_close(centroids.norm(dim=1), torch.ones(12))
    assert (directions @ centroids.T).abs().amax(1).min() > 0.99


def test_the_fast_path_is_the_papers_window_by_window_definition(monkeypatch):
    monkeypatch.setattr(windows, "BAND", 64)
    torch.manual_seed(0)
    pixels, method = two_tissues(0)[0][:150, 130:331].copy(), windows.Windows(3)
    method.learn(pixels, np.ones(pixels.shape[:2], bool))
    padded, labels = (
        np.pad(pixels, ((49, 49), (49, 49), (0, 0)), "symmetric"),
        method.labels(pixels, None),
    )

    def literal(y, x):
        responses = method.filters.responses(padded[y : y + 99, x : x + 99], stride=2)
        assert responses.shape == (1, 200, 48, 48)
        return F.avg_pool2d(responses, 24)[0].flatten(1).T

    for y, x in [(0, 0), (5, 7), (18, 25)]:
        fast = method.representations(pixels, np.array([[y], [x]]))[0]
        torch.testing.assert_close(fast, literal(8 * y, 8 * x), atol=1e-4, rtol=1e-4)
    places = np.random.default_rng(0).integers(0, pixels.shape[:2], (150, 2))
    nearest = [(method.centres - literal(y, x)).square().sum((1, 2)).argmin() for y, x in places]
    assert len(set(map(int, nearest))) == 3
    assert np.mean(labels[tuple(places.T)] == np.array(nearest)) > 0.99


@pytest.mark.parametrize("paper", [True, False])
def test_textures_of_one_colour_are_told_apart_and_labels_keep_their_meaning(paper, tmp_path):
    pixels, truth = two_tissues(0)
    segmenter = Segmenter.learn(Photo(encode(pixels)), 2, paper, 220)
    labels = segmenter.segment(Photo(encode(pixels)))
    assert nmi(truth.ravel(), labels.ravel()) > 0.8
    assert ((labels == 0) == (truth == 0)).mean() > 0.99

    segmenter.save(tmp_path)
    stored = Segmenter.load(tmp_path, "it")
    assert (stored.segment(Photo(encode(pixels))) == labels).all()
    mirrored = stored.segment(Photo(encode(two_tissues(1)[0][:, ::-1])))
    assert (mirrored[:, ::-1] == labels).mean() > 0.9


@pytest.mark.parametrize("paper", [True, False])
def test_small_blank_and_huge_images(paper, tiny_backbone):
    def learn(data):
        return Segmenter.learn(Photo(data), 2, paper, 220, tiny_backbone).segment(Photo(data))

    small = learn(encode(two_tissues(0)[0][:32, :45, 0]))
    assert small.shape == (32, 45) and small.min() >= 1
    with pytest.raises(GyroscanError, match="one even colour"):
        learn(encode(np.full((120, 120), 90, np.uint8)))
    with pytest.raises(GyroscanError, match="all background"):
        learn(encode(np.full((120, 120), 250, np.uint8)))
    with pytest.raises(ImageTooLarge):
        learn(b"P5 6000 6000 255\n")
