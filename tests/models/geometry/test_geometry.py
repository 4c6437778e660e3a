import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from models.geometry.layers import Gyroplane, HyperbolicLinear, NearestCentre
from models.geometry.space import Space, geoopt
from models.geometry.wrapped_normal import WrappedNormal

CURVATURES = [-2.0, -1.0, -0.1, 0.0, 0.5, 1.0]
cases = given(k=st.sampled_from(CURVATURES), d=st.integers(2, 12), seed=st.integers(0, 10_000))


def setting(k, d, seed, count=3):
    """Our space, geoopt's, and sets of seven points in float64."""
    torch.manual_seed(seed)
    space, manifold = Space(k), geoopt().Stereographic(torch.tensor(k, dtype=torch.float64))
    return space, manifold, *space.exp0(torch.randn(count, 7, d).double() * 0.35 / d**0.5)


@cases
def test_gyrogroup_laws(k, d, seed):
    space, _, x, y, z = setting(k, d, seed)
    assert_close(space.add(x, torch.zeros_like(x)), x)
    assert_close(space.add(-x, x), torch.zeros_like(x))
    assert_close(space.add(-x, space.add(x, y)), y)
    assert_close(space.exp0(space.log0(z)), z)


@cases
def test_distance_is_a_metric_that_translation_keeps(k, d, seed):
    space, _, x, y, z = setting(k, d, seed)
    assert_close(space.distance(x, y), space.distance(y, x))
    assert (space.distance(x, z) <= space.distance(x, y) + space.distance(y, z) + 1e-9).all()
    assert_close(space.distance(space.add(z, x), space.add(z, y)), space.distance(x, y))


@cases
def test_operations_match_geoopt(k, d, seed):
    space, manifold, x, y, v = setting(k, d, seed)
    assert_close(space.add(x, y), manifold.mobius_add(x, y))
    assert_close(space.exp0(v), manifold.expmap0(v))
    assert_close(space.log0(x), manifold.logmap0(x))
    assert_close(space.distance(x, y), manifold.dist(x, y))
    t = torch.linspace(0, 1, 5).double()
    assert_close(space.geodesic(x[0], y[0], t), manifold.geodesic(t[:, None], x[0], y[0]))
    assert_close(space.barycentre(x), manifold.weighted_midpoint(x, reducedim=[0]))


@cases
def test_barycentre_moves_with_its_points_and_halves_a_geodesic(k, d, seed):
    space, _, x, y, z = setting(k, d, seed)
    assert_close(space.barycentre(space.add(z[0], x)), space.add(z[0], space.barycentre(x)))
    middle = space.barycentre(torch.stack([x, y], 1))
    assert_close(space.distance(x, middle), space.distance(x, y) / 2)


def test_barycentre_on_the_far_side_of_the_sphere_is_not_the_antipode():
    space, points = Space(1.0), torch.tensor([[3.0, 0.1], [3.0, -0.1]])
    assert space.distance(space.barycentre(points), points).max() < 0.05


@cases
def test_layers_match_geoopt(k, d, seed):
    space, manifold, x, centres, _ = setting(k, d, seed)
    planes, linear = Gyroplane(space, d, 7).double(), HyperbolicLinear(space, d, 3).double()
    planes.point.data = centres
    expected = manifold.dist2plane(x[:, None], centres, planes.normal, signed=True, scaled=True)
    assert_close(planes(x), expected)
    planes.freeze()
    assert_close(planes(x), expected)
    assert_close(linear(x), manifold.mobius_matvec(linear.linear.weight, x))
    distances = manifold.dist(x[:, None], centres)
    nearest = NearestCentre(space, d, 7).double()
    nearest.place(centres)
    assert_close(nearest(x), distances.amin(1))
    own = NearestCentre(space, d, 1, groups=7).double()
    own.place(centres[:, None])
    assert_close(own(x), distances.diagonal())


@pytest.mark.parametrize("k", CURVATURES)
def test_density_integrates_to_one_and_describes_the_samples(k):
    """In polar coordinates about the origin, away from the mean. The sphere is wound round."""
    torch.manual_seed(0)
    space, steps = Space(k), 700
    mean, scale = torch.tensor([0.2, -0.1]).double(), torch.tensor([0.6, 1.3]).double()
    reach = math.pi / math.sqrt(k) if k > 0 else 8
    r = (torch.arange(steps).double()[:, None] + 0.5) * reach / steps
    angle = torch.arange(steps).double() * 2 * math.pi / steps
    points = space.exp0(r[..., None] / 2 * torch.stack([angle.cos(), angle.sin()], -1))
    mass = WrappedNormal(space, mean, scale).log_prob(points).exp() * space.sin(r)
    mass *= reach * 2 * math.pi / steps**2
    assert mass.sum().item() == pytest.approx(1, abs=2e-3)
    samples = WrappedNormal(space, mean.expand(100_000, 2), scale).rsample()
    probe = torch.tensor([0.1, 0.3]).double()
    expected = (mass * space.distance(points, probe)).sum().item()
    assert space.distance(samples, probe).mean().item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("k", [-1.0, 0.0, 1.0])
def test_density_matches_the_change_of_variables_in_five_dimensions(k):
    space, manifold, means, _, _ = setting(k, 5, 0)
    scale, v = torch.linspace(0.1, 0.3, 5).double(), 0.2 * torch.randn(5).double()

    def wrap(v):
        return manifold.expmap(means[0], manifold.transp0(means[0], v / 2))

    stretch = torch.autograd.functional.jacobian(wrap, v).det() * manifold.lambda_x(wrap(v)) ** 5
    expected = torch.distributions.Normal(0, scale).log_prob(v).sum() - stretch.log()
    assert_close(WrappedNormal(space, means[0], scale).log_prob(wrap(v)), expected)


def test_arsin_of_many_numbers_has_the_value_and_slope_of_asinh():
    sizes = torch.logspace(-8, 7, 3000)
    x = torch.cat([-sizes, torch.zeros(1), sizes]).requires_grad_()
    ours = Space(-1.0).arsin(x)
    assert_close(ours, x.asinh(), atol=0, rtol=1e-5)
    assert_close(torch.autograd.grad(ours.sum(), x)[0], (1 + x * x).rsqrt(), atol=0, rtol=1e-4)


def test_float32_keeps_far_points_apart_and_finite():
    space = Space(-1.0)
    nearest = NearestCentre(space, 2, 1)
    nearest.place(torch.zeros(1, 2))
    distances = nearest(space.exp0(torch.tensor([[t, 0.0] for t in (3, 4, 5, 6, 1000)])))
    assert distances.isfinite().all()
    assert_close(distances[:4], torch.tensor([6.0, 8, 10, 12]), atol=0.05, rtol=0)
