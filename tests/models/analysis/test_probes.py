import numpy as np

from models.analysis.report import probes
from models.images.synthetic import flange
from models.inspector import Inspector
from tests.support import encode, fit_tiny, good, zone_rules


def places(model):
    picture = probes.Picture.of(good(0), model)
    return np.array(probes.places(model, Inspector(model, "cpu"), picture))


def test_spots_are_spread_over_the_part_whether_it_is_located_or_not(
    tiny_model, good_files, tiny_backbone
):
    for model in (tiny_model, fit_tiny(good_files[:8], tiny_backbone, region="all").model):
        points = places(model)
        assert len(points) == probes.PLACES and np.ptp(points, axis=0).min() > 250
        assert np.hypot(*(points - 192).T).max() < 165


def test_no_spot_is_drawn_in_a_zone(tiny_model):
    assert places(tiny_model.with_rules(zone_rules(np.s_[:, :200])))[:, 0].min() > 200


def test_the_stated_size_is_found_in_a_large_frame_that_was_probed_reduced(tiny_model):
    inspector, large = Inspector(tiny_model, "cpu"), flange(5).repeat(8, 0).repeat(8, 1)
    picture = probes.Picture.of(encode(large, "BMP"), tiny_model)
    assert len(picture.pixels) == 384
    (spot,) = probes.spots(inspector, picture, [(1536, 2240)], 90)
    rows, columns = np.ogrid[: len(large), : len(large)]
    large[np.hypot(columns - spot.x, rows - spot.y) < spot.smallest / 2] -= 90
    assert inspector.inspect_pixels(large).verdict == "reject"
