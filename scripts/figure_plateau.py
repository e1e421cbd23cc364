"""Where the STAC paper's Pendulum curves level off. Steps 20 times the paper's get there in a fraction of the time."""

from experiment import parse
from pendulum_curves import critic_panels, figure_of

RATE = 1e-4


def main() -> None:
    args = parse(__doc__, seeds=10, steps=400_000)
    figure_of("plateau", "plateau.png", critic_panels(RATE, width=64), f"Pendulum, step size {RATE:g}", args)


if __name__ == "__main__":
    main()
