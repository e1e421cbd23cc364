from sb3_tdac.stac import STAC; import tdac_envs
