"""Train STAC on Pendulum and TDC on a Garnet problem, with TensorBoard logs."""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_tdac import STAC, TDC
from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000, help="transitions for each learner")
parser.add_argument("--out", default="runs", help="folder for the TensorBoard logs")
args = parser.parse_args()

print("STAC learns to swing a pendulum up and hold it there.")
stac = STAC("MlpPolicy", "Pendulum-v1", tensorboard_log=args.out, seed=0).learn(args.steps, progress_bar=True)
mean, spread = evaluate_policy(stac, make_vec_env("Pendulum-v1", 10, seed=1000), n_eval_episodes=50)
print(f"Evaluation return: {mean:.0f} +/- {spread:.0f} (acting at random earns about -1200; upright is above -200)\n")

print("TDC learns the values of a greedy policy while it follows a uniform one.")
env = gym.make("tdac/Garnet-v0", n_features=None)
mdp, gamma = env.unwrapped.mdp, 0.9
behavior = np.full((5, 2), 0.5)
target = np.eye(2)[np.einsum("sat,sat->sa", mdp.transitions, np.atleast_3d(mdp.rewards)).argmax(axis=1)]
tdc = TDC(
    "LinearPolicy",
    env,
    lambda progress: 0.2 * progress,
    gamma=gamma,
    target_policy=target,
    behavior_policy=behavior,
    tensorboard_log=args.out,
    seed=0,
)
tdc.learn(args.steps, [GradientNormCallback(2000), TrackingErrorCallback(2000)], progress_bar=True)
print("state    TDC  exact  (the uniform policy's)")
columns = tdc.predict_values(mdp.features), mdp.values(target, gamma), mdp.values(behavior, gamma)
for state, (learnt, exact, other) in enumerate(zip(*columns, strict=True)):
    print(f"{state:5} {learnt:6.2f} {exact:6.2f}  ({other:.2f})")

print(f"\nTo see the curves, run this in the same environment: tensorboard --logdir {args.out}")
