"""Drawing slices as a radiologist views them."""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from nibabel.orientations import io_orientation
from PIL import Image, ImageDraw, ImageFont

from asyncslice.errors import printable
from asyncslice.grid import Array, Geometry

PANEL_SIZE = 320
_GAP, _LINE, _LEGEND_WIDTH = 6, 20, 160
_MOST_LEGEND_ENTRIES = 120
_OPACITY = 0.3
_BACKGROUND, _TEXT = (24, 24, 24), (225, 225, 225)
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class Panel:
    """One slice, its first row at the top.

    Attributes:
        aspect: The width over the height at which it is drawn.
        sides: The directions at its left, right, top and bottom, such as "RLAP", if known.
    """

    caption: str
    grey: Array
    classes: Array
    aspect: float
    sides: str = ""


def make_upright(panel: Panel, geometry: Geometry, down: int, across: int) -> Panel:
    """Turn a cut so that superior, or else anterior, is up, whatever the orientation.

    Args:
        down, across: The stored axes along which its rows and its columns count.
    """
    directions = io_orientation(np.array(geometry.affine)).astype(int)  # type: ignore[no-untyped-call]
    grey, classes, aspect = panel.grey, panel.classes, panel.aspect
    if directions[across, 0] > directions[down, 0]:
        across, down, grey, classes, aspect = down, across, grey.T, classes.T, 1 / aspect
    # Rightwards and downwards, the picture runs from R to L, A to P and S to I.
    flips = np.s_[:: -directions[down, 1], :: -directions[across, 1]]
    sides = "".join(("RL", "AP", "SI")[directions[axis, 0]] for axis in (across, down))
    return Panel(panel.caption, grey[flips], classes[flips], aspect, sides)


def class_colour(value: int) -> tuple[int, int, int]:
    """A class's colour, the same in every picture and far from its neighbours'."""
    hue = (value - 1) * _GOLDEN_RATIO % 1
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 1))
    return red, green, blue


def draw_montage(rows: list[list[Panel]], class_names: Mapping[str, str]) -> Image.Image:
    """Rows of captioned panels, above a legend of the classes that they show."""
    pictures = [[_render(panel) for panel in row] for row in rows]
    heights = [_LINE + max(picture.height for picture in row) + _GAP for row in pictures]
    width = _GAP + max(map(len, rows)) * (PANEL_SIZE + _GAP)
    shown = {int(value) for row in rows for panel in row for value in np.unique(panel.classes)}
    legend = sorted(shown - {0})[:_MOST_LEGEND_ENTRIES]
    columns = width // _LEGEND_WIDTH
    legend_height = -(-len(legend) // columns) * _LINE
    canvas = Image.new("RGB", (width, sum(heights) + legend_height), _BACKGROUND)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)

    top = 0
    for row, row_pictures, height in zip(rows, pictures, heights, strict=True):
        for column, (panel, picture) in enumerate(zip(row, row_pictures, strict=True)):
            left = _GAP + column * (PANEL_SIZE + _GAP)
            draw.text((left, top + _LINE // 2), _shortened(panel.caption, 46), _TEXT, font, "lm")
            _mark_sides(picture, panel.sides, font)
            canvas.paste(picture, (left + (PANEL_SIZE - picture.width) // 2, top + _LINE))
        top += height
    for number, value in enumerate(legend):
        x, y = _GAP + number % columns * _LEGEND_WIDTH, top + number // columns * _LINE
        draw.rectangle((x, y + 2, x + 11, y + 13), class_colour(value))
        name = _shortened(f"{value} {class_names.get(str(value), '')}", 21)
        draw.text((x + 17, y + 8), name, _TEXT, font, "lm")
    return canvas


def _render(panel: Panel) -> Image.Image:
    width = max(1, round(PANEL_SIZE * min(panel.aspect, 1)))
    height = max(1, round(PANEL_SIZE * min(1 / panel.aspect, 1)))
    grey = Image.fromarray(panel.grey).resize((width, height), Image.Resampling.BOX)
    rows = ((np.arange(height) + 0.5) * panel.classes.shape[0] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * panel.classes.shape[1] / width).astype(int)
    values, places = np.unique(panel.classes[np.ix_(rows, columns)], return_inverse=True)
    around = np.pad(places, 1, "edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    outline = np.any([places != neighbour for neighbour in neighbours], axis=0)
    opacity = (np.where(outline, 1, _OPACITY) * (values[places] != 0))[..., None]
    colours = np.array([class_colour(value) for value in values.tolist()])[places]
    blend = np.asarray(grey)[..., None] * (1 - opacity) + colours * opacity
    return Image.fromarray(blend.round().astype(np.uint8))


def _mark_sides(
    picture: Image.Image, sides: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> None:
    width, height = picture.size
    places = (8, height / 2), (width - 8, height / 2), (width / 2, 9), (width / 2, height - 9)
    draw = ImageDraw.Draw(picture)
    for letter, place in zip(sides, places, strict=False):
        draw.text(place, letter, _TEXT, font, "mm", stroke_width=1, stroke_fill="black")


def _shortened(text: str, length: int) -> str:
    """Both ends of a text, since ids and class names tend to differ at the end."""
    text, half = printable(text), (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"
