"""
Every number in STAC's rules of thumb. They are private: ``docs/stac.md`` says what each mechanism is for, and
``scripts/benchmark_ablation.py`` switches them off one at a time.
"""

from dataclasses import dataclass

BLOCK = 1000  # steps of the vector environment between reviews of the run


@dataclass(frozen=True)
class Tuning:
    """
    :param forgetting: Running statistics span about the last ``1 / forgetting`` of the run.
    :param reward_unit: One unit of the critic's output, in root mean squares of the reward's distance from eta.
    :param keeps_stake: Whether that unit also counts what a step's survival is worth, in a task that can end.
    :param outlier: That distance is cut to this many times the largest that is remembered.
    :param follows_jumps: Whether two outliers in a row, on one side, move eta to the second.
    :param long_shot: A discrete value with less than this share of the likeliest one's probability is a long shot.
    :param long_shot_loss: The most that a long shot is held to lose, in the same root mean squares.
    :param persistence: Eta's automatic rate when the recent TD errors are all one constant.
    :param anchor: The share of the mean value that the critic's error loses.
    :param long_episode: Once eta looks back on more updates than this, that share fades.
    :param episode_memory: After an episode's end, eta goes on as if the run had had at most this many updates.
    :param youth: Automatic rates keep their size for this many updates, and then fall as the cube root of the age.
    :param averaging: The user's actor is the mean of about the last ``1 / (averaging * pace)`` of the run.
    :param full_pace_spread: Below this spread, as a share of half its range, a mean's steps shrink in proportion.
    :param first_radius: Half the width of the narrowest range near 0 that is tried in a wide Box.
    :param restarts: Whether the age starts again when the task has changed.
    :param teacher_age: The age of a policy that has just imitated a teacher.
    :param keeps_together: Whether a clone with several components explores less than one with a single one.
    """

    forgetting: float = 10.0
    reward_unit: float = 15.0
    keeps_stake: bool = True
    outlier: float = 4.0
    follows_jumps: bool = True
    long_shot: float = 0.1
    long_shot_loss: float = 5.0
    persistence: float = 0.1
    anchor: float = 0.02
    long_episode: float = 20_000
    episode_memory: float = 10_000
    youth: float = 20_000
    averaging: float = 24.0
    full_pace_spread: float = 0.5
    first_radius: float = 2.0
    restarts: bool = True
    teacher_age: float = 20_000_000
    keeps_together: bool = True
