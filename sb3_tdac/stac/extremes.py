"""Keeping ``Book.extremes``. The reference runs these functions, and the kernel compiles them."""

from numpy import ndarray

from sb3_tdac.stac.book import N_EXTREMES, Book
from tdac_envs.compiler.jit import helper


@helper
def is_extreme(book: Book, observation: ndarray) -> bool:
    """Whether any of its amounts would be among the lowest or the highest so far."""
    extremes, found = book.extremes, False
    for i in range(len(extremes)):
        reading = observation[book.amount_places[i]]
        found |= (-reading > extremes[i, 0, N_EXTREMES - 1]) | (reading > extremes[i, 1, N_EXTREMES - 1])
    return found


@helper
def note_readings(book: Book, observation: ndarray, may_be_extreme: bool) -> None:
    extremes, n_kept = book.extremes, int(min(book.estimates.n_readings, N_EXTREMES))
    book.estimates.n_readings += 1
    for i in range(len(extremes) if may_be_extreme or n_kept < N_EXTREMES else 0):
        for side in range(2):
            value, rank = (2 * side - 1) * observation[book.amount_places[i]], n_kept
            while rank > 0 and value > extremes[i, side, rank - 1]:
                rank -= 1
                if rank + 1 < N_EXTREMES:
                    extremes[i, side, rank + 1] = extremes[i, side, rank]
            if rank < N_EXTREMES:
                extremes[i, side, rank] = value
