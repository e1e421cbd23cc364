"""What an environment knew about a step reaches whatever reads the log: mask, info, and where episodes start."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_tdac import TDRC, Transitions
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import subset

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


class Job(gym.Env):
    """An idle machine (0) picks a job, which pays nothing yet. Job 1 then pays 1 a step, and job 2 pays 3."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        info = {"job": self.state, "busy": np.bool_(self.state), "hours": np.array(0.5), "name": "x", "pair": [1, 2]}
        if self.state == 0:
            self.state = 1 + int(action)
            return self.state, 0.0, False, False, info | {"setup": 1}
        reward, is_done = (1.0, 3.0)[self.state - 1], bool(self.np_random.random() < 0.5)
        self.state *= not is_done
        return self.state, reward, is_done, False, info


class MaskedJob(Job):
    def action_masks(self):
        return np.array([self.state != 2, self.state != 1])


def history(log):
    return history_of(log, Job.observation_space, Job.action_space)


def test_collect_keeps_masks_infos_and_boundaries_through_a_file(tmp_path):
    Transitions.collect(DummyVecEnv([MaskedJob] * 2), None, 301, seed=0).save(tmp_path / "log")
    log = pickle.loads(pickle.dumps(Transitions.load(tmp_path / "log")))
    assert np.array_equal(log.action_masks.T, [log.observations != 2, log.observations != 1])
    assert set(log.infos) == {"job", "busy", "hours"} and np.array_equal(log.infos["job"], log.observations)
    assert np.array_equal(log.episode_starts, log.observations == 0)
    steps, seen = (found := history(log)).steps, found.next_masks.any(axis=1)
    assert len(steps.rewards) == 301 and np.array_equal(steps.infos["busy"], ~steps.starts)
    assert np.array_equal(seen, steps.endings == 0)
    assert np.array_equal(found.next_masks[seen, 0], steps.next_observations[seen] != 2)


def test_a_guess_about_resets_is_announced_and_can_be_overruled(tmp_path):
    """These rows look just like those of a vector environment that spends a step on each reset."""
    known = Transitions.collect(Job(), None, 300, seed=0)
    columns = {name: getattr(known, name) for name in FIELDS}
    with pytest.warns(UserWarning, match="This is a guess.*'disabled'"):
        guessed = Transitions(**columns)
    assert guessed.autoreset == "next_step" and len(history(guessed).rows) == 300 - known.episode_starts[1:].sum()
    guessed.autoreset = "disabled"
    guessed.save(tmp_path / "log")
    told = Transitions(**columns, autoreset="disabled"), Transitions(**columns, episode_starts=known.episode_starts)
    for log in (known, Transitions.load(tmp_path / "log"), *told):
        assert np.array_equal(history(log).steps.starts, known.observations == 0)
    with pytest.raises(ValueError, match="autoreset is 'no'"):
        Transitions(**columns, autoreset="no")


def test_a_subset_of_the_episodes_is_a_log():
    log = Transitions.collect(MaskedJob(), None, 100, seed=0)
    rows = np.flatnonzero(log.episode_ids % 2)
    steps = history(subset(log, rows)).steps
    assert np.array_equal(steps.infos["job"], log.observations[rows]) and len(steps.masks) == len(rows)
    assert np.array_equal(steps.streams, log.episode_ids[rows] // 2)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[1, 0], [1, 0]], "row 1 is one that its mask forbids"),
        ([[1, 1, 1]] * 2, "3 flags"),
        ([[1, 2]] * 2, "not a mask"),
    ],
)
def test_masks_that_do_not_belong_to_the_rows_are_refused(masks, message):
    columns = dict(zip(FIELDS, [[0, 1], [0, 1], [1, 1], [1, 2], [0, 0], [0, 0]], strict=True))
    with pytest.raises(ValueError, match=message):
        Transitions(**columns, action_masks=masks, action_space=spaces.Discrete(2))


def test_learn_from_keeps_the_target_to_the_logs_masks(tmp_path):
    """Were the masks lost, half of a uniform target's probability would go missing at each step of a job."""
    log = Transitions.collect(MaskedJob(), None, 3000, seed=0)
    model = TDRC("LinearPolicy", None, gamma=0.9, target_policy=np.full((3, 2), 0.5), seed=0).learn_from(log, 60_000)
    assert model.predict_values(np.array([1, 2])) == pytest.approx([1 / 0.55, 3 / 0.55], rel=0.1)
    model.save(tmp_path / "model", include=["rows"])
    assert "masks" in TDRC.load(tmp_path / "model").estimate(np.array([0])).warnings[0]
