"""Writes small `step` functions at random, and holds each to Python: the same function, run by the interpreter."""

# ruff: noqa: SIM905

import linecache
import math
import random
import re
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
from gymnasium import spaces

from tdac_envs import CompiledEnv
from tdac_envs.compiler.fallback import Fallback
from tdac_envs.compiler.simulator import start_at_zero

GLOBALS = {
    "np": np,
    "math": math,
    "TABLE": np.array([0.5, -1.5, 2.0, 2.0]),
    "COUNTS": np.array([3, 0, -2, 7]),
    "SMALL": np.array([200, 100, 3, 0], np.uint8),
    "SINGLE": np.array([0.1, 0.7, -3.3, 2], np.float32),
    "GRID": np.array([[2.0, 1, 0, 0], [1, 3, 1, 0], [0, 1, 4, -1], [0, 0, 1, 5]]),
    "CHANCES": np.array([0.1, 0.0, 0.6, 0.3]),
    "PRICES": (2.5, 4.0, 7.25),
    "MIXED": (3, 0.5, True),
}


def _each(template, names):
    return [template.replace("@", name) for name in names.split()]


# F is a number, I a whole number, B a truth, A a vector of four floats, W one of whole numbers, M a mask and L a list.
# J is an index, and P a small positive number. These are the everyday forms.
PLAIN = {
    "F": "x; y; x; y; state[J]; state[J]; action[0]; action[1]; params[0]; 0.5; -2.25; 0.1; 0.0; TABLE[J]; PRICES[J]; "
    "I; (F + F); (F - F); (F * F); (F / F); (F // F); (F % F); (F ** 2); (F ** F); (-F); abs(F); min(F, F); max(F, 0); "
    "max(F, F, I); (F if B else F); (F * B); float(I); round(F, 1); math.sqrt(F); math.log(F); math.exp(F); "
    "np.sqrt(F); np.floor(F); np.clip(F, 0, F); rng.random(); rng.normal(F, P); costs[J]; helper(F, I); (F or F); "
    "MIXED[1]; (I / I); (I ** I); SINGLE[J]; sum(costs); max(costs)",
    "I": "n; k; n; k; 0; 1; 2; 3; -1; 7; int(F); int(action[0]); round(F); math.floor(F); math.ceil(F); (I + I); "
    "(I - I); (I * I); (I // I); (I % I); (I ** 2); (2 ** -I); (-I); abs(I); min(I, I); max(I, I); (I if B else I); "
    "int(B); (I + B); (B + B); (B - B); (B * B); len(costs); COUNTS[J]; rng.integers(I); rng.integers(-2, 5); "
    "rng.poisson(F); (I << I); (I >> 1); (I & I); (I ^ 3); (~I); SMALL[J]; MIXED[0]; divmod(I, I)[1]",
    "B": "done; (F > F); (F <= I); (I == I); (F != F); (I < I <= I); (B and B); (B or B); (not B); (B & B); (B | B); "
    "(~B); (not F); bool(I); (I in (0, 2, 3)); (F in PRICES); (action[0] == 2); True; (state[J] > 0); (B == B)",
    "J": "0; 1; 2; -1; -2; 0; 1; int(action[0]); (I % 3); n; k",
    "P": "0.5; 2; 1.0; abs(F); action[0]",
    "A": "state; state; stock; TABLE",
    "W": "COUNTS; state.astype(np.int64); np.arange(4)",
    "M": "(A > F); (W == I)",
    "L": "costs; [F, F, F]; [I, I]; [F for i in range(3)]; [v for v in A if v > F]",
}
# These take Numba longer. Together they use every name of the vocabulary.
CALLS = {
    "F": [
        *_each("math.@(F)", "acos acosh asin asinh atan atanh cos cosh degrees erf erfc expm1 fabs gamma lgamma"),
        *_each("math.@(F)", "log10 log1p log2 radians sin sinh tan tanh"),
        *_each("math.@(F, F)", "atan2 copysign hypot pow"),
        *_each("np.@(F)", "abs arccos arcsin arctan cbrt ceil cos cosh deg2rad degrees exp exp2 expm1 fabs log log10"),
        *_each("np.@(F)", "log1p log2 negative rad2deg radians rint sign sin sinh square tan tanh trunc round float64"),
        *_each("np.@(F, F)", "add arctan2 copysign divide floor_divide fmax fmin hypot logaddexp maximum minimum"),
        *_each("np.@(F, F)", "mod multiply power subtract"),
        *_each("np.@(A)", "sum prod mean median std var max min amax amin linalg.norm"),
        *_each("A.@()", "sum prod mean std var max min"),
        *_each("@(A)", "sum min max"),
        *_each("@(L)", "sum min max"),
        *_each("rng.@()", "standard_normal standard_exponential standard_cauchy uniform"),
        *_each("rng.@(F)", "exponential rayleigh standard_gamma chisquare standard_t pareto power weibull"),
        *_each("rng.@(F, F)", "uniform normal laplace gumbel logistic lognormal gamma beta f wald vonmises"),
        *"rng.noncentral_chisquare(F, F); rng.noncentral_f(P, F, F); rng.triangular(F, F, 9); pow(F, I); "
        "np.around(F, 1); round(F, 2); round(F, I); np.round(F, I); float(np.float32(F)); (A @ A); np.dot(A, A); "
        "A.dot(A); np.trace(GRID * F); GRID[J, J]; GRID[J][J]; A[J:].sum(); A[:I].max(); A[::I].mean(); A[M].sum(); "
        "A[:1].item(); np.interp(F, np.arange(4.0), A); np.interp(F, A, TABLE); rng.choice(A); rng.choice(PRICES); "
        "rng.choice(L); rng.choice(A, p=CHANCES); rng.choice([F, F], p=[0.25, 0.75]); sorted(L)[0]; "
        "sorted(A, reverse=True)[1]; {0: 2.5, 1: F}[I]; {0: I, 2: F}.get(I, F); {'a': F, 'b': F}['b']; "
        "sum([v * w for v, w in zip(A, L)]); sum([i * v for i, v in enumerate(A)]); divmod(F, F)[0]; "
        "np.where(B, F, F); np.unique(A).sum(); (L + L)[-1]; min(float('inf'), F); max((F, F, F)); list(A)[J]; "
        "L[1:][0]; L.pop(); np.arange(F, 5, 0.5).sum(); np.sum(W); np.mean(np.array(L)); (SINGLE * F)[0]; "
        "np.diff(A)[J]; np.convolve(A, A)[3]; np.outer(A, A)[1, 2]; np.column_stack((A, A))[2, 1]; "
        "np.vstack((A, A)).sum(axis=1)[1]; np.stack((A, A)).T[3, 1]; np.float32(F); np.clip(F, None, F); "
        "np.clip(F, F, F); min((F, I), (F, I))[1]; rng.dirichlet(A)[0]; np.mean(M)".split("; "),
    ],
    "I": [
        *_each("np.@(A)", "argmax argmin count_nonzero"),
        *_each("np.@(F)", "int64 int32 int16 int8 uint8 uint16 uint32"),
        *_each("np.@(I)", "abs sign floor square round"),
        *_each("np.@(I, I)", "power mod floor_divide maximum"),
        *_each("rng.@(F)", "geometric zipf logseries"),
        *"A.argmax(); A.argmin(); W.sum(); W.max(); M.sum(); sum(M); sum([B, B]); W.prod(); math.trunc(F); "
        "math.gcd(I, I); pow(I, I); round(I, -1); A.size; GRID.shape[0]; A.ndim; len(range(I, I, I)); "
        "np.searchsorted(TABLE[1:], F); np.searchsorted(A, F, side='right'); np.digitize(F, A); np.bincount(W)[0]; "
        "L.index(F); L.count(F); np.flatnonzero(M)[0]; np.nonzero(A)[0][-1]; A.nonzero()[0].size; "
        "np.where(M)[0].size; rng.choice(I); rng.choice(4, p=CHANCES); rng.choice(4, p=A); rng.choice(W); "
        "rng.choice((1, 5, 9)); rng.integers(I, I); rng.integers(0, F); rng.integers(I, endpoint=True); "
        "rng.integers(2**40); rng.binomial(I, F); (W @ W); (M @ M); rng.binomial(F, 0.3); rng.binomial(300, 0.45); "
        "rng.poisson(40 * P); rng.negative_binomial(F, 0.4); rng.hypergeometric(I, 5, I); "
        "[i for i in reversed(range(I, 5, 2))][0]; np.clip(I, 0, 2); sum([k for k in {1: 2.0, 3: F}.keys()]); "
        "len([v for v in {I: 1, 2: 3}.values()]); (SMALL[J] + SMALL[J]); "
        "sum([a * b for a, b in {I: 1, 2: 3}.items()])".split("; "),
    ],
    "B": [
        *_each("math.@(F)", "isfinite isinf isnan"),
        *_each("np.@(F)", "isfinite isinf isnan logical_not bool_"),
        *_each("np.@(F, F)", "equal not_equal greater greater_equal less less_equal isclose logical_and logical_or"),
        *_each("np.@(A, A)", "allclose array_equal"),
        *_each("@(M)", "any all np.any np.all"),
        *"M.any(); M.all(); any([B, B]); all(L); np.logical_xor(B, B); (F in L); (F in [1, 2]); (F in A); "
        "(F in range(3)); (SINGLE[J] == 0.1); (L == L); ((I, F) < (I, F)); bool(L); (B is True); (B ^ B)".split("; "),
    ],
    "A": [
        *_each("(A @ A)", "+ - * / // % **"),
        *_each("np.@(A)", "abs sqrt exp floor round cumsum cumprod sort flip copy asarray ascontiguousarray ravel"),
        *_each("np.@(A)", "zeros_like ones_like transpose sign"),
        *_each("A.@()", "copy cumsum cumprod flatten ravel transpose"),
        *_each("np.@(A, F)", "maximum minimum full_like"),
        *"(A * F); (F - A); (-A); (A + W); (W / I); (A * M); ((M + M) * 1.0); np.clip(A, F, F); np.clip(A, 0, None); "
        "A.clip(F, F); np.where(M, A, F); np.roll(A, I); A[::-1]; A[W]; np.zeros(4); np.ones(4); np.full(4, F); "
        "np.array([F, F, F, F]); np.array([F for i in range(4)]); np.linspace(F, F, 4); (GRID @ A); GRID[J]; "
        "GRID[:, J]; np.linalg.solve(GRID, A); np.diag(GRID * F); np.eye(4)[J]; np.identity(4)[J]; "
        "np.append(A[1:], F); np.concatenate((A[2:], A[:2])); np.hstack((A[:1], A[1:])); np.repeat(A[:2], 2); "
        "A[2:].repeat(2); np.round(A, 1); np.reshape(A, (2, 2)).T.flatten(); A.reshape(2, 2).sum(axis=0).repeat(2); "
        "W.astype(float); rng.random(4); rng.normal(A, P); rng.normal(0, A); rng.normal(F, P, size=4); "
        "rng.uniform(A, 9); rng.exponential(A, 4); rng.gamma(shape=A, scale=[1.0, 2.0, 3.0, 4.0]); "
        "rng.normal(A, A[:1]); rng.normal(GRID)[1]; rng.permutation(A); rng.choice(A, 4); "
        "rng.choice(A, size=4, p=CHANCES); rng.choice(A, 4, replace=False); np.zeros(4, A.dtype); "
        "np.array([v for v in reversed(A)]); A[slice(0, 4)]; (np.empty(0).sum() + A); "
        "(np.empty_like(A).size * A)".split("; "),
    ],
    "W": [
        *_each("(W @ W)", "+ * // % ** & <<"),
        *"(W * I); (W ** I); np.argsort(A); A.argsort(); np.argsort(A, kind='mergesort'); A.astype(int); "
        "M.astype(int); np.zeros(4, dtype=int); np.full(4, I); np.array([I, I, I, I]); np.cumsum(M); "
        "np.clip(W, 0, F); np.sort(W); rng.poisson(A); rng.poisson(P, 4); rng.binomial(W, 0.5); "
        "rng.binomial(9, CHANCES); rng.integers(I, size=4); rng.integers(W); rng.integers(-3, W); rng.permutation(4); "
        "rng.multinomial(I, CHANCES); rng.multinomial(9, A); rng.choice(9, 4, replace=False); "
        "rng.choice(5, 4, False, (0.1, 0.1, 0.6, 0.1, 0.1)); (SMALL * 2); np.round(W, -1); "
        "np.arange(I, 9)[:4]".split("; "),
    ],
    "M": ["(M & M)", "(~M)", "(M + M)", "(M * M)", "np.isnan(A)", "(A == A)", "np.isclose(A, F)"],
}
STATEMENTS = (
    "x = F; y = F; x += F; y *= F; n = I; k += I; n //= I; done = B; x, y = y, F; n, k = k, n; state[J] = F; "
    "state[J] += F; state[J] = I; state[J] -= B; stock[J] = F; costs[J] = F; costs[J] += F; costs.append(F); "
    "if B:\n S; if B:\n S\nelse:\n S; if B:\n S\nelif B:\n S\n S; if B:\n return F, B; "
    "for i in range(I % 4):\n S\n x += i; for i in range(3):\n if B:\n  continue\n S\n if B:\n  break; "
    "for v in costs[:3]:\n y += v; j = 0\nwhile B and j < 3:\n j += 1\n S; if B:\n late = F\nif B:\n x = late; "
    "for i in range(n % 3):\n last = F\ny = last; if action[0] == 3 and state[0] > 2:\n S; "
    "if B:\n raise KeyError('no'); assert B or x > 0; x = 0; y = I; params[1] += F; action[1] = F; "
    "best = None\nif B:\n best = F\nif best is not None:\n x = best; pair = (F, I)\nx, n = pair"
).split("; ")
ARRAY_STATEMENTS = (
    "state[:] = A; state += A; state[1:] += state[:-1]; state[1:] = state[:-1]; state[:-1] = state[1:]; stock = A; "
    "state[::-1] = state; stock *= F; stock -= W; state[M] = F; state[W] = F; state[W] += 1; state[:J] = F; "
    "state[:I] = A[:2]; state += params; state[:2] = [F, F]; state[0], state[1] = state[1], state[0]; "
    "x, y = state[:I]; stock.fill(F); stock.sort(); rng.shuffle(state); rng.shuffle(costs); costs = L; costs += L; "
    "costs.extend(L); costs.insert(I, F); costs.remove(F); costs.reverse(); costs.sort(); "
    "other = costs\nother[0] = F; other = costs.copy()\nother.clear(); "
    "whole = W.copy()\nwhole[J] = F\nx = whole.sum(); whole = W.copy()\nwhole += F\nx = whole[0]; state[M[:I]] = 0; "
    "whole = np.full(2, max(F, 0))\nwhole[0] = 0.5\nx = whole[0]; for i in range(F):\n x += 1; state[B] = F; "
    "for row in state.reshape(2, 2):\n row[0] = sum([F for i in range(2)]); "
    "rows = [[F, F], [F, F]]\nrows[J][0] += 1\nx = rows[1][0]; seen = {0: 0}\nseen[I] = F\nx = seen[0]; "
    "def inner(v):\n return v + x\nx = F\ny = inner(F); shift(state, F); view = params[1:]\nview += F; "
    "tally = [0] * 3\ntally[J] += F\nx = sum(tally); state[M] = A[M]; "
    "table = np.zeros((2, 2))\ntable[I] = F\ntable[:, J] += 1\nx = table.sum(); costs[1:I] = L; "
    "table = np.ones((2, 2))\ntable[I, :] = A[:2]\ntable[W[:2], 0] = 2\nx = table[1, 1]; x = costs.pop(I); "
    "table = np.zeros((2, 2))\ntable[:, I] = F\nx = table.sum() + table[J, :].sum(); np.clip(state, 0, 1, out=state); "
    "x = sorted([(F, 1), (F, 0), (F, 2)])[0][1]; "
    "flags = [False] * 2\nflags[0] = B\nflags[1] = B\nn = flags[0] + flags[1]"
).split("; ")
FRAME = """
def helper(amount, times=2):
    if times < 0:
        return 0
    return amount * times

def shift(values, new):
    values[1:] = values[:-1]
    values[0] = new

def step(state, action, params, rng):
    x, y, n, k, done = state[0], 1.5, int(action[0]), 2, False
    costs, stock = [1.5, state[1], 0.0], state
{}
    return x + y + n + k + costs[0] + costs[-1] + stock[1], done
"""


def expand(text, rng, depth, calls=0.0):
    """Replaces each capital by one of its forms. At depth 0 that is a form with no more capitals."""

    def form(match):
        letter = match[0]
        options = CALLS[letter] if letter in CALLS and depth > 0 and rng.random() < calls else PLAIN[letter].split("; ")
        options = [o for o in options if depth > 0 or not re.search(r"\b[FIBPAWML]\b", o)] or options
        return expand(rng.choice(options), rng, depth - 1, calls)

    return re.sub(r"\b[FIBJPAWML]\b", form, text)


def statement(rng, depth, calls):
    options = ARRAY_STATEMENTS if rng.random() < calls else [s for s in STATEMENTS if depth > 0 or " S" not in s]
    text = expand(rng.choice(options), rng, rng.choice([1, 1, 2]), calls)
    return re.sub(r"(?m)^( +)S$", lambda match: _indent(statement(rng, depth - 1, calls), match[1]), text)


def _indent(text, margin):
    return "\n".join(margin + line for line in text.splitlines())


def framed(*statements):
    return FRAME.format(_indent("\n".join(statements), "    "))


def random_source(seed, calls=0.0):
    """:param calls: The share of forms that use arrays and libraries."""
    rng = random.Random(seed)
    return framed(*(statement(rng, 1, calls) for _ in range(rng.randint(1, 3))))


class Verdict(NamedTuple):
    """
    :param refusal: The warning, if the function runs as Python.
    :param replayed: The share of the steps that Python finishes which the compiled code left to it.
    """

    fault: str | None
    refusal: str | None
    replayed: float


def situations(count):
    """States and actions, with ties, zeros, halves and negative numbers, and at the end what is not finite."""
    rng = np.random.default_rng(0)
    for index in range(count):
        state = [rng.integers(-2, 5, 4), rng.integers(0, 9, 4) / 4, rng.normal(1, 3, 4), rng.dirichlet([1] * 4)][
            index % 4
        ]
        state = state.astype(float)
        if index >= count - 6:
            state[rng.integers(3)] = [np.nan, np.inf, 1e30][index % 3]
        yield state, np.array([index // 4 % 4, np.float32(rng.normal())], float)


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def judge(step, count=48, **arguments):
    """Steps the environment and the function side by side, from the same states and with equal generators."""
    vector = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    env = CompiledEnv(start_at_zero, step, vector, spaces.Box(-9, 9, (2,), np.float64), [2, 0.5, True], **arguments)
    rng, params, replays, finished = np.random.default_rng(0), env.params.copy(), [], []
    count_replay = mock.patch.object(Fallback, "_count", lambda *_: replays.append(1))
    with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(all="ignore"), count_replay:
        env.reset(seed=0)
        for state, action in situations(count):
            env.state, given = state, f"from {state.tolist()} with {action.tolist()}"
            found, expected = _attempt(env.step, action), _attempt(step, state, action, params, rng)
            if fault := _difference(env, found, expected, [*state, *params], rng):
                return Verdict(f"{given}: {fault}", None, 0)
            finished += [1] * (not isinstance(expected, Exception))
    refusal = next((str(w.message) for w in caught if getattr(w.message, "kind", "") == "not compiled"), None)
    if refusal and not re.search(r", line \d+: .+\. \w|must return", refusal, re.DOTALL):
        return Verdict(f"no line or no fix in {refusal!r}", None, 0)
    return Verdict(None, refusal, len(replays) / max(len(finished), 1))


def _difference(env, found, expected, numbers, rng):
    if isinstance(expected, Exception):
        if type(found) is not type(expected):
            return f"Python raises {expected!r}, and the environment gives {found!r}"
    elif isinstance(found, Exception):
        is_outcome = (
            np.isrealobj(expected[0]) and np.size(expected[0]) == 1 and isinstance(expected[1], bool | np.bool_)
        )
        if is_outcome and np.asarray(expected[0]).dtype != object:
            return f"Python gives {expected}, and the environment raises {found!r}"
    elif not _close(found[1:3], [np.asarray(expected[0]).item(), bool(expected[1])]):
        return f"Python gives {expected}, and the environment {found[1:3]}"
    if not _close([*env.state, *env.params], numbers):
        return f"Python leaves {numbers}, and the environment {[*env.state, *env.params]}"
    return None if rng.bit_generator.state == env.np_random.bit_generator.state else "the generators differ"


def _close(found, expected):
    return np.allclose(np.array(found, float), np.array(expected, float), rtol=1e-9, atol=1e-9, equal_nan=True)


def define(source, name="written"):
    file = f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, file, "exec"), scope := {"__name__": name, **GLOBALS})
    return scope["step"]
