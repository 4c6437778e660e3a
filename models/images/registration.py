"""Measures how a part is turned and shifted from a template."""

import cv2
import numpy as np

from models.images.view import View, rotation

ANGLES, RADII = 360, 24
DEGREES = np.linspace(-180, 180, ANGLES, endpoint=False)
SEARCH = 12  # How far a part's true centre may be from the first guess, in pixels.


def shape_picture(contrasts: np.ndarray) -> np.ndarray:
    """The picture that is compared. The root makes the shape count more than the colours."""
    return np.sqrt(contrasts)


def upright(picture: np.ndarray, centre: np.ndarray, angle: float, side: int) -> np.ndarray:
    """A square around the pixel indices `centre`, turned back by `angle`."""
    x, y = centre + 0.5
    return View(x, y, side, side, angle).cut(picture, (picture.shape[1], picture.shape[0]))


class Template:
    def __init__(self, picture: np.ndarray) -> None:
        """A square `shape_picture`, with the part's centre in its middle."""
        self.side, self._edges = len(picture), _edges(picture)
        self._spectrum = self._rings(picture, np.full(2, (self.side - 1) / 2)).conj()

    def register(
        self, picture: np.ndarray, guess: np.ndarray, usual_reach: float
    ) -> tuple[np.ndarray, float]:
        """The part's centre and its clockwise angle, from a guess of the centre.

        A symmetric part fits at many angles. So of two equal fits the smaller turn wins, and a turn
        beyond `usual_reach` must fit clearly better.
        """
        turns = np.abs(DEGREES)
        handicap = 0.01 * np.minimum((turns / 30) ** 2, 1) + 0.02 * (turns > usual_reach)
        fit, candidates = self._fit_by_angle(picture, guess) - handicap, []
        # Around a wrong centre, the two ends of a long part are easily confused. So try both.
        for _ in range(2):
            index = int(fit.argmax())
            match, centre = self._shift(picture, guess, DEGREES[index])
            near = np.abs((DEGREES - DEGREES[index] + 180) % 360 - 180) < 45
            candidates.append((match - handicap[index], centre, near))
            fit[near] = -np.inf
        _, centre, near = max(candidates, key=lambda candidate: candidate[0])
        fit = self._fit_by_angle(picture, centre) - handicap - ~near
        return centre, _peak(fit) * 360 / ANGLES - 180

    def _fit_by_angle(self, picture: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The correlation with the template, for each of `DEGREES`."""
        return np.fft.fftshift(np.fft.irfft((self._rings(picture, centre) * self._spectrum).sum(1)))

    def _shift(
        self, picture: np.ndarray, guess: np.ndarray, angle: float
    ) -> tuple[float, np.ndarray]:
        """The best correlation of the edges, and the centre that gives it.

        A shadow or a missing piece moves the guess, but not the part's sharp edges.
        """
        around = _edges(upright(picture, guess, angle, self.side + 2 * SEARCH))
        fit = cv2.matchTemplate(around, self._edges, cv2.TM_CCORR_NORMED)
        y, x = np.unravel_index(fit.argmax(), fit.shape)
        shift = np.array([_peak(fit[y]), _peak(fit[:, x])]) - SEARCH
        return float(fit[y, x]), guess + rotation(angle) @ shift

    def _rings(self, picture: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The spectrum of each ring around the centre. A turn changes only its phases."""
        flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
        rings = cv2.warpPolar(picture, (3 * RADII, ANGLES), tuple(centre), self.side / 2, flags)
        rings = cv2.resize(rings, (RADII, ANGLES), interpolation=cv2.INTER_AREA)
        rings = (rings - rings.mean()) * np.sqrt(np.arange(RADII) + 0.5)  # Outer rings are longer.
        return np.fft.rfft(rings / max(float(np.linalg.norm(rings)), 1e-6), axis=0)


def _edges(picture: np.ndarray) -> np.ndarray:
    return picture - cv2.blur(picture, (25, 25))


def _peak(values: np.ndarray) -> float:
    """The index of the highest value, refined by a parabola through it and its neighbours."""
    best = int(values.argmax())
    if not 0 < best < len(values) - 1:
        return best
    before, peak, after = values[best - 1 : best + 2].tolist()
    return float(best + (after - before) / 2 / max(2 * peak - before - after, 1e-9))
