from sb3_tdac.sb3.vec_env import wrap_env as wrap_env
