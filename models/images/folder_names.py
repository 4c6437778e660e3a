"""What the name of a folder says about the images in it."""

import re

GOOD = {"good", "ok", "okay", "normal", "nominal", "pass", "passed", "accepted", "gut", "io"}
BAD = {
    *("bad", "ng", "nok", "ko", "nio", "nogood", "notok", "schlecht", "scrap", "broken", "damaged"),
    *("abnormal", "anomaly", "anomalies", "anomalous", "def", "defect", "defects", "defective"),
    *("fail", "failed", "fault", "faulty", "reject", "rejects", "rejected"),
}
NEGATIONS = {"no", "non", "not", "without", "free", "false"}  # As in defect-free or false-rejects.
FILLERS = {"all", "data", "image", "images", "imgs", "parts", "photos", "samples", "test", "train"}
MASKS = {"mask", "masks", "gt", "groundtruth", "labels", "annotations"}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if word not in FILLERS]


def holds_defects(name: str) -> bool:
    words = set(_words(name))
    return bool(words & (GOOD if words & NEGATIONS else BAD))


def holds_good_parts(name: str) -> bool:
    """True for ok, OK_front, normal and defect-free. False for normal_light and first_pass."""
    words = _words(name)
    if holds_defects(name):
        return False
    if NEGATIONS.intersection(words):
        return bool(BAD.intersection(words))
    return bool({"good", "ok"}.intersection(words)) or (len(words) == 1 and words[0] in GOOD)


def holds_masks(name: str) -> bool:
    return "".join(_words(name)) in MASKS
