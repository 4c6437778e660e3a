from dataclasses import astuple

import cv2
import numpy as np

from models.images.view import View
from models.scoring.heat import in_frame
from models.scoring.masks import Mask
from models.scoring.output import NetworkOutput


def test_a_guided_mask_follows_the_defect_better_than_the_patches_do():
    defect = cv2.line(np.zeros((140, 140), np.uint8), (30, 40), (110, 95), 1, 5)
    heat = 4 * (cv2.resize(np.float32(defect), (10, 10), interpolation=cv2.INTER_AREA) > 0.1)
    guide = cv2.resize(150 - 60 * defect, (70, 70), interpolation=cv2.INTER_AREA)

    def overlap(**arrays):
        view = np.array(astuple(View.whole(140, 140)))
        output = NetworkOutput(140, 140, 10, 10, {"view": view, **arrays})
        mask = Mask(lambda: in_frame(np.float32(heat), output, None), 140, 140, True).pixels() > 0
        return (mask & (defect > 0)).sum() / (mask | (defect > 0)).sum()

    assert overlap(guide=guide) > 1.2 * overlap()
