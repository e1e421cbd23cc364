from sb3_tdac.kernels.predictor import Predictor as Predictor
