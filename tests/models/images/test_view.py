import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.images.view import View, rotation


def centre_of(picture, width, height):
    """Of its brightness, in the pixels of a picture of this size."""
    moments = cv2.moments(picture)
    point = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    return point * (width, height) / picture.shape[::-1]


@given(
    angle=st.floats(-180, 180),
    offset=st.tuples(st.floats(-40, 40), st.floats(-15, 15)),
    shrink=st.sampled_from([1, 2, 4]),
)
def test_a_spot_keeps_its_place_into_the_view_and_back(angle, offset, shrink):
    view, frame = View(210, 140, 120, 60, angle), (400, 300)
    place = (view.x, view.y) + rotation(angle) @ offset
    y, x = (np.mgrid[: 300 // shrink, : 400 // shrink] + 0.5) * shrink
    picture = np.exp(-((x - place[0]) ** 2 + (y - place[1]) ** 2) / 32).astype(np.float32)
    upright = view.cut(picture, frame)
    assert centre_of(upright, 120, 60) - (60, 30) == pytest.approx(offset, abs=0.3)
    back = view.paste(upright, frame, (200, 150))
    assert centre_of(back, *frame) == pytest.approx(place, abs=0.3)


def test_angles_are_clockwise_on_the_screen():
    assert rotation(90) @ (1, 0) == pytest.approx((0, 1))
