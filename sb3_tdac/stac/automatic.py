from sb3_tdac.stac.tuning import FIRST_RATES as FIRST_RATES
from sb3_tdac.stac.tuning import AutomaticRate as AutomaticRate
from sb3_tdac.stac.tuning import default_gate as default_gate
