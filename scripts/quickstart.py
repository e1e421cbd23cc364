"""Train the three learners, with PPO and A2C beside STAC, and write their curves for TensorBoard."""

import argparse
import time

import gymnasium as gym
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_tdac import STAC, TDAC, TDC, presets
from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000, help="transitions for each learner; TDAC gets a tenth")
parser.add_argument("--out", default="runs", help="folder for the TensorBoard logs")
args = parser.parse_args()

print("TDC learns the values of a spiral, on which plain TD diverges.")
spiral = gym.make("tdac/Spiral-v0", direction=-1, max_episode_steps=-1)
gradient, tracking = GradientNormCallback(), TrackingErrorCallback()
tdc = TDC("SpiralPolicy", spiral, tensorboard_log=args.out, seed=0, **presets.tdc_spiral("divergent"))
tdc.learn(args.steps, [gradient, tracking])
for callback, key in (gradient, "exact/grad_norm_sq"), (tracking, "exact/tracking_error_sq"):
    print(f"{key} goes from {callback.history[key][0]:.2g} to {callback.history[key][-1]:.2g}.")

print("\nEach of these learns to swing a pendulum up. Acting at random earns -1200, and upright is above -200.")
print("learner    steps  seconds  return")
for learner, n_steps in (STAC, args.steps), (PPO, args.steps), (A2C, args.steps), (TDAC, args.steps // 10):
    learner("MlpPolicy", "Pendulum-v1", device="cpu").learn(1)  # Ours compile at their first step.
    began = time.perf_counter()
    model = learner("MlpPolicy", "Pendulum-v1", tensorboard_log=args.out, seed=0, device="cpu").learn(n_steps)
    seconds = time.perf_counter() - began
    mean, _ = evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=1000), n_eval_episodes=20)
    print(f"{learner.__name__:7} {n_steps:8,} {seconds:8.1f} {mean:7.0f}", flush=True)

print(f"\nTo see the curves, run this in the same environment: tensorboard --logdir {args.out}")
