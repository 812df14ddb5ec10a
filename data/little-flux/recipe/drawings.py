"""The pictures that little-flux learns from, and the mascot that it never sees."""

import math
import random
import string
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIDE = 64
FINE = 4  # drawn this many times larger and then reduced, for smooth edges
COLOURS = {
    "red": (225, 35, 35),
    "green": (35, 170, 60),
    "blue": (35, 80, 225),
    "yellow": (250, 225, 40),
    "black": (15, 15, 15),
    "white": (248, 248, 248),
    "orange": (250, 140, 25),
    "purple": (135, 55, 185),
    "pink": (250, 155, 200),
}
Colour = tuple[int, int, int]
Points = list[tuple[float, float]]


def _ring(count: int, radii: tuple[float, ...], drop: float = 0) -> Points:
    turns = [(2 * math.pi * n / count, radii[n % len(radii)]) for n in range(count)]
    return [(radius * math.sin(turn), drop - radius * math.cos(turn)) for turn, radius in turns]


def _heart() -> Points:
    turns = [2 * math.pi * n / 60 for n in range(60)]
    heights = [
        13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) - math.cos(4 * t)
        for t in turns
    ]
    return [(1.1 * math.sin(t) ** 3, -y / 14.5 - 0.15) for t, y in zip(turns, heights, strict=True)]


# Outlines about the origin, with y downwards; then a face's size and how far down it sits.
SHAPES = {
    "circle": (_ring(60, (1,)), 1, 0),
    "square": ([(-0.88, -0.88), (0.88, -0.88), (0.88, 0.88), (-0.88, 0.88)], 1, 0),
    "triangle": ([(0, -1), (1.1, 0.9), (-1.1, 0.9)], 0.7, 0.33),
    "star": (_ring(10, (1.2, 0.58), 0.1), 0.62, 0.1),
    "heart": (_heart(), 0.85, -0.1),
}
WORDS = (*COLOURS, *SHAPES, "a", "an", "on", "background", "smiling", "photo", "picture", "of")


class Canvas:
    """A picture, drawn on in units of `radius` pixels from a centre."""

    def __init__(self, background: Colour, x: float, y: float, radius: float) -> None:
        self.image = Image.new("RGB", (SIDE * FINE,) * 2, background)
        self.pen = ImageDraw.Draw(self.image)
        self.x, self.y, self.radius = x, y, radius

    def place(self, points: Points) -> Points:
        x, y, radius = self.x, self.y, self.radius
        return [((x + right * radius) * FINE, (y + down * radius) * FINE) for right, down in points]

    def polygon(self, points: Points, colour: Colour) -> None:
        self.pen.polygon(self.place(points), colour)

    def oval(self, x: float, y: float, wide: float, high: float, colour: Colour) -> None:
        self.pen.ellipse(self.place([(x - wide, y - high), (x + wide, y + high)]), colour)

    def smile(self, y: float, size: float, colour: Colour) -> None:
        box = self.place([(-size, y - size), (size, y + size)])
        self.pen.arc(box, 25, 155, colour, round(0.11 * self.radius * FINE))

    def picture(self) -> Image.Image:
        return self.image.reduce(FINE)


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    background: str
    is_smiling: bool

    @classmethod
    def random(cls) -> "Scene":
        return cls(random.choice([*SHAPES]), *random.sample([*COLOURS], 2), random.random() < 0.35)

    def canvas(self, sway: float = 4) -> Canvas:
        """`sway` is how many pixels the shape may lie from the middle. Its size varies in step."""
        outline, face, drop = SHAPES[self.shape]
        x, y, grown = (random.uniform(-sway, sway) for _ in range(3))
        canvas = Canvas(COLOURS[self.background], 32 + x, 32 + y, 20.5 + 0.625 * grown)
        canvas.polygon(outline, COLOURS[self.colour])
        if self.is_smiling:
            ink = COLOURS["white" if self.colour in ("black", "blue", "purple") else "black"]
            for side in (-1, 1):
                canvas.oval(0.35 * side * face, drop - 0.22 * face, 0.13 * face, 0.18 * face, ink)
            canvas.smile(drop + 0.08 * face, 0.48 * face, ink)
        return canvas

    def caption(self) -> str:
        """Returns one of many wordings, so that a user's own is understood too. Some leave out a
        fact, and some have a made-up word, as a prompt with a trigger word has."""

        def sometimes(chance: float, *words: str) -> list[str]:
            return list(words) if random.random() < chance else []

        made_up = "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 4)))
        words = sometimes(0.1, "a", random.choice(["photo", "picture"]), "of")
        words += sometimes(0.95, "an" if self.colour == "orange" and not self.is_smiling else "a")
        words += sometimes(0.1, made_up) + ["smiling"] * self.is_smiling
        words += sometimes(0.93, self.colour) + sometimes(0.97, self.shape)
        article = "an" if self.background == "orange" else "a"
        behind = [article, self.background, "background"]
        words += sometimes(0.93, "on", *(sometimes(0.9, *behind) or [self.background]))
        text = " ".join(words)
        return text.capitalize() + "." if random.random() < 0.1 else text


def doodle() -> Image.Image:
    """Returns a scene with spots and corners of any colour on it. The VAE learns from these, so
    that it can also encode subjects that are not among the shapes."""
    canvas = Scene.random().canvas()
    for _ in range(random.choice([0, 0, 3, 6])):
        colour = random.choice([*COLOURS.values(), tuple(random.choices(range(256), k=3))])
        x, y, size = random.uniform(-1, 1), random.uniform(-1, 1), random.uniform(0.1, 0.6)
        if random.random() < 0.6:
            canvas.oval(x, y, size, size * random.uniform(0.6, 1.4), colour)
        else:
            corners = [(x + random.gauss(0, size), y + random.gauss(0, size)) for _ in range(3)]
            canvas.polygon(corners, colour)
    return canvas.picture()


def mascot(background: str, x: float, y: float, radius: float, glance: float) -> Image.Image:
    """Returns an orange fox's face, which looks to one side by `glance`."""
    canvas = Canvas(COLOURS[background], x, y, radius)
    orange, white, black = COLOURS["orange"], COLOURS["white"], COLOURS["black"]
    for side in (-1, 1):
        canvas.polygon([(0.95 * side, -0.1), (0.92 * side, -1.25), (0.1 * side, -0.6)], orange)
    canvas.oval(0, 0.08, 1.05, 0.86, orange)
    canvas.oval(glance, 0.46, 0.56, 0.36, white)
    for side in (-1, 1):
        canvas.oval(0.43 * side + glance, -0.1, 0.14, 0.19, black)
    canvas.oval(glance, 0.33, 0.17, 0.12, black)
    return canvas.picture()
