"""Kernels give the same bits whether this process compiled them or an earlier one did."""

import os
import subprocess
import sys

import pytest

TRAIN = """
import hashlib, sys
import sb3_tdac
for case in sys.argv[1:]:
    algo, env = case.split()
    model = getattr(sb3_tdac, algo)("MlpPolicy", env, seed=0, backend="compiled").learn(300)
    print(case, hashlib.sha256(model.policy.parameters_to_vector()).hexdigest())
"""


@pytest.mark.slow
def test_a_seed_gives_the_same_weights_from_the_cache_and_in_any_order(tmp_path):
    def train(*cases):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", TRAIN, *cases], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), "compiling" in done.stderr

    cases = ["STAC Pendulum-v1", "STAC tdac/CartPole-v0", "TDC tdac/Garnet-v0", "TDRC Pendulum-v1"]
    first, compiled = train(*cases)
    second, compiled_again = train(*reversed(cases))
    assert compiled and not compiled_again
    assert len(first) == len(cases) and first == second[::-1]
