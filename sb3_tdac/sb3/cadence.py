from sb3_tdac.sb3.callbacks import behaves_as as behaves_as
