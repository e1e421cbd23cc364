"""The STAC paper's experiment: Pendulum against the critic's width and depth, with equation 5 as printed beside it."""

from experiment import parse
from pendulum_curves import critic_panels, figure_of

RATE = 5e-6


def main() -> None:
    args, panels = parse(__doc__, seeds=10, steps=2_000_000), critic_panels(RATE, width=200)
    printed = {"width": 64, "depth": 2, "rate": RATE, "printed": True}
    panels["Equation 5 with SGD, as printed"] = {"width 64, depth 2": printed}
    figure_of("pendulum", "pendulum_critics.png", panels, "Pendulum", args)


if __name__ == "__main__":
    main()
