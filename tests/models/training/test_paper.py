"""The paper's preset, with narrow networks."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.analysis import latent_space
from models.detectors.paper import as_input
from models.errors import GyroscanError
from models.geometry.descent import descend
from models.geometry.space import Space
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training import runs
from models.training.fit import fit
from models.training.paper_learner import Annealed, Schedule
from models.training.presets import PAPER
from tests.support import NARROW_PAPER, decode, encode, good, stained


def test_the_defaults_are_the_papers_networks():
    import timm

    def convolutions(module):
        return [m.weight.shape for m in module.modules() if isinstance(m, torch.nn.Conv2d)]

    detector = PAPER.network.build()
    assert convolutions(detector.svdd.encoder) == convolutions(timm.create_model("resnet18"))
    assert not [n for n, p in detector.svdd.named_parameters() if "bias" in n and p.requires_grad]
    assert len(convolutions(detector.sp_vae.encoder)) == 4 and len(detector.svdd.layers) == 2
    assert detector.sp_vae.gyroplane.normal.shape == (400, 6)
    assert detector.svdd.embed(torch.rand(2, 3, 128, 128)).shape == (2, 2)


def test_beta_waits_for_the_error_and_then_follows_it():
    annealed = Annealed(NARROW_PAPER.network.build().sp_vae, Schedule(kappa=0.1, nu=10))
    betas = []
    for error in (0.05, 0.005, 0.02):
        annealed.anneal(torch.tensor(error))
        betas.append(annealed.beta.item())
    assert betas == pytest.approx([0.01, 0.01 * math.exp(0.05), 0.01 * math.exp(-0.05)])


def test_the_latent_means_stay_clear_of_the_balls_edge(good_files):
    """The full encoder reaches the edge within a few steps, unless the loss holds it back."""
    torch.manual_seed(0)
    pixels = np.stack([Photo(file.read_bytes()).pixels()[::3, ::3] for file in good_files[:8]])
    x, vae = as_input(torch.tensor(pixels)), PAPER.network.build().sp_vae
    annealed = Annealed(vae, Schedule())
    descend(vae.parameters(), lambda: annealed.loss(x), steps=40, rate=1e-3)
    assert vae.posterior(x).mean.norm(dim=1).max() < 0.9


def test_early_stopping_waits_for_the_warm_up_and_the_look_ahead():
    def last_epoch(best):
        annealed = Annealed(NARROW_PAPER.network.build().sp_vae, Schedule())
        return next(e for e in range(999) if annealed.should_stop(e, abs(e - best)))

    assert (last_epoch(10), last_epoch(120)) == (150, 200)


@pytest.mark.parametrize("k", [0.0, 1.0])
def test_it_fits_at_other_curvatures(good_files, k):
    preset = replace(NARROW_PAPER.adapted(None, k), schedule=Schedule(2, 1, 1))
    result = Inspector(fit(good_files[:16], preset, Rules(0.1)).model).inspect(good(0))
    assert np.isfinite(result.score) and result.output.embedding().shape == (6,)


def test_a_resumed_fit_equals_one_that_ran_through(good_files, tmp_path, monkeypatch):
    preset, files = replace(NARROW_PAPER, schedule=Schedule(3, 2, 2)), good_files[:16]
    whole = fit(files, preset, Rules()).model
    monkeypatch.setattr(runs, "SAVE_SECONDS", -1)
    epochs_run = []

    def stop_after_one_epoch(items, label, total):
        for index, item in enumerate(items):
            if label.startswith("Training"):
                if index:
                    raise KeyboardInterrupt
                epochs_run.append(item)
            yield item

    resumed = None
    while not resumed:
        try:
            resumed = fit(
                files, preset, Rules(), run_folder=tmp_path, progress=stop_after_one_epoch
            )
        except KeyboardInterrupt:
            assert len(epochs_run) < 8
    assert epochs_run == [0, 1, 2, 0, 1, 0, 1]
    # Adam magnifies rounding in a few weights. A step lost or repeated would move all by 1e-4.
    for part in ("sp_vae.", "svdd.encoder."):
        names = [
            name for name in whole.weights if name.startswith(part) and name.endswith("weight")
        ]
        gaps = [(resumed.model.weights[name] - whole.weights[name]).flatten() for name in names]
        assert torch.cat(gaps).abs().median() < 1e-5
    with pytest.raises(GyroscanError, match="other images"):
        fit(good_files[1:17], preset, Rules(), run_folder=tmp_path)


@pytest.mark.parametrize("localisation", ["reconstruction", "gradient"])
def test_both_localisations_mark_a_defect(paper_model, localisation, tmp_path):
    spec = replace(paper_model.spec, rules=Rules(0.1, localisation=localisation))
    replace(paper_model, spec=spec).save(tmp_path)
    inspector = Inspector(Model.load(tmp_path, "it"))
    pixels = decode(good(0)).copy()
    pixels[30:90, 10:70] = 255
    result = inspector.inspect(encode(pixels))
    assert result.verdict == "reject"
    assert result.mask.pixels()[40:80, 20:60].mean() > max(50, 3 * result.mask.pixels().mean())
    mean, deviation = spec.pixel_levels[localisation]
    above = result.output.arrays[localisation] > mean + 1.5 * deviation
    assert (result.mask.pixels() > 0).mean() == pytest.approx(above.mean(), abs=0.02)


def test_the_gradient_map_is_the_elbos_slope(paper_model):
    inspector, vae = Inspector(paper_model), paper_model.detector().eval().sp_vae.double()
    x = as_input(torch.tensor(inspector.frame(Photo(stained(0))).tile(0).pixels)[None]).double()

    def elbo(channel, step):
        moved = x.clone()
        moved[0, channel, 40, 88] += step
        posterior = vae.posterior(moved)
        return vae.bound(moved - vae.decode(posterior.mean), posterior.mean, posterior, 1).item()

    slope = np.mean([abs(elbo(c, 1e-5) - elbo(c, -1e-5)) / 2e-5 for c in range(3)])
    assert inspector.inspect(stained(0)).output.arrays["gradient"][40, 88] == pytest.approx(
        slope, 0.01
    )


def test_a_long_frame_is_covered_by_square_tiles(paper_model):
    spec = replace(paper_model.spec, tiling=PAPER.tiling)
    result = Inspector(replace(paper_model, spec=spec)).inspect(
        encode(np.tile(decode(good(0)), (1, 3, 1))[:, :1000])
    )
    assert result.output.arrays["reconstruction"].shape == (128, 336)


def test_level_lines_are_drawn_only_where_they_are_true(paper_model, tiny_model):
    arrays = Inspector(paper_model).inspect(good(0)).output.arrays
    point = arrays["svdd_embedding"][None]
    detector, radius = latent_space.true_disc(paper_model, point, tiled=False).svdd
    distance = detector.svdd.centres(torch.from_numpy(point)).item()
    assert distance == pytest.approx(arrays["svdd"][0, 0], rel=0.01)
    assert 0.8 <= np.mean(2 * paper_model.evidence["score_svdd"] <= radius) < 1
    assert latent_space.true_disc(paper_model, point, tiled=True) is None
    assert latent_space.true_disc(tiny_model, np.zeros((1, 8)), tiled=False) is None


def test_the_stored_projection_centres_good_parts_and_takes_new_ones(tiny_model, tiny_inspector):
    project = tiny_model.spec.projection
    known = project(tiny_model.evidence["embeddings"])
    new = project(tiny_inspector.inspect(stained(0)).output.embedding())
    assert np.abs(known.mean(0)).max() < 0.05
    assert 0.1 < np.median(np.linalg.norm(known, axis=1)) < 0.5 and np.linalg.norm(new) < 1
    np.testing.assert_allclose(project(tiny_model.evidence["embeddings"][3]), known[3])


def test_hyperbolic_umap_keeps_two_clusters_apart():
    points = np.random.default_rng(0).normal(0, 0.01, (120, 6)) + np.repeat([[0.1], [-0.1]], 60, 0)
    disc = torch.from_numpy(latent_space.hyperbolic_umap(points, -1.0).points)
    nearest = Space(-1.0).distance(disc[:, None], disc).argsort(1)[:, 1]
    assert disc.norm(dim=1).max() < 1 and ((nearest < 60) == (torch.arange(120) < 60)).all()


def test_interpolation_has_ten_steps_between_the_two_images(paper_model, tiny_model):
    picture = latent_space.interpolation(paper_model, Photo(good(0)), Photo(stained(0))).astype(int)
    assert picture.shape == (2 * 128, 12 * 128, 3)
    for column in (1, 10):  # Both paths share their ends.
        part = picture[:, 128 * column : 128 * (column + 1)]
        assert np.abs(part[:128] - part[128:]).max() <= 1
    with pytest.raises(GyroscanError, match="preset paper"):
        latent_space.interpolation(tiny_model, Photo(good(0)), Photo(good(1)))
