"""Which of many inputs a linear fit needs."""

import numpy as np

FLOOR = 0.002  # of a target's standard deviation; a smaller error counts as none
NEARLY_EXACT = 0.01  # of the same
COLLINEAR = 1e-7  # of an input's variance, that must be its own
SURE = 8  # the square of the standard errors from which an input stays
MOST_OFFERED = 32  # inputs that are taken before any has to prove itself


def select(
    given: np.ndarray, inputs: np.ndarray, target: np.ndarray, n_first: int, most: int, noise: float | None = None
) -> dict[int, float]:
    """
    Add inputs while one clearly helps, and then drop those that are not clearly needed.

    :param given: Columns that the fit has in any case.
    :param n_first: So many inputs are tried together at first, since a difference of two may tell what neither does.
    :param noise: The target's variance about the truth, if it is known.
    :return: For each chosen input, by how much the sum of squares would grow without it.
    """
    n_rows, (basis, sizes, _) = len(target), np.linalg.svd(given, full_matrices=False)
    basis = basis[:, sizes > 1e-7 * sizes[0]]
    left, lengths = target - basis @ (basis.T @ target), np.einsum("ij,ij->j", inputs, inputs)
    own, links = lengths - np.square(basis.T @ inputs).sum(0), left @ inputs
    start, directions = left.copy(), basis
    chosen: list[int] = []

    def variance(squares: float) -> float:
        return noise or squares / max(n_rows - basis.shape[1] - len(chosen), 1) + FLOOR**2

    while len(chosen) < min(most, n_rows // 4, inputs.shape[1]):
        gains = np.where(own > COLLINEAR * lengths, links**2 / np.maximum(own, 1e-300), 0)
        is_free = len(chosen) < MOST_OFFERED and gains[:n_first].max(initial=0) > 1e-9
        best = int(gains[:n_first].argmax() if is_free else gains.argmax())
        if not is_free and gains[best] <= (2 * np.log(len(gains)) + 6) * variance(left @ left - gains[best]):
            break
        new = inputs[:, best] - directions @ (directions.T @ inputs[:, best])
        new /= np.linalg.norm(new)
        shares, part = new @ inputs, new @ left
        own, links, left = own - shares**2, links - part * shares, left - part * new
        own[best], directions = 0, np.column_stack([directions, new])
        chosen.append(best)
    kept = inputs[:, chosen] - basis @ (basis.T @ inputs[:, chosen])
    products, links = kept.T @ kept, start @ kept
    spreads, least = (kept.T * left**2) @ kept, max(np.log(n_rows), SURE * (1 + SURE / n_rows))
    places = list(range(len(chosen)))
    while places:
        inverse = np.linalg.inv(products[np.ix_(places, places)])
        weights = inverse @ links[places]
        losses = weights**2 / np.diag(inverse)
        # White's standard errors. An input that is large just where the noise is would otherwise seem needed.
        doubts = np.einsum("ij,jk,ik->i", inverse, spreads[np.ix_(places, places)], inverse) / np.diag(inverse)
        proofs = losses / np.maximum(doubts, variance(left @ left))
        if proofs.min() > least:
            return {chosen[place]: float(loss) for place, loss in zip(places, losses, strict=True)}
        del places[int(proofs.argmin())]
    return {}
