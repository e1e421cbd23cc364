from sb3_tdac.learning.cloning import FEWEST_ROWS as FEWEST_ROWS
