"""What the user is told when ``health.py`` finds that a run is going wrong."""

from typing import Any


def raised_alarms(health: Any, idle_reward: float | str) -> dict[str, str]:
    """The message of each alarm so far, by name. A collapse is not reported if one of the others explains it."""
    alarms = {}
    if health.has_run_away:
        alarms["runaway"] = (
            "The state is running away: it keeps reaching new extremes while the reward keeps falling, and no episode "
            "ends. STAC may never learn from such states. Add a time limit (gymnasium.wrappers.TimeLimit, with about "
            "1,000 steps), mask the actions that let it grow, or start from a stable rule with model.imitate."
        )
    if health.has_sought_fines:
        cause = "the fine is small beside the cost of going on. Raise the fine, or set"
        cause = cause if idle_reward == "auto" else f"idle_reward is {idle_reward:g}. Use idle_reward='auto', or set"
        alarms["fines"] = (
            "The policy seeks a fined ending: episodes now terminate on an unusually low reward far more often than "
            f"at first, so it is learning to fail. Probably {cause} idle_reward well below an ordinary step's reward."
        )
    if health.has_collapsed and not alarms:
        alarms["collapse"] = (
            f"The policy has collapsed and is not recovering: it earns {health.level:.4g} a step, against "
            f"{health.first:.4g} at first and {health.best:.4g} at best. Unless the task itself now pays less, do not "
            "use it. Load an earlier checkpoint or start afresh, with a lower learning_rate or a higher ent_coef."
        )
    return alarms
