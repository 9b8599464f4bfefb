"""Draws a terminal's screen as a PNG. Blocks and lines are drawn as shapes, so that they join."""

import unicodedata
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageColor, ImageDraw, ImageFont

FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, BASELINE = 26, 16, 32, 25
STROKE, PADDING, CORNER = 2, 28, 18
DIM = 0.55
SHADES = {"░": 0.25, "▒": 0.48, "▓": 0.72}
QUADRANTS = {
    "▖": "c",
    "▗": "d",
    "▘": "a",
    "▙": "acd",
    "▚": "ad",
    "▛": "abc",
    "▜": "abd",
    "▝": "b",
    "▞": "bc",
    "▟": "bcd",
}
DASHES = {"DOUBLE DASH": 2, "TRIPLE DASH": 3, "QUADRUPLE DASH": 4}


@dataclass(frozen=True)
class Theme:
    background: str
    foreground: str
    bright: str
    colours: dict

    def rgb(self, name, default):
        name = name.removeprefix("bright")
        return ImageColor.getrgb(default if name == "default" else self.colours.get(name) or f"#{name}")


NAMES = ("black", "red", "green", "brown", "blue", "magenta", "cyan", "white")
DARK_COLOURS = ("#3b4252", "#f7768e", "#8fd67a", "#ecc06c", "#74a4f7", "#c39af7", "#62d0e0", "#c8d0e0")
LIGHT_COLOURS = ("#24292f", "#cf222e", "#1f8a3f", "#a86e00", "#1f66d0", "#8a4fd8", "#0d8294", "#8c959f")
DARK = Theme("#14171f", "#c8d0e0", "#f2f5fb", dict(zip(NAMES, DARK_COLOURS, strict=True)))
LIGHT = Theme("#fbfbf9", "#2f353d", "#0d1117", dict(zip(NAMES, LIGHT_COLOURS, strict=True)))


def save_picture(screen, path, theme=DARK):
    """`screen` is a `support.terminal.Screen`, in which `italics` stands for dim."""
    size = (screen.columns * CELL_WIDTH + 2 * PADDING, screen.lines * CELL_HEIGHT + 2 * PADDING)
    image = Image.new("RGB", size, theme.background)
    cells = [
        (PADDING + x * CELL_WIDTH, PADDING + y * CELL_HEIGHT, screen.buffer[y][x])
        for y in range(screen.lines)
        for x in range(screen.columns)
    ]
    # Backgrounds go first, since a wide character reaches into the next cell.
    for left, top, cell in cells:
        image.paste(_ink_and_paper(cell, theme)[1], (left, top, left + CELL_WIDTH, top + CELL_HEIGHT))
    for left, top, cell in cells:
        ink = _ink_and_paper(cell, theme)[0]
        if cell.data.strip():
            image.paste(ink, (left, top), _mask(cell.data, cell.bold))
        if cell.underscore:
            image.paste(ink, (left, top + BASELINE + 3, left + CELL_WIDTH, top + BASELINE + 3 + STROKE))
    image.putalpha(_rounded(size))
    image.save(path, optimize=True)


def _ink_and_paper(cell, theme):
    ink = theme.rgb(cell.fg, theme.bright if cell.bold else theme.foreground)
    paper = theme.rgb(cell.bg, theme.background)
    if cell.italics:
        ink = tuple(round(back + (front - back) * DIM) for front, back in zip(ink, paper, strict=True))
    return (paper, ink) if cell.reverse else (ink, paper)


def _rounded(size):
    mask = Image.new("L", (size[0] * 2, size[1] * 2))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, mask.width - 1, mask.height - 1), CORNER * 2, fill=255)
    return mask.reduce(2)


@cache
def _mask(text, bold):
    """How much ink each pixel of a cell takes."""
    mask = Image.new("L", (2 * CELL_WIDTH, CELL_HEIGHT))
    name = unicodedata.name(text[0], "")
    if text in SHADES:
        mask.paste(round(255 * SHADES[text]), (0, 0, CELL_WIDTH, CELL_HEIGHT))
    elif "▀" <= text <= "▟":
        for left, top, right, bottom in _eighths(text[0]):
            across, down = CELL_WIDTH // 8, CELL_HEIGHT // 8
            mask.paste(255, (left * across, top * down, right * across, bottom * down))
    elif name.startswith("BRAILLE"):
        mask.paste(_dots(ord(text[0]) - 0x2800))
    elif name.startswith(("BOX DRAWINGS LIGHT", "BOX DRAWINGS HEAVY")) and "DIAGONAL" not in name:
        mask.paste(_arc(name) if "ARC" in name else _lines(name))
    else:
        ImageDraw.Draw(mask).text((0, BASELINE), text, fill=255, font=_font(bold), anchor="ls")
    return mask


def _eighths(block):
    """The rectangles of a block character, in eighths of a cell."""
    if "▁" <= block <= "█":
        return [(0, ord("█") - ord(block), 8, 8)]
    if "▉" <= block <= "▏":
        return [(0, 0, 8 - (ord(block) - ord("█")), 8)]
    if block in QUADRANTS:
        corners = {"a": (0, 0, 4, 4), "b": (4, 0, 8, 4), "c": (0, 4, 4, 8), "d": (4, 4, 8, 8)}
        return [corners[corner] for corner in QUADRANTS[block]]
    return [{"▀": (0, 0, 8, 4), "▐": (4, 0, 8, 8), "▔": (0, 0, 8, 1), "▕": (7, 0, 8, 8)}[block]]


def _lines(name):
    mask = Image.new("L", (CELL_WIDTH, CELL_HEIGHT))
    half = STROKE if "HEAVY" in name else STROKE // 2
    left, right = CELL_WIDTH // 2 - half, CELL_WIDTH // 2 + half
    top, bottom = CELL_HEIGHT // 2 - half, CELL_HEIGHT // 2 + half
    for words, box in {
        ("LEFT", "HORIZONTAL"): (0, top, right, bottom),
        ("RIGHT", "HORIZONTAL"): (left, top, CELL_WIDTH, bottom),
        ("UP", "VERTICAL"): (left, 0, right, bottom),
        ("DOWN", "VERTICAL"): (left, top, right, CELL_HEIGHT),
    }.items():
        if set(words) & set(name.split()):
            mask.paste(255, box)
    dashes = next((count for words, count in DASHES.items() if words in name), 0)
    for index in range(dashes):
        start, end = (index + 0.6) / dashes, (index + 1) / dashes
        if "HORIZONTAL" in name:
            mask.paste(0, (round(start * CELL_WIDTH), 0, round(end * CELL_WIDTH), CELL_HEIGHT))
        else:
            mask.paste(0, (0, round(start * CELL_HEIGHT), CELL_WIDTH, round(end * CELL_HEIGHT)))
    return mask


def _arc(name):
    scale = 4
    mask = Image.new("L", (CELL_WIDTH * scale, CELL_HEIGHT * scale))
    box = [scale * edge for edge in ((CELL_WIDTH - STROKE) // 2, (CELL_HEIGHT - STROKE) // 2, 99, 99)]
    ImageDraw.Draw(mask).rounded_rectangle(box, scale * CELL_WIDTH // 2, outline=255, width=scale * STROKE)
    if "LEFT" in name:
        mask = mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if "UP" in name:
        mask = mask.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return mask.reduce(scale)


def _dots(bits):
    scale, radius = 4, 2.6
    mask = Image.new("L", (CELL_WIDTH * scale, CELL_HEIGHT * scale))
    for bit, (column, row) in enumerate([(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]):
        if bits >> bit & 1:
            x, y = (column + 0.5) * CELL_WIDTH / 2, (row + 0.5) * CELL_HEIGHT / 4
            box = [scale * edge for edge in (x - radius, y - radius, x + radius, y + radius)]
            ImageDraw.Draw(mask).ellipse(box, fill=255)
    return mask.reduce(scale)


@cache
def _font(bold):
    try:
        return ImageFont.truetype(f"DejaVuSansMono{'-Bold' if bold else ''}.ttf", FONT_SIZE)
    except OSError as error:
        raise RuntimeError("pictures need DejaVu Sans Mono: apt-get install fonts-dejavu-core") from error
