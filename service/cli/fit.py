import math
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from models.errors import GyroscanError
from service.cli.refit import earlier_model, with_earlier_work
from service.cli.shared import BackboneWeights, Fresh, Note, announce, progress
from service.store import Store, check_name
lazy from models.images.datasets import good_images
lazy from models.images.raw import PixelFormat
lazy from models.runners.base import uses_bfloat16
lazy from models.scoring.rules import Rules
lazy from models.storage.model import Spec
lazy from models.training.fit import Fitted
lazy from models.training.fit import fit as fit_model
lazy from models.training.framing import RegionChoice
lazy from models.training.paper_learner import Schedule
lazy from models.training.presets import PAPER, PRESETS, Budget, FeaturePreset, Preset
lazy from service.settings import load_settings


def fit(
    good_dir: Annotated[Path, typer.Argument(help="Photographs of good parts; subfolders count.")],
    name: Annotated[str, typer.Option(help="The model's name.")],
    preset: Annotated[
        Literal["fast", "balanced", "accurate", "paper"],
        typer.Option(help="Time against accuracy."),
    ] = "balanced",
    false_reject_rate: Annotated[
        float | None,
        typer.Option(
            help="The share of good parts that may be rejected. [default: 0.01; paper: 0.1]"
        ),
    ] = None,
    smallest_defect: Annotated[
        float | None,
        typer.Option(
            min=1, metavar="PX", help="The smallest defect that matters, in the images' pixels."
        ),
    ] = None,
    max_ms: Annotated[
        float | None,
        typer.Option(
            min=1, metavar="MS", help="The time that a frame may take here. [default: the preset's]"
        ),
    ] = None,
    region: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y,W,H|all",
            help="Inspect only this box, or all of the frame. [default: the part, if one is found]",
        ),
    ] = None,
    bit_depth: Annotated[
        int | None,
        typer.Option(
            min=8, max=16, help="Bits that the camera uses of a 16-bit file. [default: found]"
        ),
    ] = None,
    pixel_format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="The camera's format, such as BayerRG8, if grey files hold its mosaic.",
        ),
    ] = None,
    curvature: Annotated[
        float,
        typer.Option(min=-4, max=4, help="Negative is the Poincaré ball, positive the sphere."),
    ] = -1.0,
    keep_outliers: Annotated[
        bool, typer.Option("--keep-outliers", help="Trust images that look defective, too.")
    ] = False,
    backbone_weights: BackboneWeights = None,
    seed: Annotated[
        int, typer.Option(min=0, help="The same seed and images give the same model.")
    ] = 0,
    epochs: Annotated[
        str | None,
        typer.Option(
            metavar="N|N,N,N",
            help="For paper: of the SP-VAE, the autoencoder and the SVDD. [default: 250,350,150]",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="For paper: go on from where this name's fit stopped.")
    ] = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="For paper: discard this name's unfinished fit.")
    ] = False,
    fresh: Fresh = False,
    note: Note = "",
) -> None:
    """Fit and calibrate a model on good images alone, and store it as a new version."""
    check_name(name)
    files, device = good_images(good_dir), load_settings().device

    chosen: Preset = PRESETS.get(preset, PAPER)
    if preset != "paper" and (epochs or resume or restart):
        raise GyroscanError("--epochs, --resume and --restart belong to --preset paper")
    if epochs:
        chosen = replace(PAPER, schedule=Schedule.parse(epochs))
    if max_ms is not None:
        if smallest_defect or not isinstance(chosen, FeaturePreset) or not math.isfinite(max_ms):
            raise GyroscanError(
                "--max-ms takes a number. It cannot go with --smallest-defect or --preset paper"
            )
        chosen = replace(chosen, budget=Budget(max_ms))
    rules = Rules(chosen.false_reject_rate if false_reject_rate is None else false_reject_rate)
    inspected = _region(region)  # Before --restart discards anything.
    camera = PixelFormat.parse(pixel_format) if pixel_format else None
    if camera:
        bit_depth = bit_depth or camera.stated_depth
    earlier = earlier_model(name, fresh)
    mosaic = camera.mosaic if camera else earlier.spec.levels.mosaic if earlier else None
    run_folder = _run_folder(name, resume, restart) if preset == "paper" else None
    fit_with = partial(
        fit_model,
        files,
        rules=rules,
        backbone_weights=backbone_weights,
        region=inspected,
        bit_depth=bit_depth,
        mosaic=mosaic,
        device=device,
        seed=seed,
        keep_outliers=keep_outliers,
        run_folder=run_folder,
        progress=progress,
    )
    fitted = fit_with(chosen := chosen.adapted(smallest_defect, curvature))
    slower = fitted.model.spec.needs_float32 and uses_bfloat16(device)
    if slower and max_ms and isinstance(chosen, FeaturePreset):
        typer.echo("These parts need float32, which is slower. Fitting again to meet --max-ms.")
        fitted = fit_with(replace(chosen, budget=Budget(max_ms, exact=True)))
    if earlier:
        model = with_earlier_work(fitted.model, earlier, false_reject_rate is not None, device)
        fitted = replace(fitted, model=model)
    keep(name, fitted, len(files), change=f"fit on {typer.format_filename(good_dir)}", note=note)
    if run_folder:
        shutil.rmtree(run_folder, ignore_errors=True)


def _region(text: str | None) -> RegionChoice:
    if text is None or text == "all":
        return "all" if text else "part"
    if not (found := re.fullmatch(r"(\d+), *(\d+), *(\d+), *(\d+)", text)):
        raise GyroscanError("--region is `all`, or four whole numbers of pixels: X,Y,WIDTH,HEIGHT")
    x, y, width, height = map(int, found.groups())
    return x, y, width, height


def _run_folder(name: str, resume: bool, restart: bool) -> Path:
    folder = Store().run_folder(name)
    unfinished = any(folder.glob("*.safetensors"))
    if resume and not unfinished:
        raise GyroscanError(f"no unfinished fit of {name} is there to resume")
    if unfinished and resume == restart:
        raise GyroscanError(
            f"{name} has an unfinished fit: give either --resume, or --restart to discard it"
        )
    if restart:
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def keep(name: str, fitted: Fitted, images: int, **notes: str) -> None:
    """Stores the model, and prints a summary of the fit."""
    version, spec = Store().add(name, fitted.model, **notes), fitted.model.spec
    copies = f", of which {fitted.copies} repeat others and count once" if fitted.copies else ""
    typer.echo(f"Fitted on {images} images{copies}.")
    if window := spec.levels.window:
        typer.echo("16-bit files are read with {} as black and {} as white.".format(*window))
    elif bits := spec.levels.bit_depth:
        typer.echo(f"16-bit files are read as coming from a {bits}-bit camera.")
    if mosaic := spec.levels.mosaic:
        typer.echo(f"Grey files are read as {mosaic} mosaics.")
    typer.echo(framing(spec, fitted.not_located))
    if spec.needs_float32:
        typer.echo("The parts are very uniform, so every CPU computes this model in float32.")
    typer.echo(promise(spec))
    if fitted.suspects:
        typer.echo("Left out, since they look defective (if they are good, use --keep-outliers):")
        list_files(fitted.suspects)
    typer.echo("The most unusual images in use. If one shows a defect, remove it and fit again:")
    list_files(fitted.most_unusual)
    announce(version)


def framing(spec: Spec, not_located: str | None = None) -> str:
    plan = spec.tiling.plan(*spec.frame_size)
    size = f"{plan.view.width:.0f} x {plan.view.height:.0f} px"
    if locator := plan.locator:
        turn = "at any angle" if locator.turns_freely else f"turned by up to {locator.reach:.0f}°"
        text = f"Found the part. It may lie {turn}, and is inspected upright in a view of {size}."
    elif spec.tiling.region:
        text = f"Only the region of {size} is inspected."
    else:
        text = f"The whole frame is inspected{f': {not_located}' if not_located else ''}."
    return (
        f"{text}\nResolution: {plan.columns} x {plan.rows} patches. Defects under about "
        f"{plan.smallest_defect:.0f} px may be missed; --max-ms or --smallest-defect changes this."
    )


def list_files(files: list[Path]) -> None:
    for file in files:
        typer.echo(f"  {typer.format_filename(file)}")


def promise(spec: Spec) -> str:
    """Describes the threshold and its expected false-reject rate."""
    calibration, threshold = spec.calibration, spec.threshold
    rate, images = calibration.p_value(threshold), len(calibration.scores)
    text = f"Threshold {threshold:.2f}, for rejecting about {100 * rate:.2g}% of good parts."
    if rate < calibration.lowest_rate * 0.999:
        needed = round(1 / max(rate, 1e-9)) - 1
        text += (
            f" That is an extrapolation: {images} images can promise only "
            f"{calibration.lowest_rate:.1%} or less, and this rate needs {needed:,}. "
            "It is cautious, so more good images (`teach --good`) will catch more defects."
        )
    return text
